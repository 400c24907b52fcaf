"""Validate a recipe and all that it refers to, without taking any resources."""

import os
import shutil
import sys
from typing import Any

from pawl.components.errors import InputError
from pawl.components.handles import Progress
from pawl.components.inputs import Inputs, open_inputs
from pawl.components.recipe.keys import as_mapping
from pawl.components.recipe.schema import Recipe
from pawl.infra.dvc_data import read_repository
from pawl.infra.environment import prepare_environment
from pawl.infra.mirror import require_mirror_package
from pawl.infra.placement import Hardware, plan_placement
from pawl.infra.tracking.tracker import require_sink_packages
from pawl.pipelines.recipe_source import RecipeSource, resolve_recipe


def check(recipe: RecipeSource, *overrides: str, recipe_only: bool = False) -> dict[str, Any]:
    """The resolved recipe and, unless `recipe_only`, figures on the data. Raises `InputError` on any fault."""
    resolved = resolve_recipe(recipe, overrides)
    if recipe_only:
        return {"recipe": as_mapping(resolved)}
    prepare_environment()
    inputs = checked_inputs(resolved)
    lengths = [len(inputs.train.draw([draw])[0].token_ids) for draw in range(len(inputs.train))]
    data = {
        "train_rows": len(inputs.train),
        "validation_rows": len(inputs.validation or ()),
        "train_tokens": sum(lengths),
        "longest_prompt": max(lengths),
        "dropped_rows": sum(len(prompts.overlong) for prompts in (inputs.train, inputs.validation) if prompts),
        "first_prompt": inputs.train.renderer.text(inputs.train.columns.messages(inputs.train.draw([0])[0].row)),
    }
    steps = inputs.total_steps(Progress())
    return {"recipe": as_mapping(resolved), "data": data, "steps": steps, "notes": inputs.notes()}


def checked_inputs(recipe: Recipe) -> Inputs:
    require_sink_packages(recipe.logging)
    if recipe.checkpoint.mirror:
        require_mirror_package()
    inputs = open_inputs(recipe, read_repository)
    ray = sys.modules.get("ray")
    if not os.environ.get("RAY_ADDRESS") and not (ray and ray.is_initialized()):  # The workers will run here.
        import torch

        plan_placement(recipe, [Hardware(os.cpu_count() or 1, torch.cuda.device_count())])
        python = recipe.rollout.engine.python
        if python and not shutil.which(python):
            raise InputError(f"rollout.engine.python: {python} is not a program")
    return inputs
