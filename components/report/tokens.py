"""The text of each token of a stored sample, from a tokenizer that is on this machine already."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

from pawl.components.config.model import ModelSettings
from pawl.components.records import Row
from pawl.components.report.messages import clipped
from pawl.components.report.scan import trained_spans
from pawl.components.storage.run_directory import RunDirectory

LONGEST_SPAN = 8192
_FILE = "tokenizer.json"
_MOST_JOINED = 8  # A character's bytes may lie in several tokens, which are then shown as one.


class Speller:
    """A tokenizer that gives the text of single tokens."""

    def __init__(self, definition: str) -> None:
        from tokenizers import Tokenizer

        self._tokenizer = Tokenizer.from_str(definition)
        self._tokenizer.no_padding()
        # Some decoders drop the space at the start of a text, so each token is decoded after another.
        self._lead = self._tokenizer.encode("a", add_special_tokens=False).ids
        self._lead_length = len(self._tokenizer.decode(self._lead, skip_special_tokens=False))
        self._spell = functools.cache(self._decode)

    def pieces(self, ids: Sequence[int]) -> Iterator[str]:
        pending: tuple[int, ...] = ()
        for index, token in enumerate(ids, 1):
            pending += (token,)
            text = self._spell(pending)
            if not text.endswith("\N{REPLACEMENT CHARACTER}") or len(pending) == _MOST_JOINED or index == len(ids):
                yield text
                pending = ()

    def spans(self, row: Row) -> list[dict[str, Any]]:
        """Return the whole sequence as spans of `given` text and of `sampled` tokens, and where contexts restart."""
        ids, restarts = row["token_ids"], set(row.get("restarts", ()))
        sampled = trained_spans(row, len(ids))
        spans: list[dict[str, Any]] = []
        for start, end in pairwise(sorted({0, len(ids), *restarts, *chain.from_iterable(sampled)})):
            if start in restarts:
                spans.append({"restart": True})
            if not any(first <= start < last for first, last in sampled):
                spans.append({"given": clipped("".join(self.pieces(ids[start:end])))})
            elif (omitted := end - start - LONGEST_SPAN) > 0:
                ends = ids[start : start + LONGEST_SPAN // 2], ids[end - LONGEST_SPAN // 2 : end]
                spans.append({"sampled": [*self.pieces(ends[0]), omitted, *self.pieces(ends[1])]})
            else:
                spans.append({"sampled": list(self.pieces(ids[start:end]))})
        return spans

    def wrote(self, row: Row) -> bool:
        """Return whether the sample's ids spell the start of its text, which another model's tokenizer would not."""
        start = "".join(row["completion"].split())[:16]
        return start in "".join(self._tokenizer.decode(row["token_ids"]).split())

    def _decode(self, ids: tuple[int, ...]) -> str:
        if self._tokenizer.id_to_token(ids[-1]) is None:
            return f"{self._spell(ids[:-1]) if ids[:-1] else ''}<token {ids[-1]}>"
        return str(self._tokenizer.decode([*self._lead, *ids], skip_special_tokens=False)[self._lead_length :])


def find_speller(directory: RunDirectory, model: ModelSettings, examples: Sequence[Row]) -> Speller | None:
    """Return the first tokenizer that spells most of these samples, or None. Nothing is downloaded."""
    for file in filter(Path.is_file, _candidates(directory, model)):
        with suppress(Exception):  # The library raises a plain Exception for a file that it cannot read.
            speller = Speller(file.read_text(encoding="utf-8"))
            if 2 * sum(map(speller.wrote, examples)) >= len(examples):
                return speller
    return None


def _candidates(directory: RunDirectory, model: ModelSettings) -> Iterator[Path]:
    name = model.tokenizer or model.name
    for run in (directory, RunDirectory(Path(name).expanduser())):  # A run may start from another run.
        yield from (folder / _FILE for folder in (run.model_folder, run.adapter_folder, run.path))

    from huggingface_hub import try_to_load_from_cache
    from huggingface_hub.errors import HFValidationError

    with suppress(HFValidationError):
        commit = None if model.tokenizer else directory.read_lineage().model_commit
        if isinstance(cached := try_to_load_from_cache(name, _FILE, revision=commit), str):
            yield Path(cached)
