"""The images of a run, in the form in which its model reads them.

All images have the same placeholder id, so sequences that are equal as ids may differ. Wherever prefixes are compared,
each placeholder is replaced by a *key*: a negative number that names the image and the token's index in it.

A lone placeholder is an ordinary token. A completion ends on one, so the model can never sample a run of them.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pawl.components.config.images import ImageSettings
from pawl.components.errors import PawlError
from pawl.components.images.decoding import decode, upright_size
from pawl.components.images.formats import Footprint, ImageFormat
from pawl.components.images.store import ImageStore
from pawl.components.records import true_spans

_OFFSET_BITS, _NAME_DIGITS = 19, 11


@dataclass(frozen=True, eq=False)
class ImageSpan:
    """Some of one image's tokens within a sequence."""

    sha256: str
    footprint: Footprint
    where: np.ndarray  # Each token's index in the sequence.
    offsets: np.ndarray  # Each token's index among the image's tokens.


class ImageInputs:
    """A run's image format, limits and store, with the mapping between placeholder ids and keys."""

    def __init__(self, image_format: ImageFormat, limits: ImageSettings, store: ImageStore) -> None:
        self.format, self.limits, self.store = image_format, limits, store
        self._known: dict[int, tuple[str, Footprint]] = {}  # By the prefix of the hash that a key holds.

    def pixels(self, sha256: str) -> dict[str, Any]:
        return self.format.pixels(decode(self.store.read(sha256)))

    def locate(self, token_ids: np.ndarray, media: Sequence[str], is_cut: bool = False) -> Iterator[ImageSpan]:
        """Yield the span of each image in `media`. A sequence that `is_cut` may end before its last images."""
        is_placeholder = token_ids == self.format.token_id
        runs = [np.arange(start, end) for start, end in true_spans(is_placeholder) if end - start > 1]
        for sha256 in media:
            if is_cut and not runs:
                return
            footprint = self.footprint(sha256)
            taken, runs = runs[: footprint.runs], runs[footprint.runs :]
            if [len(run) for run in taken] != [footprint.length] * footprint.runs:
                raise PawlError(f"A sequence does not have the {footprint.tokens} tokens of its image {sha256}.")
            yield ImageSpan(sha256, footprint, np.concatenate(taken), np.arange(footprint.tokens))

    def keys(self, token_ids: np.ndarray, media: Sequence[str], is_cut: bool = False) -> np.ndarray:
        """Return the token ids with each image's placeholders replaced by its keys."""
        if not media:
            return token_ids
        keys = token_ids.astype(np.int64)
        for span in self.locate(token_ids, media, is_cut):
            keys[span.where] = ~(_name(span.sha256) << _OFFSET_BITS | span.offsets)
        return keys

    def spans_of(self, keys: np.ndarray) -> Iterator[ImageSpan]:
        """Yield a span for each image that has keys in `keys`, which may be any selection of a sequence's tokens."""
        where = np.flatnonzero(keys < 0)
        names, offsets = np.divmod(~keys[where], 1 << _OFFSET_BITS)
        for name in np.unique(names).tolist():
            yield ImageSpan(*self._known[name], where[names == name], offsets[names == name])

    def shifts(self, keys: np.ndarray) -> np.ndarray:
        """Return how far each token moves the position, less one. An image on a grid moves it by its longer side."""
        shifts = np.zeros(len(keys), dtype=np.int64)
        for span in self.spans_of(keys) if self.format.has_axes else ():
            shifts[span.where] = (span.offsets == span.footprint.tokens - 1) * max(span.footprint.grid) - 1
        return shifts

    def axes(self, keys: np.ndarray) -> np.ndarray:
        """Return [3, tokens]: what each token adds to its position on the time, row and column axes."""
        axes = np.zeros((3, len(keys)), dtype=np.int64)
        for span in self.spans_of(keys):
            axes[1:, span.where] = np.divmod(span.offsets, span.footprint.grid[1])
        return axes

    def rest_of_image(self, keys: np.ndarray) -> np.ndarray:
        """Return how many tokens of the same image follow each token. It is 0 for text."""
        rest = np.zeros(len(keys), dtype=np.int64)
        for span in self.spans_of(keys):
            rest[span.where] = span.footprint.tokens - 1 - span.offsets
        return rest

    def forget(self, keeping: Collection[str] = ()) -> None:
        """Forget every image that is not in `keeping`. Its keys are invalid until `keys` makes them again."""
        self._known = {name: known for name, known in self._known.items() if known[0] in keeping}

    def footprint(self, sha256: str) -> Footprint:
        known = self._known.get(_name(sha256))
        if known is None or known[0] != sha256:
            known = sha256, self.format.footprint(*upright_size(self.store.read(sha256)))
            self._known[_name(sha256)] = known
        return known[1]


def _name(sha256: str) -> int:
    return int(sha256[:_NAME_DIGITS], 16)
