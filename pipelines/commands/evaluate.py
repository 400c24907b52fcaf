"""`pawl eval`: score a model, a run or a checkpoint on held-out rows, in this process."""

import json
import os
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pawl.components.config.derived import has_rewards, teachers_of
from pawl.components.config.schema import Recipe
from pawl.components.config.section import as_mapping
from pawl.components.core.files import json_lines
from pawl.components.core.pins import NO_PINS, pinned
from pawl.components.errors import InputError
from pawl.components.metrics.model_comparison import Results, side_by_side
from pawl.components.models.files import find_files
from pawl.components.recipe.load import load_recipe
from pawl.components.recipe.overrides import Override, override_texts
from pawl.components.recipe.python_values import as_plain
from pawl.components.records import Row
from pawl.components.runs.inputs import open_held_out
from pawl.components.runs.stored_recipes import stored_pins, stored_recipe
from pawl.components.runs.weights import BASE, chosen_step, model_folder
from pawl.components.storage.outputs import OutputFile, is_evaluation_metrics, is_evaluation_samples
from pawl.components.storage.run_paths import find_run
from pawl.infra.process.environment import prepare_environment
from pawl.infra.remote.dvc_data import read_repository
from pawl.pipelines.launch.recipe_source import RecipeSource, resolve_recipe

PathText = str | os.PathLike[str]
_YAML = (".yaml", ".yml")
_SHOWN_ANSWERS = 4
_TEXT_FIELDS = ("source", "row", "prompt", "expected", "rejected", "completion", "finish_reason")


def evaluate(
    source: RecipeSource,
    *overrides: Override,
    model: PathText | None = None,
    against: PathText | None = None,
    data: PathText | Any = None,
    k: int | None = None,
    output: PathText | None = None,
    samples: PathText | None = None,
    show: int | None = 0,
) -> dict[str, Any]:
    """Return a model's `validation/` metrics. With `against`, add that model's `against/` and the `difference/`.

    `source` is a recipe, a run, a checkpoint or a model. `model` and `against` are one of the last three, or `base`
    for the recipe's. `data`, a file or rows, replaces the held-out rows, and `k` is the samples for each. `output` is a
    file for the metrics, and `samples` one for a line per sample.

    With `show`, the result also has `generations`: what the models write for that many rows. None means a few rows
    for an offline algorithm, whose metrics say nothing about text, and otherwise none.
    """
    settings = override_texts(overrides)
    data = as_plain(data, "data.validation.name")
    recipe, source_model = _recipe_and_model(source, settings, data, k)
    writes_text = recipe.algorithm.spec.model_head == "language"
    if show is None:
        show = _SHOWN_ANSWERS if writes_text and not recipe.on_policy else 0
    if show < 0 or (show and not writes_text):
        raise InputError("--show must be at least 0, and is for a model that writes text.")
    datasets = [dataset.name for dataset in recipe.data.sources().values()]
    read = [x for x in (source, data, *datasets) if isinstance(x, str | os.PathLike)]
    metrics_file = None if output is None else OutputFile(Path(output), "--output", is_evaluation_metrics, read)
    samples_file = None if samples is None else OutputFile(Path(samples), "--samples", is_evaluation_samples, read)
    if metrics_file and samples_file and metrics_file.path.resolve() == samples_file.path.resolve():
        raise InputError(f"--output and --samples are both {output}. Choose two files.")
    for file in filter(None, (metrics_file, samples_file)):
        file.check()

    names = [os.fspath(name) for name in (model or source_model, against) if name]
    results = _score(recipe, names, settings, source, show)
    if samples_file:
        lines = ({"model": name} | row for name, x in zip(names, results, strict=True) for row in x.samples)
        samples_file.write(json_lines(lines))
    metrics = side_by_side(results, recipe.validation.samples_per_prompt)
    if metrics_file:
        metrics_file.write(json.dumps(metrics, indent=2).encode() + b"\n")
    return {**metrics, "generations": _generations(results, show)} if show else metrics


def _generations(results: Sequence[Results], count: int) -> list[Row]:
    """Return the first model's first text for each of `count` rows, with the second model's as `against`."""
    texts = [dict[tuple[str, int], Row]() for _ in results]
    for by_row, model in zip(texts, results, strict=True):
        for sample in (sample for sample in model.samples if "completion" in sample):
            by_row.setdefault((sample["source"], sample["row"]), sample)
    generations = {row: {name: x[name] for name in _TEXT_FIELDS if name in x} for row, x in texts[0].items()}
    for row, sample in texts[1].items() if len(texts) > 1 else ():
        if row in generations:  # The two tokenizers may let different rows fit.
            generations[row]["against"] = {name: sample[name] for name in ("completion", "finish_reason")}
    return list(generations.values())[:count]


def score_models(source: RecipeSource, overrides: Sequence[Override], models: Sequence[PathText]) -> list[Results]:
    """Return each model's results on the recipe's held-out rows, sample by sample."""
    settings = override_texts(overrides)
    recipe, _ = _recipe_and_model(source, settings, None, None)
    return _score(recipe, [os.fspath(model) for model in models], settings, source, answers=0)


