"""Validate a recipe and all that it refers to, without taking any resources."""

import os
import shutil
import sys
from typing import Any

import numpy as np

from pawl.components.data.findings import census, first_example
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
    steps = inputs.total_steps(Progress())
    return {"recipe": as_mapping(resolved), "data": _data_figures(inputs), "steps": steps, "notes": inputs.notes()}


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
    inputs = open_inputs(recipe, read_repository)
    ray = sys.modules.get("ray")
    if not os.environ.get("RAY_ADDRESS") and not (ray and ray.is_initialized()):  # The workers will run here.
        import torch

        plan_placement(recipe, [Hardware(os.cpu_count() or 1, torch.cuda.device_count())])
        python = recipe.rollout.engine.python
        if python and not shutil.which(python):
            raise InputError(f"rollout.engine.python: {python} is not a program")
    return inputs
