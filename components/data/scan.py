"""The scan that checks every row of a dataset before training, while tokenising as few as possible."""

import hashlib
from array import array
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from pawl.components.data.encoding import Encoded, Fit, RowEncoder
from pawl.components.errors import InputError
from pawl.components.images.messages import media_of
from pawl.components.images.sources import Picture
from pawl.components.rows.messages import Conversation, Message
from pawl.components.rows.reasoning import MARKS
from pawl.components.rows.row_store import Table, cached_scan
from pawl.components.rows.shapes import UnwantedError, framed

SMALL_ROWS = 1000  # A dataset up to this size is measured whole. From a large one, this many rows are sampled.
MEASURED_ROWS = 20_000
MEASURED_BYTES = 16 * 2**20
_MAX_LAYOUTS = 256
_MANY_WORDS_BYTES = 2**20
_AS_SPACES = bytes.maketrans(b"\t\n\v\f\r", b" " * 5)
_MALFORMED, _UNWANTED, _UNBOUNDED = -1, -2, 2**40
_MAX_OUTLINES = 4096
_MAX_RETRIES = 100


@dataclass(frozen=True)
class DatasetScan:
    """What one pass over a table finds without tokenising it. Each array has an entry for each row."""

    table: Table
    encoder: RowEncoder
    prompt_hashes: np.ndarray
    bounds: np.ndarray  # An upper bound on the row's tokens; negative if it is malformed or unwanted.
    image_hashes: np.ndarray  # One hash of all the row's images; 0 if it has none.

    @property
    def images_digest(self) -> str | None:
        return hashlib.sha256(self.image_hashes.tobytes()).hexdigest() if self.image_hashes.any() else None

    def measure(self, rows: np.ndarray, exactly: bool, enough: int | None = None) -> np.ndarray:
        """Return the `Fit` of each of these rows, or of as many as it takes to find `enough` usable ones."""
        inputs = "fit", self.table.text_digest, hashlib.sha256(rows.tobytes()).hexdigest(), exactly, enough
        return cached_scan(
            len(rows),
            lambda: (*inputs, self.encoder.identity(), self.images_digest),
            lambda: self._fits(rows, exactly, enough),
        )

    def _fits(self, rows: np.ndarray, exactly: bool, enough: int | None) -> np.ndarray:
        bounds, limit = self.bounds[rows], self.encoder.model.max_length
        fits = np.where(bounds < 0, Fit.MALFORMED, Fit.UNKNOWN).astype(np.int8)
        fits[bounds == _UNWANTED] = Fit.UNWANTED
        if not exactly and len(rows) > SMALL_ROWS:
            fits[(bounds >= 0) & (bounds + self.encoder.room <= limit) & (bounds <= self.encoder.longest)] = Fit.WHOLE
        doubtful = np.flatnonzero(fits == Fit.UNKNOWN)
        # This counts the bytes of the text and not of the file, so that the file's format cannot change what is drawn.
        is_large = len(doubtful) > MEASURED_ROWS or (bounds[doubtful] % _UNBOUNDED).sum() > MEASURED_BYTES
        if is_large and not exactly and len(doubtful) > SMALL_ROWS:
            sample = np.random.default_rng(0).choice(doubtful, SMALL_ROWS, replace=False)
            must_know = self.encoder.recipe.data.overlong == "error"
            doubtful = np.union1d(sample, doubtful[(bounds[doubtful] >= self.encoder.longest) & must_know])
        usable = 0
        for position in doubtful.tolist():
            fits[position] = fit = checked(self.table, self.encoder, int(rows[position]))[0]
            usable += fit <= Fit.SHORTENED
            if usable == enough:
                return fits[: position + 1]
        return fits


def scan_dataset(table: Table, encoder: RowEncoder) -> DatasetScan:
    if encoder.renderer.image_inputs:  # Image files may change while the rows that name them do not.
        return DatasetScan(table, encoder, *_scan(table, encoder))
    compute = partial(_scan, table, encoder)
    found = cached_scan(len(table), lambda: ("scan", table.text_digest, encoder.identity()), compute)
    return DatasetScan(table, encoder, *found)


def _scan(table: Table, encoder: RowEncoder) -> np.ndarray:
    hashes, bounds, images, bound_of = array("q"), array("q"), array("q"), _TokenBounds(encoder)
    sampler = _TemplateSampler(encoder)
    for index, row in enumerate(table):
        try:
            conversations, pictures = encoder.read(row, table.folder(index))
            ready = [framed(conversation, encoder.source) for conversation in conversations]
            found = _prompt_hash(conversations[0]), max([bound_of(conversation) for conversation in ready])
            for conversation in ready:
                sampler.check(conversation)
        except UnwantedError:
            found, pictures = (0, _UNWANTED), ()
        except ValueError as error:
            _raise_unless_dropped(table, encoder, index, error)
            found, pictures = (0, _MALFORMED), ()
        hashes.append(found[0])
        bounds.append(found[1])
        images.append(image_hash(pictures))
    return np.array([hashes, bounds, images])


def image_hash(pictures: Sequence[Picture]) -> int:
    return _hash63("".join(picture.sha256 for picture in pictures).encode()) if pictures else 0


