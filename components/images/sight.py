"""A run's images as its model reads them.

All images have the same placeholder id, so sequences that are equal as ids may differ. Wherever prefixes are compared,
each placeholder is replaced by a *key*: a negative number that names the image and the token's place in it.

A lone placeholder is an ordinary token. A completion ends on one, so the model can never sample a run of them.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pawl.components.errors import InputError, PawlError
from pawl.components.images.decoding import decode, upright_size
from pawl.components.images.formats import FORMATS, Footprint, ImageFormat, reads_images
from pawl.components.images.store import ImageStore
from pawl.components.recipe.image_rules import image_keys, vision_model_conflicts
from pawl.components.recipe.images import ImageSettings, VisionSettings
from pawl.components.recipe.schema import ModelSettings, Recipe
from pawl.components.records import runs_of

_PLACE_BITS, _NAME_DIGITS = 19, 11


@dataclass(frozen=True, eq=False)
class Shown:
    """Some tokens of one image, within a sequence."""

    sha256: str
    footprint: Footprint
    where: np.ndarray  # In the sequence.
    places: np.ndarray  # In the image.


class Sight:
    def __init__(self, image_format: ImageFormat, limits: ImageSettings, store: ImageStore) -> None:
        self.format, self.limits, self.store = image_format, limits, store
        self._known: dict[int, tuple[str, Footprint]] = {}  # By the part of the hash that keys have.

    def pixels(self, sha256: str) -> dict[str, Any]:
        return self.format.pixels(decode(self.store.read(sha256)))

    def locate(self, token_ids: np.ndarray, media: Sequence[str], is_cut: bool = False) -> Iterator[Shown]:
        """Each image in turn. A sequence that `is_cut` may end before its last images."""
        runs = [np.arange(start, end) for start, end in runs_of(token_ids == self.format.token_id) if end - start > 1]
        for sha256 in media:
            if is_cut and not runs:
                return
            footprint = self.footprint(sha256)
            own, runs = runs[: footprint.runs], runs[footprint.runs :]
            if [len(run) for run in own] != [footprint.length] * footprint.runs:
                raise PawlError(f"A sequence does not have the {footprint.tokens} tokens of its image {sha256}.")
            yield Shown(sha256, footprint, np.concatenate(own), np.arange(footprint.tokens))

    def keys(self, token_ids: np.ndarray, media: Sequence[str], is_cut: bool = False) -> np.ndarray:
        if not media:
            return token_ids
        keys = token_ids.astype(np.int64)
        for shown in self.locate(token_ids, media, is_cut):
            keys[shown.where] = ~(_name(shown.sha256) << _PLACE_BITS | shown.places)
        return keys

    def shown_by(self, keys: np.ndarray) -> Iterator[Shown]:
        """Of any selection of keys."""
        where = np.flatnonzero(keys < 0)
        names, places = np.divmod(~keys[where], 1 << _PLACE_BITS)
        for name in np.unique(names).tolist():
            yield Shown(*self._known[name], where[names == name], places[names == name])

    def shifts(self, keys: np.ndarray) -> np.ndarray:
        """How far each token moves the position, less one. An image on a grid takes as much as its longer side."""
        shifts = np.zeros(len(keys), dtype=np.int64)
        for shown in self.shown_by(keys) if self.format.has_axes else ():
            shifts[shown.where] = (shown.places == shown.footprint.tokens - 1) * max(shown.footprint.grid) - 1
        return shifts

    def axes(self, keys: np.ndarray) -> np.ndarray:
        """[3, tokens]: what each token adds to its position for its time, its row and its column."""
        axes = np.zeros((3, len(keys)), dtype=np.int64)
        for shown in self.shown_by(keys):
            axes[1:, shown.where] = np.divmod(shown.places, shown.footprint.grid[1])
        return axes

    def forget(self, keeping: Collection[str] = ()) -> None:
        """The keys of other images mean nothing until they are made again."""
        self._known = {name: known for name, known in self._known.items() if known[0] in keeping}

    def footprint(self, sha256: str) -> Footprint:
        known = self._known.get(_name(sha256))
        if known is None or known[0] != sha256:
            known = sha256, self.format.footprint(*upright_size(self.store.read(sha256)))
            self._known[_name(sha256)] = known
        return known[1]


def open_sight(recipe: Recipe, folder: Path, store: ImageStore | None = None) -> Sight | None:
    """None if the model in that folder reads only text. With no `store`, images are kept in a temporary one."""
    image_format = open_format(recipe.model, folder)
    if image_format is None and (keys := image_keys(recipe)):
        raise InputError(f"{keys[0]} has no effect: {recipe.model.name} is none of {', '.join(FORMATS)}")
    if image_format and (problems := list(vision_model_conflicts(recipe))):
        raise InputError(f"{recipe.model.name} reads images, and {problems[0]}")
    return Sight(image_format, recipe.data.images or ImageSettings(), store or ImageStore()) if image_format else None


def open_format(settings: ModelSettings, folder: Path) -> ImageFormat | None:
    if not reads_images(folder):
        return None
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(folder, trust_remote_code=settings.trust_remote_code)
    return FORMATS[config.model_type](folder, config, (settings.vision or VisionSettings()).processor)


def _name(sha256: str) -> int:
    return int(sha256[:_NAME_DIGITS], 16)
