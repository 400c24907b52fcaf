"""Continuing a conversation from the ids that were sampled, which rendering it again might change."""

from collections.abc import Collection, Sequence


def splice(
    model_prefix: Sequence[int], template_prefix: Sequence[int], template_full: Sequence[int], ends: Collection[int]
) -> list[int]:
    """The model's ids, then what the template has after the model's last turn. `ends` are the ids that close a turn.

    A turn that was cut off is closed as the template closes it. One that the model closed keeps the model's own end.
    """
    if not model_prefix:
        return list(template_full)
    closed = sum(token in ends for token in template_prefix)
    places = [place for place, token in enumerate(template_full) if token in ends]
    if not 0 < closed <= len(places):
        raise ValueError("the chat template does not close the assistant's turn with an end token of the model")
    return [*model_prefix, *template_full[places[closed - 1] + (model_prefix[-1] in ends) :]]
