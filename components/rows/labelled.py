"""The reader of rows whose answers are each labelled as desirable or undesirable."""

from pawl.components.errors import RowError
from pawl.components.records import Row
from pawl.components.rows import columns as names
from pawl.components.rows.columns import Columns, find, optional, plain_name
from pawl.components.rows.messages import Conversation, truth
from pawl.components.rows.shapes import read_demonstration, read_pair

_OTHER_SPELLINGS = {
    **dict.fromkeys(("t", "y", "yes", "+1", "good", "up", "desirable", "positive", "chosen"), True),
    **dict.fromkeys(("f", "n", "no", "-1", "-1.0", "bad", "down", "undesirable", "negative", "rejected"), False),
}


def read_labels(row: Row, columns: Columns) -> tuple[bool, ...]:
    """Return whether each of the row's answers is desirable. A pair's chosen answer is, and its rejected one is not."""
    if _is_pair(row, columns):
        return True, False
    key, value = find(row, columns.label_key, names.LABEL, "label")
    label = _OTHER_SPELLINGS.get(str(value).strip().lower(), truth(value))
    if label is None:
        raise RowError(
            f"{key!r} must be true for a desirable answer or false for an undesirable one, not {value!r:.60}"
        )
    return (label,)


def read_labelled(row: Row, columns: Columns) -> tuple[Conversation, ...]:
    """Return a conversation for each label. In a row that is one whole conversation, only the last answer counts."""
    if _is_pair(row, columns):
        return read_pair(row, columns)
    (is_desirable,) = read_labels(row, columns)
    # SFT's reader would leave a bad answer out, or take a label named `target` for an answer.
    labels = {*names.LABEL, plain_name(columns.label_key or "label")} - {plain_name(columns.answer_key or "")}
    unlabelled = {key: value for key, value in row.items() if plain_name(key) not in labels}
    conversation = read_demonstration(unlabelled, columns, may_be_empty=not is_desirable)
    if conversation.is_text:
        raise RowError("it is running text, but a labelled row needs a prompt and a completion")
    return (conversation._replace(given=conversation.given or conversation.answers()[-1]),)


def _is_pair(row: Row, columns: Columns) -> bool:
    if columns.label_key or columns.answer_key:
        return False
    if columns.chosen_key or columns.rejected_key:
        return True
    is_labelled = all(optional(row, x) is not None for x in (names.LABEL, names.COMPLETION))
    return not is_labelled and optional(row, (*names.CHOSEN, *names.REJECTED, "completions")) is not None
