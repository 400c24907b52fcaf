"""Validation of a recipe and of everything that it refers to, without starting a run."""

import importlib.util
import os
import shutil
from operator import attrgetter
from typing import Any

import numpy as np

from pawl.components.config.derived import episodic_environments, teacher_key
from pawl.components.config.schema import Recipe
from pawl.components.config.section import as_mapping
from pawl.components.core.handles import Progress
from pawl.components.core.pins import pinned
from pawl.components.data.token_stats import first_example, token_stats
from pawl.components.distillation.inputs import as_model
from pawl.components.engines import engine_spec
from pawl.components.engines.capabilities import check_slow_path
from pawl.components.engines.external.environment import find_environment
from pawl.components.errors import InputError
from pawl.components.models.families.warnings import path_notes
from pawl.components.models.files import ModelFiles, find_files, find_model, load_config, longest_sample
from pawl.components.preflight.episodes import first_prompt_stats
from pawl.components.preflight.recipe import Trials, try_everything
from pawl.components.preflight.rewards import Trial
from pawl.components.recipe.overrides import Override
from pawl.components.records import Role
from pawl.components.runs.algorithm_inputs import learners
from pawl.components.runs.inputs import Inputs, open_inputs
from pawl.components.serving.access import api_key, endpoint_note
from pawl.components.trainers.megatron.support import require_packages
from pawl.infra.cluster.placement import Hardware, Placement, plan_placement, stated_hardware
from pawl.infra.pools.sizing import describe_layout, planned_dtype
from pawl.infra.process.environment import prepare_environment, runs_here
from pawl.infra.remote.dvc_data import read_repository
from pawl.infra.workers.gym import check_gym
from pawl.pipelines.launch.pipeline_source import is_pipeline
from pawl.pipelines.launch.recipe_source import Looking, RecipeSource, resolve
from pawl.pipelines.staged.loading import load_pipeline

# The optional package that each of these keys needs.
_PACKAGES = {"logging.tensorboard": "tensorboard", "logging.wandb": "wandb", "checkpoint.mirror": "boto3"}


def check(
    recipe: RecipeSource, *overrides: Override, recipe_only: bool = False, layout_only: bool = False
) -> dict[str, Any]:
    """Return the resolved recipe with statistics on its data, rewards and memory. Raise `InputError` on any problem.

    For a pipeline, return the same for each of its `stages`. `recipe_only` opens no model or data, and `layout_only`
    only the models' configs. Neither inspects this machine.
    """
    if is_pipeline(recipe):
        from pawl.pipelines.staged.checking import outline, survey  # That module builds on this one.

        loaded = load_pipeline(recipe, overrides)
        prepare_environment()
        if recipe_only or layout_only:
            return {"stages": outline(loaded, with_layout=not recipe_only)}
        return {"stages": survey(loaded, list(loaded.stages), None, {}).reports}
    looking_at: Looking = "nothing" if recipe_only else "model" if layout_only else "machine"
    resolved, translation = resolve(recipe, overrides, looking_at)
    result: dict[str, Any] = {"recipe": as_mapping(resolved)}
    if translation:
        result["nemo_rl"] = translation.report()
    prepare_environment()
    if recipe_only or layout_only:
        return result | describe_outline(resolved, with_layout=not recipe_only)
    return result | describe_inputs(checked_inputs(resolved))


def describe_outline(recipe: Recipe, with_layout: bool) -> dict[str, Any]:
    """Check that the recipe fits the hardware that it states, and perhaps lay its models out from their configs."""
    placement = plan_placement(recipe, stated_hardware(recipe.resources))
    if not with_layout:
        return {}
    files, longest = _model_files(recipe)
    teachers = {x: _teacher_files(recipe, x) for x in placement.teachers}
    layout = describe_layout(recipe, files, teachers, placement, longest)
    return {"layout": layout, "slow_paths": _slow_paths(recipe, files["policy"], placement)}


def describe_inputs(inputs: Inputs) -> dict[str, Any]:
    """Try the rewards and episodes, and return statistics on the data, the rewards and the memory."""
    recipe = inputs.recipe
    with pinned(inputs.pins):
        trials = try_everything(inputs)
    data, files = _data_statistics(inputs, trials), learners(inputs.model.files, inputs.algorithm.critic)
    new_tokens = recipe.rollout.max_new_tokens if recipe.on_policy else 0
    longest = min(data["lengths"].get("max", inputs.model.max_length) + new_tokens, inputs.model.max_length)
    teachers = {x: inputs.algorithm.teachers[x].model.files for x in inputs.algorithm.teacher_hosts}
    layout = describe_layout(recipe, files, teachers, placement := _placement(inputs), longest, _gpu_bytes())
    result: dict[str, Any] = {"layout": layout, "slow_paths": _slow_paths(recipe, files["policy"], placement)}
    endpoint = [endpoint_note(recipe.rollout.endpoint)] if recipe.rollout.endpoint else []
    notes = [*inputs.notes(), *endpoint, *trials.notes]
    check_gym(inputs, notes.append, may_install=False)
    result |= {"data": data, "steps": inputs.total_steps(Progress()), "notes": notes}
    return result | {"rewards": list(map(_describe_trial, trials.rewards))}


