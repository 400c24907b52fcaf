"""Building a stage's recipe from layers of settings, of which those for all stages apply only where they can."""

import copy
import re
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pawl.components.config.schema import Recipe
from pawl.components.recipe.load import (
    RecipeError,
    apply_overrides,
    load_recipe,
    with_paths,
)
from pawl.components.recipe.overrides import override_texts
from pawl.components.recipe.yaml_text import parse_yaml

Raw = dict[str, Any]
# How the loader begins its message about a key that is sound, but belongs to another kind of recipe.
_OUT_OF_PLACE = re.compile(r"unknown key ([\w.]+):|([\w.]+) (?:has no effect|is for |is not for )")


@dataclass(frozen=True)
class Layer:
    """Settings as `key=value` texts."""

    texts: Sequence[str]
    is_shared: bool = False

    @classmethod
    def of(cls, settings: Mapping[str, Any], folder: Path, is_shared: bool = False) -> "Layer":
        """Read nested or dotted keys, whose paths are looked for in `folder` first."""
        nested: Raw = {}
        _apply(nested, override_texts([settings]))
        return cls(override_texts([with_paths(nested, folder)]), is_shared)

    def only(self, keys: Container[str]) -> "Layer":
        return Layer([text for text in self.texts if key_of(text) in keys], self.is_shared)

    def values(self) -> dict[str, str]:
        return {key_of(text): text.partition("=")[2] for text in self.texts}


@dataclass(frozen=True)
class Layered:
    raw: Raw
    recipe: Recipe
    skipped: dict[str, str]  # The shared keys that the recipe has no use for, each with the loader's reason.


def key_of(text: str) -> str:
    return text.partition("=")[0]


def layered_recipe(start: Raw, layers: Sequence[Layer], complete: Callable[[Raw], None]) -> Layered:
    """Apply the layers to `start`, let `complete` edit the result, and load it."""
    shared = {key for layer in layers if layer.is_shared for key in layer.values()}
    skipped: dict[str, str] = {}
    while True:
        raw = copy.deepcopy(start)
        for layer in layers:
            texts = [text for text in layer.texts if not (layer.is_shared and key_of(text) in skipped)]
            _apply(raw, texts)
        complete(raw)
        try:
            return Layered(raw, load_recipe(raw), skipped)
        except RecipeError as error:
            useless = {key: x for x in error.problems for key in shared - skipped.keys() if _rules_out(x, key)}
            for key, reason in skipped.items():  # A section's type goes with a key that it cannot do without.
                kind = f"{key.rpartition('.')[0]}.type"
                if f"{key} is required" in error.problems and kind in shared - skipped.keys():
                    useless[kind] = reason
            if not useless:
                raise
            skipped |= useless


def _apply(raw: Raw, texts: Sequence[str]) -> None:
    """Apply one layer. An override of steps or epochs replaces the other, but a layer may set both."""
    apply_overrides(raw, texts)
    lengths = {key: value for key, value in Layer(texts).values().items() if key in ("train.steps", "train.epochs")}
    for key, value in lengths.items() if isinstance(raw.get("train"), dict) else ():
        raw["train"][key.removeprefix("train.")] = parse_yaml(value, key)


def _rules_out(problem: str, key: str) -> bool:
    if not (match := _OUT_OF_PLACE.match(problem)):
        return False
    named, given = f"{match[1] or match[2]}.", f"{key}."
    return given.startswith(named) or (bool(match[2]) and named.startswith(given))
