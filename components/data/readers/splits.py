"""The names of a dataset's splits, and the part of them that `split` asks for, as in `train[:1000]+test`."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from pawl.components.errors import InputError

ALL = "all"
HELD_OUT = ("validation", "test")  # In order of preference.
# The words for splits that `datasets` recognises, and the usual others.
_KEYWORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "dev", "val", "holdout", "heldout"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}


@dataclass(frozen=True)
class Term:
    """One split, or a slice of it."""

    split: str
    bounds: str = ""  # As written, with the brackets.

    def rows(self, size: int, dataset: str) -> range:
        """Return the indices that this term selects from a split of this size."""
        if not self.bounds:
            return range(size)
        from datasets import ReadInstruction

        try:
            (found,) = ReadInstruction.from_spec(f"rows{self.bounds}").to_absolute({"rows": size})
        except ValueError:
            message = f"{dataset}: cannot take {self.split}{self.bounds}"
            raise InputError(message, hint="Write a slice as [:1000], [-50:] or [10%:20%].") from None
        if not (rows := range(found.from_, found.to)):
            raise InputError(f"{dataset}: {self.split}{self.bounds} is empty, as the split has {size} rows")
        return rows


def keywords_in(name: str) -> set[str]:
    """Return the words of a name that stand for a split, such as `dev` in `gsm8k_dev-01.jsonl`."""
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=held|hold)[-_ ]out", "out", name.lower()))
    return {re.sub("(set|data)$", "", word) for word in words} & _KEYWORDS.keys()


def is_plain(name: str) -> bool:
    """Return whether a file's or folder's name is only a split's, with any numbers: `test-00000-of-00002.parquet`."""
    words = re.findall(r"[^\W\d_]+", re.sub(r"-\d{5}-of-.*|\..*", "", name))
    return len(words) == 1 and bool(keywords_in(words[0]))


def standard_names(keywords: Collection[str]) -> set[str]:
    """Return which of `train`, `validation` and `test` these words stand for."""
    return {_KEYWORDS[word] for word in keywords}


def is_held_out(split: str) -> bool:
    """Return whether a split's name, such as `test` or `dev_matched`, says that it is not for training."""
    return not standard_names(keywords_in(split)).isdisjoint(HELD_OUT)


def written_terms(split: str) -> list[Term]:
    """Parse a value of the key `split`."""
    parts = (text.replace(" ", "").partition("[") for text in split.split("+"))
    return [Term(name, bracket + rest) for name, bracket, rest in parts]


def choose(dataset: str, splits: Collection[str], asked: str | None, held_out: bool) -> list[Term]:
    """Return the terms that were asked for or, by default, the split for training or for validation."""
    if asked is None:
        return [Term(_default(dataset, splits, held_out))]
    if asked == ALL and ALL not in splits:
        return [Term(split) for split in splits]
    return [Term(_named(dataset, splits, term.split), term.bounds) for term in written_terms(asked)]


def _named(dataset: str, splits: Collection[str], name: str) -> str:
    # The split of `dev.jsonl` is `validation`, but its user may well ask for `dev`.
    if found := next((x for x in (name, _KEYWORDS.get(name)) if x in splits), None):
        return found
    raise InputError(f"{dataset}: has no split {name}, only {_listed(splits)}")


def _default(dataset: str, splits: Collection[str], held_out: bool) -> str:
    wanted = HELD_OUT if held_out else ("train",)
    if plain := next((name for name in wanted if name in splits), None):
        return plain
    for name in wanted:
        alike = [split for split in splits if standard_names(keywords_in(split)) == {name}]
        if len(alike) == 1:
            return alike[0]
    raise InputError(
        f"{dataset}: has no split {' or '.join(wanted)}, only {_listed(splits)}", hint="Choose with `split`."
    )


def _listed(splits: Collection[str]) -> str:
    return ", ".join(split for split in splits if split != ALL)
