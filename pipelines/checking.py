"""Validate a recipe and all that it refers to, without taking any resources."""

import os
import shutil
from typing import Any

import numpy as np

from pawl.components.algorithm_inputs import learners
from pawl.components.data.findings import census, first_example
from pawl.components.distillation.inputs import as_model
from pawl.components.engines.external.environment import require_engine
from pawl.components.errors import InputError
from pawl.components.handles import Progress
from pawl.components.inputs import Inputs, open_inputs
from pawl.components.models.files import ModelFiles, find_files, load_config, longest_sample
from pawl.components.recipe.keys import as_mapping
from pawl.components.recipe.schema import Recipe
from pawl.components.recipe.teacher_rules import teacher_key
from pawl.components.records import Role
from pawl.components.serving.access import api_key
from pawl.components.trainers.megatron.support import require_packages
from pawl.infra.dvc_data import read_repository
from pawl.infra.environment import prepare_environment, runs_here
from pawl.infra.mirror import require_mirror_package
from pawl.infra.placement import Hardware, Placement, plan_placement, stated_hardware
from pawl.infra.tracking.tracker import require_sink_packages
from pawl.pipelines.recipe_source import RecipeSource, resolve
from pawl.pipelines.sizing import describe_layout


def check(
    recipe: RecipeSource, *overrides: str, recipe_only: bool = False, layout_only: bool = False
) -> dict[str, Any]:
    """The resolved recipe, with figures on its data and on each pool's memory. Raises `InputError` on any fault.

    `recipe_only` opens no model or data, and `layout_only` only the models' settings. Neither looks at this machine.
    """
    resolved, translation = resolve(
        recipe, overrides, "nothing" if recipe_only else "model" if layout_only else "machine"
    )
    result = {"recipe": as_mapping(resolved)} | ({"nemo_rl": translation.report()} if translation else {})
    prepare_environment()
    if recipe_only or layout_only:
        placement = plan_placement(resolved, stated_hardware(resolved.resources))
        if recipe_only:
            return result
        files, longest = _settings_of_models(resolved)
        teachers = {x: _settings_of_teacher(resolved, x) for x in placement.teachers}
        return result | {"layout": describe_layout(resolved, files, teachers, placement, longest)}
    inputs = checked_inputs(resolved)
    data, files = _data_figures(inputs), learners(inputs.model.files, inputs.algorithm.critic)
    new_tokens = resolved.rollout.max_new_tokens if resolved.on_policy else 0
    longest = min(data["lengths"]["max"] + new_tokens, inputs.model.max_length)
    teachers = {x: inputs.algorithm.teachers[x].model.files for x in inputs.algorithm.teacher_hosts}
    layout = describe_layout(resolved, files, teachers, _planned(inputs), longest)
    return result | {"data": data, "layout": layout, "steps": inputs.total_steps(Progress()), "notes": inputs.notes()}


def _settings_of_models(recipe: Recipe) -> tuple[dict[Role, ModelFiles], int]:
    """Their folders, which need no weights, and the most tokens of a sample."""
    policy = find_files(recipe.model.name, recipe.model.revision, "model.name", with_weights=False)
    longest, critic = longest_sample(load_config(policy, recipe.model), recipe.model), None
    if recipe.critic and recipe.critic.kind == "model":
        name = recipe.critic.model
        critic = find_files(name, None, "algorithm.critic.model", with_weights=False) if name else policy
        load_config(critic, recipe.model)
    return learners(policy, critic), longest


def _settings_of_teacher(recipe: Recipe, index: int) -> ModelFiles:
    settings = as_model(recipe, index)
    files = find_files(settings.name, settings.revision, f"{teacher_key(recipe, index)}.name", with_weights=False)
    load_config(files, settings)
    return files


def _data_figures(inputs: Inputs) -> dict[str, Any]:
    train, held_out = census(inputs.train), census(inputs.validation) if inputs.validation else None
    both, shares = [train, held_out] if held_out else [train], inputs.train.shares()
    return {
        "train_rows": len(train.lengths),
        "validation_rows": len(held_out.lengths) if held_out else 0,
        "train_tokens": train.tokens,
        "trained_tokens": train.trained_tokens,
        "lengths": train.length_figures(),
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


def checked_inputs(recipe: Recipe) -> Inputs:
    require_sink_packages(recipe.logging)
    if recipe.checkpoint.mirror:
        require_mirror_package()
    if recipe.rollout.endpoint and runs_here():
        api_key(recipe.rollout.endpoint)
    inputs = open_inputs(recipe, read_repository)
    if recipe.train.backend.type == "megatron":
        require_packages(recipe.train.backend)
    _planned(inputs)
    engine = recipe.rollout.engine
    if engine.python and runs_here() and not shutil.which(engine.python):
        raise InputError(f"rollout.engine.python: {engine.python} is not a program")
    if engine.is_external:
        from pawl.components.engines.external.building import require_fitting_model

        require_fitting_model(recipe, inputs.model.files.local_folder(), inputs.sight)
        if runs_here():
            require_engine(engine)
    return inputs


def _planned(inputs: Inputs) -> Placement:
    recipe, teachers = inputs.recipe, inputs.algorithm.teacher_hosts
    if not runs_here():
        return plan_placement(recipe, stated_hardware(recipe.resources), teachers)
    import torch

    return plan_placement(recipe, [Hardware(os.cpu_count() or 1, torch.cuda.device_count())], teachers)