def _score(
    recipe: Recipe, names: Sequence[str], overrides: Sequence[str], source: RecipeSource, answers: int
) -> list[Results]:
    if not recipe.data.has_validation:
        raise InputError("data.validation or --data is required: it names the rows to evaluate on")
    if recipe.on_policy and not recipe.teachers and not has_rewards(recipe, "validation"):
        raise InputError("environment.type is none, so there is nothing to evaluate by")
    prepare_environment()
    located = list(map(_located, names))
    found = find_run(Path(source)) if isinstance(source, str | os.PathLike) else None
    with pinned(stored_pins(found[0]) if found else NO_PINS):  # A run keeps its Hub commits and its date.
        return [_results(recipe, name, overrides, answers) for name in located]


def _recipe_and_model(
    source: RecipeSource, overrides: Sequence[str], data: PathText | None, k: int | None
) -> tuple[Recipe, PathText]:
    data_overrides = [x for x in overrides if data and x.startswith("data.validation.")]
    settings = [override for override in overrides if override not in data_overrides]
    source_model: PathText = BASE
    if not isinstance(source, str | os.PathLike):
        recipe = resolve_recipe(source, settings)
    elif found := find_run(Path(source)):
        recipe, source_model = load_recipe(stored_recipe(found[0]), ["checkpoint={}", *settings]), source
    elif (path := Path(source)).is_dir() or ("/" in str(source) and not path.exists() and path.suffix not in _YAML):
        if not data:
            raise InputError(f"{source} is not a recipe or a run. If it is a model, name the rows with --data.")
        recipe = load_recipe({"model": {"name": source}, "data": {"train": data}}, settings)
    else:
        recipe = resolve_recipe(source, settings)
    if data:
        recipe = load_recipe(_with_rows(recipe, data, settings), data_overrides)
    if k is None:
        return recipe, source_model
    if k < 1 or not recipe.on_policy:
        raise InputError("-k must be at least 1, and is for a recipe that samples.")
    held_out = replace(recipe.validation, samples_per_prompt=k)
    if k > 1 and not held_out.temperature:  # Greedy samples would all be the same.
        rollout = recipe.rollout
        held_out = replace(held_out, temperature=rollout.temperature, top_k=rollout.top_k, top_p=rollout.top_p)
    return replace(recipe, validation=held_out), source_model


def _with_rows(recipe: Recipe, rows: PathText, overrides: Sequence[str]) -> dict[str, Any]:
    """Return the recipe with `rows` as its data, to be read and graded as its own held-out rows are."""
    sources = (recipe.data.stated("validation") or recipe.data.stated("train")).values()
    ways = [x.row_settings() | {"environment": x.environment and as_mapping(x.environment)} for x in sources]
    if any(way != ways[0] for way in ways):
        problem = "the recipe's datasets are read or graded in different ways"
        raise InputError(problem, key="--data", hint="Set data.validation.")
    mapping = as_mapping(recipe)
    mapping["data"] |= {role: ways[0] | {"name": rows} for role in ("train", "validation")} | {"validation_split": None}
    if any(teacher.datasets for teacher in recipe.teachers):
        mapping["algorithm"]["teachers"] = _teacher_of_new_rows(recipe)
    if not any(override.startswith("validation.max_rows=") for override in overrides):
        mapping["validation"]["max_rows"] = None
    return mapping


def _teacher_of_new_rows(recipe: Recipe) -> dict[str, Any]:
    """Return the teacher of the recipe's held-out rows. It is used only if the recipe has no reward."""
    datasets = recipe.data.stated("validation") or recipe.data.stated("train")
    found = {index for dataset in datasets for index in teachers_of(recipe, dataset, "")}
    if len(found) != 1 and recipe.on_policy and not has_rewards(recipe, "validation"):
        problem = "the recipe's datasets have different teachers"
        raise InputError(problem, key="--data", hint="Set algorithm.teachers to one.")
    return as_mapping(recipe.teachers[min(found, default=0)]) | {"datasets": [], "agents": []}


def _located(name: str) -> str:
    """Locate a model before any is scored, so that a typo costs no time. A Hub id means its current commit."""
    if found := find_run(Path(name)):
        chosen_step(*found)
    elif name != BASE:
        return str(find_files(name, None, "model", with_weights=True).folder)
    return name


def _results(recipe: Recipe, name: str, overrides: Sequence[str], answers: int) -> Results:
    from transformers.utils import logging

    from pawl.components.core.hardware import local_device
    from pawl.components.runs.answers import with_answers
    from pawl.components.runs.held_out import compute_loss, sample_and_grade

    logging.disable_progress_bar()
    device = local_device(recipe.resources.gpus_per_node)
    with tempfile.TemporaryDirectory() as scratch:
        evaluated = recipe if name == BASE else _with_model(recipe, name, overrides, Path(scratch))
        inputs = open_held_out(evaluated, read_repository)
        if recipe.on_policy:
            return sample_and_grade(inputs, device)
        return with_answers(compute_loss(inputs, recipe.model, device), inputs, device, answers)


def _with_model(recipe: Recipe, name: str, overrides: Sequence[str], scratch: Path) -> Recipe:
    """Return the recipe with another model. A run's checkpoint is first exported to `scratch`."""
    if found := find_run(Path(name)):
        moved = [override for override in overrides if override.startswith("model.name=")]
        with pinned(stored_pins(found[0])):  # Its base model may be another commit than the other run's.
            name = str(model_folder(found[0], chosen_step(*found), moved, scratch))
    return replace(recipe, model=replace(recipe.model, name=name, revision=None, tokenizer=None, lora=None))
