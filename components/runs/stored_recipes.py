"""A run's recipe: its stored `recipe.yaml`, the pins that its steps were trained with, and the file it came from."""

import json
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from pawl.components.config.schema import Recipe
from pawl.components.config.section import as_mapping
from pawl.components.core.pins import NO_PINS, Pins, pin_name
from pawl.components.data.given_rows import look_beside
from pawl.components.errors import InputError
from pawl.components.recipe.keys import with_added_keys
from pawl.components.storage.run_directory import RunDirectory
from pawl.components.storage.run_records import InheritedRecipe, Lineage

_VARIABLE = "PAWL_RECIPE_ORIGIN"


def recipe_text(recipe: Recipe) -> bytes:
    return yaml.safe_dump(as_mapping(recipe), sort_keys=False, allow_unicode=True).encode()


def inherited_recipes(directory: RunDirectory) -> list[InheritedRecipe]:
    """Return the recipes that trained a fork's inherited steps, oldest first, with newer keys filled in."""
    return [replace(x, recipe=with_added_keys(x.recipe)) for x in directory.read_lineage().inherited_recipes]


def stored_recipe(directory: RunDirectory, step: int | None = None) -> dict[str, Any]:
    """Return the run's recipe. For a step that a fork inherited, return the recipe that trained that step."""
    look_beside(directory.recipe_file)
    for inherited in inherited_recipes(directory):
        if step is not None and step <= inherited.through_step:
            return inherited.recipe
    try:
        return with_added_keys(dict(yaml.safe_load(directory.recipe_file.read_bytes())))
    except (OSError, ValueError, TypeError, yaml.YAMLError):
        raise InputError(f"{directory.recipe_file} is missing or damaged") from None


def stored_pins(directory: RunDirectory) -> Pins:
    """Return the pins under which the run's inputs must be opened.

    A run with no steps and no parent keeps only its date, so that a model or dataset that was fixed is fetched anew.
    """
    lineage = directory.read_lineage()
    if not lineage.run_id or not (directory.last_trained_step() or lineage.parent):
        return Pins(date=lineage.pins.date if lineage.pins else None)
    pins = lineage.pins
    if pins is None:
        pins = _pins_of_first_release(lineage, stored_recipe(directory)) if directory.recipe_file.exists() else NO_PINS
    rows = None if "image processor" in lineage.hashes else lineage.hashes.get("training data")
    return replace(pins, text_only_rows=rows)


def _pins_of_first_release(lineage: Lineage, recipe: dict[str, Any]) -> Pins:
    """Collect the commits of the policy, the teachers and the data repositories from a lineage that has no pins."""
    teachers = recipe["algorithm"].get("teachers") or []
    settings = [recipe["model"], *(teachers if isinstance(teachers, list) else [teachers])]
    pairs = zip(settings, [lineage.model_commit, *(teacher.commit for teacher in lineage.teachers)], strict=False)
    pins = {pin_name(model["name"], model["revision"]): commit for model, commit in pairs if commit}
    origins = (origin for some in lineage.data_sources.values() for origin in some if "repo" in origin)
    return Pins(pins | {pin_name(f"repo/{x['repo']}", x["revision"] or "HEAD"): x["commit"] for x in origins})


@dataclass(frozen=True)
class RecipeOrigin:
    """The source of a command's recipe, and whether the command uses the default run directory."""

    name: str  # A path that begins with ../ and leads from the run directory, or a description of another source.
    is_default_dir: bool

    @classmethod
    def of_file(cls, file: Path, run_dir: Path, is_default_dir: bool) -> "RecipeOrigin":
        """Describe a recipe file by a relative path, so that a project and its runs can move together."""
        return cls(os.path.relpath(file.resolve(), run_dir.resolve()), is_default_dir)

    @classmethod
    def of_job(cls) -> "RecipeOrigin | None":
        """Return the origin that a job's launcher put in the environment, since a job has only a copy of the file."""
        text = os.environ.get(_VARIABLE)
        return cls(*json.loads(text)) if text else None

    def as_variables(self) -> dict[str, str]:
        return {_VARIABLE: json.dumps([self.name, self.is_default_dir])}


def refuse_takeover(directory: RunDirectory, origin: RecipeOrigin, has_same_reward: bool = True) -> None:
    """Raise `InputError` if the default directory belongs to another recipe.

    The default directory is named after the recipe's file, so `a/recipe.yaml` and `b/recipe.yaml` would share one.
    If the run's recipe file is gone it may have been moved, so a recipe with the same reward may continue the run.
    """
    owner = directory.read_lineage().recipe_file
    if not origin.is_default_dir or owner in (None, origin.name) or (_is_gone(directory, owner) and has_same_reward):
        return
    shown = _file(directory, owner) or owner
    raise InputError(
        f"{directory.path} holds the run of another recipe, {shown}. Choose a directory with --run-dir, or a job's "
        "name with --name. If this recipe is meant to continue that run, name the present one."
    )


def owner_after(directory: RunDirectory, origin: RecipeOrigin | None) -> str | None:
    """Return the recipe file that the run belongs to once a command with this origin has continued it."""
    owner = directory.read_lineage().recipe_file
    is_settled = owner and directory.last_trained_step() and not _is_gone(directory, owner)
    return owner if is_settled or origin is None or origin.name == directory.recipe_file.name else origin.name


def _file(directory: RunDirectory, name: str) -> Path | None:
    return Path(os.path.normpath(directory.path.resolve() / name)) if name.startswith("../") else None


def _is_gone(directory: RunDirectory, name: str) -> bool:
    file = _file(directory, name)
    return file is not None and not file.is_file()