def describe_trials(inputs: Inputs) -> dict[str, Any]:
    """Try the rewards and episodes, and return only what they gave."""
    with pinned(inputs.pins):
        trials = try_everything(inputs)
    return {"notes": trials.notes, "rewards": list(map(_describe_trial, trials.rewards))}


def _describe_trial(trial: Trial) -> dict[str, Any]:
    grade, about = trial.grade, {"source": trial.source, "row": trial.where, "completion": trial.completion}
    if grade is None or not grade.is_graded:
        return about | {"reward": None, "components": {}, "error": grade and grade.error}
    return about | {"reward": grade.reward, "components": {**grade.components, **grade.logged}, "error": None}


def _slow_paths(recipe: Recipe, files: ModelFiles, placement: Placement) -> list[str]:
    """Return a note for the trainer and for the engine if they cannot use their fast path with this model."""
    from transformers.utils import logging

    from pawl.components.models.fast_path_forecast import forecast_slow_reason
    from pawl.components.runs.backends import model_kind

    workers = ["trainer"] if recipe.train.backend.type == "torch" else []
    if recipe.on_policy and engine_spec(recipe).has_slow_path:
        workers.append("engine")
    if not workers:
        return []
    logging.disable_progress_bar()
    kind, dtype = model_kind(recipe, "policy", files), planned_dtype(recipe.model.precision, placement)
    reason = forecast_slow_reason(kind, files.local_folder(), dtype, recipe.model.trust_remote_code)
    check_slow_path(recipe, reason)
    return [note for worker in workers for note in path_notes(worker, reason)]


def _model_files(recipe: Recipe) -> tuple[dict[Role, ModelFiles], int]:
    """Return the files of the trained models, without their weights, and the most tokens in a sample."""
    policy = find_model(recipe.model, with_weights=False)
    longest, critic = longest_sample(load_config(policy, recipe.model), recipe.model), None
    if recipe.critic and recipe.critic.kind == "model":
        name = recipe.critic.model
        critic = find_files(name, None, "algorithm.critic.model", with_weights=False) if name else policy
        load_config(critic, recipe.model)
    return learners(policy, critic), longest


def _teacher_files(recipe: Recipe, index: int) -> ModelFiles:
    settings = as_model(recipe, index)
    files = find_files(settings.name, settings.revision, f"{teacher_key(recipe, index)}.name", with_weights=False)
    load_config(files, settings)
    return files


def _data_statistics(inputs: Inputs, trials: Trials) -> dict[str, Any]:
    train, held_out = token_stats(inputs.train), token_stats(inputs.validation) if inputs.validation else None
    both, shares = [train, held_out] if held_out else [train], inputs.train.shares()
    statistics = {
        "train_rows": len(train.lengths),
        "measured_rows": len(train.lengths),
        "validation_rows": len(held_out.lengths) if held_out else 0,
        "train_tokens": train.tokens,
        "trained_tokens": train.trained_tokens,
        "lengths": train.length_metrics(),
        "duplicate_rows": train.duplicates,
        "overlap_rows": int(np.isin(held_out.prompt_hashes, train.prompt_hashes).sum()) if held_out else 0,
        "dropped_rows": sum(counted.overlong for counted in both),
        "shortened_rows": sum(counted.shortened for counted in both),
        "malformed_rows": sum(counted.malformed for counted in both),
        "sources": [
            {"name": part.table.name, "rows": train.by_source[part.source], "share": shares[part.source]}
            for part in inputs.train.parts
        ],
        "example": first_example(inputs.train),
    }
    has_episodes = episodic_environments(inputs.recipe).keys() & train.by_source.keys()
    return statistics | (first_prompt_stats(inputs, train, trials.first_prompts) if has_episodes else {})


def checked_inputs(recipe: Recipe) -> Inputs:
    """Open a recipe's inputs, and check that the packages, devices and engine that it needs are there."""
    for key, package in _PACKAGES.items():
        if attrgetter(key)(recipe) and importlib.util.find_spec(package) is None:
            raise InputError(f"{key} needs a package that is not installed: pip install {package}")
    if recipe.rollout.endpoint and runs_here():
        api_key(recipe.rollout.endpoint)
    inputs = open_inputs(recipe, read_repository)
    if recipe.train.backend.type == "megatron":
        require_packages(recipe.train.backend)
    _placement(inputs)
    engine = recipe.rollout.engine
    if engine.python and runs_here() and not shutil.which(engine.python):
        raise InputError(f"{engine.python} is not a program", key="rollout.engine.python")
    if engine_spec(recipe).is_external:
        from pawl.components.engines.external.starting import require_fitting_model

        require_fitting_model(recipe, inputs.model.files.local_folder(), inputs.image_inputs)
        if runs_here():
            find_environment(engine)  # This raises if the engine is not installed.
    return inputs


def _gpu_bytes() -> int | None:
    """Return the memory of this machine's smallest GPU, or None if a run would use no GPU here."""
    import torch

    indices = range(torch.cuda.device_count() if runs_here() else 0)
    return min((torch.cuda.get_device_properties(index).total_memory for index in indices), default=None)


def _placement(inputs: Inputs) -> Placement:
    recipe, teachers = inputs.recipe, inputs.algorithm.teacher_hosts
    if not runs_here():
        return plan_placement(recipe, stated_hardware(recipe.resources), teachers)
    import torch

    return plan_placement(recipe, [Hardware(os.cpu_count() or 1, torch.cuda.device_count())], teachers)
