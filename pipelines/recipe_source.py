"""What may stand for a recipe: a shipped name, a YAML file of Pawl's or of NeMo RL's, or a mapping."""

import difflib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import yaml

from pawl.components.data.text import read_text
from pawl.components.errors import InputError
from pawl.components.handles import Listener
from pawl.components.recipe.load import load_recipe
from pawl.components.recipe.presets import short_mapping
from pawl.components.recipe.schema import Recipe
from pawl.components.recipe.yaml_text import MAX_CHARACTERS, parse_yaml
from pawl.infra.placement import plan_placement, stated_hardware
from pawl.infra.secrets import URL_WITH_PASSWORD, require_no_secret

if TYPE_CHECKING:
    from pawl.pipelines.nemo.translation import Translation

Looking = Literal["nothing", "model", "machine"]
RecipeSource = str | os.PathLike[str] | Mapping[str, Any]


def shipped_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted((Path(__file__).parent / "recipes").glob("*.yaml"))}


def resolve_recipe(source: RecipeSource, overrides: Sequence[str]) -> Recipe:
    return resolve(source, overrides)[0]


def resolve(
    source: RecipeSource, overrides: Sequence[str], looking_at: Looking = "machine"
) -> tuple[Recipe, "Translation | None"]:
    """A NeMo RL file also has a translation, which depends a little on the model and on the machine that runs it."""
    require_no_secret(" ".join(overrides), "An override")
    recipe, translation = _loaded(source, overrides, looking_at)
    require_no_secret(repr(recipe), "The recipe")
    return recipe, translation


def _loaded(source: RecipeSource, overrides: Sequence[str], looking_at: Looking) -> tuple[Recipe, "Translation | None"]:
    if isinstance(source, Mapping):
        return load_recipe(source, overrides), None
    path, shipped = Path(source), shipped_recipes()
    if str(source) in shipped and not path.is_file():
        path = shipped[str(source)]
    if not path.exists():
        nearest = "".join(f" Did you mean {name}?" for name in difflib.get_close_matches(str(source), shipped, n=1))
        raise InputError(f"{source}: no such file, nor a shipped recipe ({', '.join(shipped)}).{nearest}")
    if not _is_nemo_rl(path):
        return load_recipe(path, overrides), None
    from pawl.pipelines.nemo import facts
    from pawl.pipelines.nemo.draft import Facts
    from pawl.pipelines.nemo.translation import translate

    looks = {"nothing": lambda model: Facts(), "model": facts.of_the_model, "machine": facts.of_the_model_and_machine}
    translation = translate(path, overrides, looks[looking_at])
    return translation.recipe, translation


def _is_nemo_rl(path: Path) -> bool:
    """A pipe can be read only once, so it is taken to hold Pawl's own."""
    raw = parse_yaml(read_text(path, MAX_CHARACTERS), str(path)) if path.is_file() else None
    return isinstance(raw, dict) and "model" not in raw and not raw.keys().isdisjoint({"policy", "defaults"})


def resolve_for_job(source: RecipeSource, overrides: Sequence[str], listener: Listener) -> Recipe:
    """For a run on machines that a scheduler has yet to give. It gets the recipe as it is resolved here."""
    recipe, translation = resolve(source, overrides, "model")
    if translation and translation.undecided:
        raise InputError(
            f"{', '.join(translation.undecided)}: the meaning depends on whether {recipe.model.name} has experts, and "
            "it cannot be opened here. Make it readable, or switch these keys off."
        )
    for note in translation.notes() if translation else ():
        listener(note)
    if URL_WITH_PASSWORD.search(repr(recipe)):
        raise InputError("The recipe has a URL with a password, which would be stored with the job.")
    if recipe.resources.gpus_per_node == "auto":
        raise InputError("resources.gpus_per_node is auto, but a job must ask for a number: set it, to 0 for CPUs")
    plan_placement(recipe, stated_hardware(recipe.resources))
    return recipe


def default_run_dir(source: RecipeSource) -> Path:
    return Path("runs") / ("run" if isinstance(source, Mapping) else Path(source).stem)


def short_text(recipe: Recipe) -> str:
    return yaml.safe_dump(short_mapping(recipe), sort_keys=False, allow_unicode=True, width=120)
