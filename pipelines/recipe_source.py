"""What may stand for a recipe: a shipped name, a YAML file or a mapping."""

import difflib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pawl.components.errors import InputError
from pawl.components.recipe.load import load_recipe
from pawl.components.recipe.schema import Recipe

RecipeSource = str | os.PathLike[str] | Mapping[str, Any]


def shipped_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted((Path(__file__).parent / "recipes").glob("*.yaml"))}


def resolve_recipe(source: RecipeSource, overrides: Sequence[str]) -> Recipe:
    if isinstance(source, Mapping):
        return load_recipe(source, overrides)
    path, shipped = Path(source), shipped_recipes()
    if str(source) in shipped and not path.is_file():
        path = shipped[str(source)]
    if not path.exists():
        nearest = "".join(f" Did you mean {name}?" for name in difflib.get_close_matches(str(source), shipped, n=1))
        raise InputError(f"{source}: no such file, nor a shipped recipe ({', '.join(shipped)}).{nearest}")
    return load_recipe(path, overrides)


def default_run_dir(source: RecipeSource) -> Path:
    return Path("runs") / ("run" if isinstance(source, Mapping) else Path(source).stem)