class _TokenBounds:
    """An upper bound on a conversation's tokens: its bytes, plus what the template adds for the same roles."""

    def __init__(self, encoder: RowEncoder) -> None:
        self._encoder = encoder
        self._added: dict[tuple[object, ...], int] = {}

    def __call__(self, conversation: Conversation) -> int:
        messages = conversation.messages
        size = sum([len(message["content"].encode()) for message in messages]) + len(conversation.prefill.encode())
        is_bare = not conversation.tools and not conversation.template_kwargs
        layout = (conversation.is_text, is_bare, bool(conversation.prefill), *[(x["role"], len(x)) for x in messages])
        if layout not in self._added and len(self._added) < _MAX_LAYOUTS:
            blank = conversation._replace(messages=[message | {"content": "a"} for message in messages])
            is_simple = is_bare and all(len(message) == 2 for message in messages)
            self._added[layout] = self._encoder.tokens(blank).length + 4 * len(messages) if is_simple else _UNBOUNDED
        return size + self._added.get(layout, _UNBOUNDED)


def _prompt_hash(conversation: Conversation) -> int:
    """Return a hash that is the same for prompts that differ only in letter case, spacing or system message."""
    turns = conversation.messages if conversation.is_text and not conversation.prompt_text() else conversation.prompt()
    text = " \0 ".join([turn["content"] for turn in turns if turn["role"] != "system"])
    spelt = "".join([text, *media_of(turns)]).lower().encode()
    if len(spelt) <= _MANY_WORDS_BYTES:
        return _hash63(b" ".join(spelt.split()))
    spelt = spelt.translate(_AS_SPACES).strip()  # Unlike `split`, this makes no object for each word.
    while b"  " in spelt:
        spelt = spelt.replace(b"  ", b" ")
    return _hash63(spelt)


def _hash63(text: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little") >> 1


def _raise_unless_dropped(table: Table, encoder: RowEncoder, index: int, error: ValueError) -> None:
    if encoder.recipe.data.malformed == "error":
        raise InputError(f"{table.where(index)}: {error}") from None


def checked(table: Table, encoder: RowEncoder, index: int) -> tuple[Fit, Encoded | None]:
    """Encode a row. If it is unusable, raise `InputError`, or return no tokens if the recipe says to drop it."""
    try:
        encoded = encoder.encode(table[index], table.folder(index))
    except ValueError as error:
        _raise_unless_dropped(table, encoder, index, error)
        return Fit.MALFORMED, None
    if encoded.fit != Fit.OVERLONG:
        return encoded.fit, encoded
    if encoder.recipe.data.overlong == "error":
        noun, length = "prompt" if encoder.recipe.on_policy else "row", max(encoded.lengths)
        limit = f"model.max_length ({encoder.model.max_length})"
        limit = limit if length >= encoder.model.max_length else f"data.max_prompt_length ({encoder.longest})"
        about = "" if all(sequence.is_whole for sequence in encoded.sequences) else "at least "
        message = f"{table.where(index)}: the {noun} has {about}{length} tokens and cannot fit {limit}"
        raise InputError(message, hint="Raise that, or set data.overlong=drop.")
    return Fit.OVERLONG, None


class _TemplateSampler:
    """A search for rows that the chat template refuses. It renders only those with a feature that no earlier one had.

    What a template does with a message depends on its form and on its neighbours', and seldom on its words. So a
    feature is the forms of three messages in a row, or the form of a part of a tool's schema, and there are few.
    """

    def __init__(self, encoder: RowEncoder) -> None:
        self._encoder = encoder
        self._outlines: set[Hashable] = set()
        self._features: set[Hashable] = set()
        self._retries = _MAX_RETRIES

    def check(self, conversation: Conversation) -> None:
        kwargs = conversation.template_kwargs or {}
        switches = tuple((name, x if isinstance(x, bool) else not x) for name, x in kwargs.items())
        setting = conversation.is_text, not conversation.tools, not conversation.prefill, switches
        forms = [_form(message) for message in conversation.messages]
        outline = (setting, conversation.given, *forms)
        features: set[Hashable] = set(_schema_forms(conversation.tools)) if conversation.tools else set()
        if outline not in self._outlines:
            placed = [None, *((form, turn < conversation.given) for turn, form in enumerate(forms)), None]
            features.update((setting, *three) for three in zip(placed, placed[1:], placed[2:], strict=False))
        if not features <= self._features:
            tokens = self._encoder.tokens(conversation)
            if tokens.length > self._encoder.model.max_length and self._retries:  # Rendering stopped before its end.
                self._retries -= 1
                return
            self._features |= features
        if len(self._outlines) < _MAX_OUTLINES:
            self._outlines.add(outline)


def _form(message: Message) -> Hashable:
    content = message["content"]
    closers = [min(content.count(closer), 2) for _, closer in MARKS if closer in content]
    if len(message) == 2 and content and not closers:
        return message["role"]
    calls = min(len(message.get("tool_calls", ())), 2)
    return message["role"], *message, calls, not content.strip(), not message.get("weight", 1), *closers


def _schema_forms(tools: list[Any]) -> Iterator[Hashable]:
    waiting = [tool.get("function", tool) for tool in tools]
    while waiting:
        if isinstance(part := waiting.pop(), dict):
            yield str(part.get("type")), *part, *map(type, part.values())
            named = part.get("properties")
            waiting += [part.get("parameters"), part.get("items"), *(named.values() if isinstance(named, dict) else ())]
