"""Score a model, a run or a checkpoint on held-out rows, in this process."""

import json
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pawl.components.errors import InputError
from pawl.components.evaluation import paired_difference
from pawl.components.handles import Metrics
from pawl.components.inputs import open_held_out
from pawl.components.models.files import find_files
from pawl.components.recipe.data_rules import has_rewards
from pawl.components.recipe.keys import as_mapping
from pawl.components.recipe.load import load_recipe
from pawl.components.recipe.schema import Recipe
from pawl.components.recipe.teacher_rules import teachers_of
from pawl.components.storage.branching import stored_recipe
from pawl.components.storage.files import write_atomically, write_lines
from pawl.components.summary import prefixed
from pawl.infra.dvc_data import read_repository
from pawl.infra.environment import prepare_environment
from pawl.pipelines.exporting import chosen_step, find_run, model_folder
from pawl.pipelines.recipe_source import RecipeSource, resolve_recipe

if TYPE_CHECKING:
    from pawl.components.held_out import Results

PathText = str | os.PathLike[str]
BASE = "base"


def evaluate(
    source: RecipeSource,
    *overrides: str,
    model: PathText | None = None,
    against: PathText | None = None,
    data: PathText | None = None,
    k: int | None = None,
    output: PathText | None = None,
    samples: PathText | None = None,
) -> Metrics:
    """The `validation/` metrics, and with `against` also its own under `against/` and their `difference/`.

    `source` is a recipe, a run, a checkpoint or a model. `model` and `against` are one of the last three, or `base`
    for the recipe's. `data` replaces the held-out rows, and `k` is the samples for each. `output` is a file for the
    metrics, and `samples` one for a line per sample.
    """
    for file in filter(None, (output, samples)):
        if Path(file).exists() and not Path(file).is_file():
            raise InputError(f"{file} is not a plain file to write to.")
    recipe, own_model = _recipe_and_model(source, overrides, data, k)
    if not recipe.data.has_validation:
        raise InputError("data.validation or --data is required: it names the rows to evaluate on")
    if recipe.on_policy and not recipe.teachers and not has_rewards(recipe, "validation"):
        raise InputError("environment.type is none, so there is nothing to evaluate by")
    prepare_environment()
    names = [os.fspath(name) for name in (model or own_model, against) if name]
    for name in names:
        _require_model(name)
    first, *others = results = [_results(recipe, name, overrides) for name in names]

    metrics = dict(first.metrics)
    for other in others:
        metrics |= {name.replace("validation/", "against/", 1): value for name, value in other.metrics.items()}
        shared = [row for row in first.scores if row in other.scores]  # Their tokenizers may let other rows fit.
        if not shared:
            raise InputError(f"No held-out row fits both {names[0]} and {names[1]}.")
        scores = ([each.scores[row] for row in shared] for each in (first, other))
        metrics |= prefixed(f"difference/{first.measure}", paired_difference(*scores))
    if samples is not None:
        write_lines(
            Path(samples), ({"model": n} | row for n, x in zip(names, results, strict=True) for row in x.samples)
        )
    if output is not None:
        write_atomically(Path(output), json.dumps(metrics, indent=2).encode() + b"\n")
    return metrics


def _recipe_and_model(
    source: RecipeSource, overrides: Sequence[str], data: PathText | None, k: int | None
) -> tuple[Recipe, PathText]:
    of_the_data = [x for x in overrides if data and x.startswith("data.validation.")]
    settings = [override for override in overrides if override not in of_the_data]
    own_model: PathText = BASE
    if not isinstance(source, str | os.PathLike):
        recipe = resolve_recipe(source, settings)
    elif found := find_run(Path(source)):
        recipe, own_model = load_recipe(stored_recipe(found[0]), ["checkpoint={}", *settings]), source
    elif Path(source).is_dir() or ("/" in str(source) and not Path(source).exists() and not _is_yaml(source)):
        if not data:
            raise InputError(f"{source} is not a recipe or a run. If it is a model, name the rows with --data.")
        recipe = load_recipe({"model": {"name": source}, "data": {"train": data}}, settings)
    else:
        recipe = resolve_recipe(source, settings)
    if data:
        recipe = load_recipe(_with_rows(recipe, data, settings), of_the_data)
    if k is None:
        return recipe, own_model
    if k < 1 or not recipe.on_policy:
        raise InputError("-k must be at least 1, and is for a recipe that samples.")
    held_out = replace(recipe.validation, samples_per_prompt=k)
    if k > 1 and not held_out.temperature:  # Greedy samples would all be the same.
        held_out = replace(held_out, **vars(recipe.rollout.sampling))
    return replace(recipe, validation=held_out), own_model


def _with_rows(recipe: Recipe, rows: PathText, overrides: Sequence[str]) -> dict[str, Any]:
    """The new rows are read and graded as the recipe's held-out rows are."""
    sources = (recipe.data.stated("validation") or recipe.data.stated("train")).values()
    ways = [x.row_settings() | {"environment": x.environment and as_mapping(x.environment)} for x in sources]
    if any(way != ways[0] for way in ways):
        raise InputError("--data: the recipe's datasets are read or graded in different ways. Set data.validation.")
    mapping = as_mapping(recipe)
    mapping["data"] |= {role: ways[0] | {"name": rows} for role in ("train", "validation")} | {"validation_split": None}
    if any(teacher.datasets for teacher in recipe.teachers):
        mapping["algorithm"]["teachers"] = _teacher_of_new_rows(recipe)
    if not any(override.startswith("validation.max_rows=") for override in overrides):
        mapping["validation"]["max_rows"] = None
    return mapping


def _teacher_of_new_rows(recipe: Recipe) -> dict[str, Any]:
    """That of the held-out rows. It is asked only where there is no reward."""
    places = recipe.data.stated("validation") or recipe.data.stated("train")
    found = {index for place in places for index in teachers_of(recipe, place, "")}
    if len(found) != 1 and recipe.on_policy and not has_rewards(recipe, "validation"):
        raise InputError("--data: the recipe's datasets have different teachers. Set algorithm.teachers to one.")
    return as_mapping(recipe.teachers[min(found, default=0)]) | {"datasets": [], "agents": []}


def _is_yaml(source: PathText) -> bool:
    return Path(source).suffix in (".yaml", ".yml")


def _require_model(name: str) -> None:
    """So that a mistyped second model is reported before the first has been scored."""
    if found := find_run(Path(name)):
        chosen_step(*found)
    elif name != BASE:
        find_files(name, None, "model", with_weights=True)


def _results(recipe: Recipe, name: str, overrides: Sequence[str]) -> "Results":
    import torch
    from transformers.utils import logging

    from pawl.components.held_out import compute_loss, sample_and_grade

    logging.disable_progress_bar()
    device = torch.device("cuda" if torch.cuda.is_available() and recipe.resources.gpus_per_node else "cpu")
    with _with_model(recipe, name, overrides) as own:
        inputs = open_held_out(own, read_repository)
        if recipe.on_policy:
            return sample_and_grade(inputs, device)
        return compute_loss(inputs, recipe.model, device)


@contextmanager
def _with_model(recipe: Recipe, name: str, overrides: Sequence[str]) -> Iterator[Recipe]:
    if name == BASE:
        yield recipe
        return
    with tempfile.TemporaryDirectory() as scratch:
        if found := find_run(Path(name)):
            moved = [override for override in overrides if override.startswith("model.name=")]
            name = str(model_folder(found[0], chosen_step(*found), moved, Path(scratch)))
        yield replace(recipe, model=replace(recipe.model, name=name, revision=None, tokenizer=None, lora=None))
