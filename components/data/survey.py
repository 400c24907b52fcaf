"""Checking every row of a dataset before training, while tokenising as few as possible."""

import hashlib
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pawl.components.data.cache import remembered
from pawl.components.data.encoding import Encoded, Fit, RowEncoder
from pawl.components.data.messages import Conversation
from pawl.components.data.shapes import framed
from pawl.components.data.spool import Table
from pawl.components.errors import InputError
from pawl.components.images.messages import media_of
from pawl.components.images.sources import Picture

SMALL_ROWS = 1000  # Up to so many rows, all are measured. In a large dataset, as many are sampled.
MEASURED_ROWS = 20_000
MEASURED_BYTES = 16 * 2**20
_MAX_LAYOUTS = 256
_MALFORMED, _UNBOUNDED = -1, 2**40


@dataclass(frozen=True)
class Survey:
    """What one pass over a table finds without tokenising it. Each array has an entry for each row."""

    table: Table
    encoder: RowEncoder
    prompt_hashes: np.ndarray
    bounds: np.ndarray  # No fewer than its tokens; negative if it is malformed.
    image_hashes: np.ndarray  # Of all its images together; 0 if it has none.

    @property
    def images_digest(self) -> str | None:
        return hashlib.sha256(self.image_hashes.tobytes()).hexdigest() if self.image_hashes.any() else None

    def measure(self, rows: np.ndarray, exactly: bool, enough: int | None = None) -> np.ndarray:
        """The `Fit` of each of these rows, or of as many as it takes to find `enough` that can be used."""
        inputs = "fit", self.table.text_digest, hashlib.sha256(rows.tobytes()).hexdigest(), exactly, enough
        return remembered(
            len(rows),
            lambda: (*inputs, self.encoder.identity(), self.images_digest),
            lambda: self._fits(rows, exactly, enough),
        )

    def _fits(self, rows: np.ndarray, exactly: bool, enough: int | None) -> np.ndarray:
        bounds, limit = self.bounds[rows], self.encoder.model.max_length
        fits = np.where(bounds < 0, Fit.MALFORMED, Fit.UNKNOWN).astype(np.int8)
        if not exactly and len(rows) > SMALL_ROWS:
            fits[(bounds >= 0) & (bounds + self.encoder.room <= limit) & (bounds <= self.encoder.longest)] = Fit.WHOLE
        doubtful = np.flatnonzero(fits == Fit.UNKNOWN)
        # By the bytes of their text and not of the file, so that how it was saved cannot change what is drawn.
        is_large = len(doubtful) > MEASURED_ROWS or (bounds[doubtful] % _UNBOUNDED).sum() > MEASURED_BYTES
        if is_large and not exactly and len(doubtful) > SMALL_ROWS:
            sample = np.random.default_rng(0).choice(doubtful, SMALL_ROWS, replace=False)
            must_know = self.encoder.recipe.data.overlong == "error"
            doubtful = np.union1d(sample, doubtful[(bounds[doubtful] >= self.encoder.longest) & must_know])
        usable = 0
        for place in doubtful.tolist():
            fits[place] = fit = checked(self.table, self.encoder, int(rows[place]))[0]
            usable += fit <= Fit.SHORTENED
            if usable == enough:
                return fits[: place + 1]
        return fits


def survey(table: Table, encoder: RowEncoder) -> Survey:
    if encoder.renderer.sight:  # Image files may change while the rows that name them do not.
        return Survey(table, encoder, *_scan(table, encoder))
    found = remembered(
        len(table), lambda: ("survey", table.text_digest, encoder.identity()), lambda: _scan(table, encoder)
    )
    return Survey(table, encoder, *found)


def _scan(table: Table, encoder: RowEncoder) -> np.ndarray:
    hashes, bounds, images, bound_of = array("q"), array("q"), array("q"), _Bounds(encoder)
    for index, row in enumerate(table):
        try:
            conversations, pictures = encoder.read(row, table.folder(index))
            found = _prompt_hash(conversations[0]), max([bound_of(framed(x, encoder.source)) for x in conversations])
        except ValueError as error:
            _report(table, encoder, index, error)
            found, pictures = (0, _MALFORMED), ()
        hashes.append(found[0])
        bounds.append(found[1])
        images.append(image_hash(pictures))
    return np.array([hashes, bounds, images])


def image_hash(pictures: Sequence[Picture]) -> int:
    return _number("".join(picture.sha256 for picture in pictures).encode()) if pictures else 0


class _Bounds:
    """A token is at least a byte, and a template adds about the same to all conversations with the same roles.

    The first conversation with each layout goes through the template, which shows any layout that it refuses.
    """

    def __init__(self, encoder: RowEncoder) -> None:
        self._encoder = encoder
        self._added: dict[tuple[object, ...], int] = {}

    def __call__(self, conversation: Conversation) -> int:
        messages = conversation.messages
        size = sum([len(message["content"].encode()) for message in messages])
        layout = (conversation.is_text, not conversation.tools, *[(x["role"], len(x)) for x in messages])
        if layout not in self._added and len(self._added) < _MAX_LAYOUTS:
            blank = conversation._replace(messages=[message | {"content": "a"} for message in messages])
            is_simple = not conversation.tools and all(len(message) == 2 for message in messages)
            added = len(self._encoder.tokens(blank if is_simple else conversation).ids) + 4 * len(messages)
            self._added[layout] = added if is_simple else _UNBOUNDED
        return size + self._added.get(layout, _UNBOUNDED)


def _prompt_hash(conversation: Conversation) -> int:
    """The same for prompts that differ only in letter case, spacing or system message."""
    turns = conversation.messages if conversation.is_text and not conversation.prompt_text() else conversation.prompt()
    text = " \0 ".join([turn["content"] for turn in turns if turn["role"] != "system"])
    return _number(b" ".join("".join([text, *media_of(turns)]).lower().encode().split()))


def _number(text: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little") >> 1


def _report(table: Table, encoder: RowEncoder, index: int, error: ValueError) -> None:
    if encoder.recipe.data.malformed == "error":
        raise InputError(f"{table.where(index)}: {error}") from None


def checked(table: Table, encoder: RowEncoder, index: int) -> tuple[Fit, Encoded | None]:
    """The row's tokens if it can be used. If not, an `InputError` unless the recipe says to drop it."""
    try:
        encoded = encoder.encode(table[index], table.folder(index))
    except ValueError as error:
        _report(table, encoder, index, error)
        return Fit.MALFORMED, None
    if encoded.fit != Fit.OVERLONG:
        return encoded.fit, encoded
    if encoder.recipe.data.overlong == "error":
        noun, limit = "prompt" if encoder.recipe.on_policy else "row", encoder.model.max_length
        key, limit = (
            ("model.max_length", limit)
            if max(encoded.lengths) >= limit
            else ("data.max_prompt_length", encoder.longest)
        )
        raise InputError(
            f"{table.where(index)}: the {noun} has {max(encoded.lengths)} tokens and cannot fit {key} "
            f"({limit}). Raise that, or set data.overlong=drop."
        )
    return Fit.OVERLONG, None
