"""Checks of a stage against the stages before it."""

import os
from collections.abc import Mapping, Sequence

from pawl.components.config.derived import has_rewards
from pawl.components.errors import InputError
from pawl.pipelines.staged.definition import REFERENCE, PipelineStage, referred_stage


def check_stage(stage: PipelineStage, earlier: Mapping[str, PipelineStage], all_names: Sequence[str]) -> None:
    """Raise `InputError` if the stage names a stage that cannot serve it, or could not run within a pipeline."""
    recipe = stage.recipe
    for key, name in stage.models.items():
        if name in all_names and not os.path.isdir(name):  # noqa: PTH112 (any text)
            raise InputError(f"write {REFERENCE}{name} for that stage's model", key=key)
        if (wanted := referred_stage(name)) is None:
            continue
        if wanted not in earlier:
            raise InputError(f"there is no earlier stage {wanted}. Before it: {', '.join(earlier) or 'none'}", key=key)
        _check_kind(stage, key, earlier[wanted])
    if not stage.is_evaluation:
        if recipe.checkpoint.mirror and "{name}" not in recipe.checkpoint.mirror:
            raise InputError("needs {name}, since each version of a stage is a run", key="checkpoint.mirror")
    elif not recipe.data.has_validation:
        raise InputError("data.validation is required: it names the rows to evaluate on")
    elif recipe.on_policy and not recipe.teachers and not has_rewards(recipe, "validation"):
        raise InputError("environment.type is none, so there is nothing to evaluate by")


def _check_kind(stage: PipelineStage, key: str, source: PipelineStage) -> None:
    if not source.makes_model:
        raise InputError(f"stage {source.name} trains no model", key=key)
    is_reward = "environment" in key.split(".")
    if is_reward and not source.makes_reward_model:
        raise InputError(f"stage {source.name} trains a language model, not a reward model", key=key)
    takes_scores = is_reward or stage.recipe.algorithm.spec.model_head == "score"
    if source.makes_reward_model and not takes_scores and not key.endswith(("critic.model", "tokenizer")):
        raise InputError(f"stage {source.name} trains a reward model, which cannot write text", key=key)
