"""Loading of a recipe from any source: a shipped name, a YAML file in Pawl's or NeMo RL's format, or a mapping."""

import difflib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import yaml

from pawl.components.config.schema import Recipe
from pawl.components.core import callables
from pawl.components.core.handles import Listener
from pawl.components.core.secret_checks import require_no_secret
from pawl.components.core.text import read_text
from pawl.components.data import given_rows
from pawl.components.errors import InputError
from pawl.components.recipe.load import load_recipe
from pawl.components.recipe.overrides import Override, override_texts
from pawl.components.recipe.presets import short_mapping
from pawl.components.recipe.yaml_text import MAX_CHARACTERS, parse_yaml
from pawl.components.runs.stored_recipes import RecipeOrigin
from pawl.components.secrets import URL_WITH_PASSWORD
from pawl.infra.cluster.placement import plan_placement, stated_hardware
from pawl.pipelines.launch.pipeline_source import refuse_pipeline

if TYPE_CHECKING:
    from pawl.pipelines.nemo.translation import RecipeTranslation

Looking = Literal["nothing", "model", "machine"]
RecipeSource = str | os.PathLike[str] | Mapping[str, Any]


def shipped_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted((Path(__file__).parents[1] / "recipes").glob("*.yaml"))}


def resolve_recipe(source: RecipeSource, overrides: Sequence[Override]) -> Recipe:
    return resolve(source, overrides)[0]


def resolve(
    source: RecipeSource, overrides: Sequence[Override], looking_at: Looking = "machine"
) -> tuple[Recipe, "RecipeTranslation | None"]:
    """Return the checked recipe and, for a NeMo RL file, its translation.

    A few NeMo RL keys depend on the model or on the machine. `looking_at` says which of those may be inspected.
    """
    refuse_pipeline(source)
    texts = override_texts(overrides)
    require_no_secret(" ".join(texts), "An override")
    found, translation = source if isinstance(source, Mapping) else _recipe_file(source), None
    if isinstance(found, Path) and _is_nemo_rl(found):
        from pawl.pipelines.nemo.inspection import inspect_model, inspect_model_and_machine
        from pawl.pipelines.nemo.translation import translate

        inspect = {"model": inspect_model, "machine": inspect_model_and_machine}.get(looking_at)
        translation = translate(found, texts, inspect)
    recipe = translation.recipe if translation else load_recipe(found, texts)
    require_no_secret(repr(recipe), "The recipe")
    return recipe, translation


def _recipe_file(source: str | os.PathLike[str]) -> Path:
    path, shipped = Path(source), shipped_recipes()
    if str(source) in shipped and not path.is_file():
        return shipped[str(source)]
    if not path.exists():
        nearest = "".join(f" Did you mean {name}?" for name in difflib.get_close_matches(str(source), shipped, n=1))
        raise InputError(f"{source}: no such file, nor a shipped recipe ({', '.join(shipped)}).{nearest}")
    return path


def _is_nemo_rl(path: Path) -> bool:
    """Return whether a file is a NeMo RL recipe. A pipe can be read only once, so it is assumed not to be."""
    raw = parse_yaml(read_text(path, MAX_CHARACTERS), str(path)) if path.is_file() else None
    return isinstance(raw, dict) and "model" not in raw and not raw.keys().isdisjoint({"policy", "defaults"})


def resolve_for_job(source: RecipeSource, overrides: Sequence[Override], listener: Listener) -> Recipe:
    """Return the recipe for a scheduler's job. The job runs on other machines, so this one is not inspected."""
    recipe, translation = resolve(source, overrides, "model")
    if translation and translation.undecided:
        raise InputError(
            f"{', '.join(translation.undecided)}: the meaning depends on whether {recipe.model.name} has experts, and "
            "it cannot be opened here. Make it readable, or switch these keys off."
        )
    for note in translation.notes() if translation else ():
        listener(note)
    require_no_python_objects(recipe, "A job")
    if URL_WITH_PASSWORD.search(repr(recipe)):
        raise InputError("The recipe has a URL with a password, which would be stored with the job.")
    if recipe.resources.gpus_per_node == "auto":
        raise InputError("resources.gpus_per_node is auto, but a job must ask for a number: set it, to 0 for CPUs")
    plan_placement(recipe, stated_hardware(recipe.resources))
    return recipe


def require_no_python_objects(recipe: Recipe, runner: str) -> None:
    """Raise `InputError` if a recipe that another program will run has rows or callables that only this one has."""
    if callables.sources_in(recipe) or given_rows.names_in(recipe):
        problem = f"{runner} runs in another process, which cannot be given rows or callables from Python"
        raise InputError(problem, hint="Write them to files, and name those in the recipe.")


def default_run_dir(source: RecipeSource) -> Path:
    return Path("runs") / ("run" if isinstance(source, Mapping) else Path(source).stem)


def recipe_origin(source: RecipeSource, run_dir: Path, is_default_dir: bool) -> RecipeOrigin:
    """Describe where a recipe came from, so that a run directory is not taken over by a different recipe."""
    if isinstance(source, Mapping):
        return RecipeOrigin("a mapping from Python", is_default_dir)
    if not Path(source).is_file() and str(source) in shipped_recipes():
        return RecipeOrigin(f"the shipped {source}", is_default_dir)
    return RecipeOrigin.of_file(Path(source), run_dir, is_default_dir)


def short_text(recipe: Recipe) -> str:
    """Return the recipe as YAML, without the keys that are at their defaults."""
    return yaml.safe_dump(short_mapping(recipe), sort_keys=False, allow_unicode=True, width=120)
