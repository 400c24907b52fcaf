"""Settings that are each valid but cannot work together, or would do nothing."""

import re
from collections.abc import Iterator

from pawl.components.recipe.algorithm_rules import algorithm_conflicts
from pawl.components.recipe.algorithms import LossSettings
from pawl.components.recipe.data_rules import data_conflicts, has_rewards
from pawl.components.recipe.keys import is_json
from pawl.components.recipe.presets import stated_keys
from pawl.components.recipe.schema import Recipe, ValidationSettings


def conflicts(recipe: Recipe) -> Iterator[str]:
    rollout, validation = recipe.rollout, recipe.validation
    if "" in rollout.stop_strings:
        yield "rollout.stop_strings holds empty text, which would end every completion at once"
    if validation.temperature == 0 and (validation.sampling.filters or validation.samples_per_prompt > 1):
        yield "validation.top_k, top_p and samples_per_prompt need a validation.temperature above 0, which is greedy"
    if not is_json(recipe.model.chat_template_kwargs):
        yield "model.chat_template_kwargs may hold only JSON values: put quotes around a date"
    gpus = recipe.resources.gpus_per_node
    if gpus != "auto" and gpus < 0:
        yield "resources.gpus_per_node must be auto, 0 or more"
    if recipe.logging.model_name and re.search("[/:]", recipe.logging.model_name):
        yield "logging.model_name may not hold / or :"
    yield from algorithm_conflicts(recipe)
    yield from _checkpoint_conflicts(recipe)
    yield from data_conflicts(recipe)


def idle_settings(recipe: Recipe) -> Iterator[str]:
    """Settings that are sound but that others leave without effect. They earn a note and not an error."""
    algorithm, single_update = recipe.on_policy, recipe.updates_per_step == 1
    if algorithm and single_update:
        loss, usual = algorithm.loss, LossSettings()
        if (loss.clip_low, loss.clip_high, loss.dual_clip) != (usual.clip_low, usual.clip_high, None):
            yield "The ratio is always 1 with one update per rollout, so clipping has no effect. See train.batch_size."
        needs_a_pass = algorithm.kl_coef or recipe.critic or recipe.teachers or algorithm.shaping.max_prob_error
        if recipe.train.logprob_tokens and not needs_a_pass:
            yield "train.logprob_tokens has no effect: with one update per rollout and no KL there is no logprob pass."
    if not recipe.data.has_validation and recipe.validation != ValidationSettings():
        yield "The validation settings have no effect without data.validation."
    saving = recipe.checkpoint
    if saving.keep_best and saving.metric.startswith("validation/") and saving.every % recipe.validation.every:
        yield "Only a checkpoint of a validated step can be a best one. See checkpoint.every and validation.every."


def _checkpoint_conflicts(recipe: Recipe) -> Iterator[str]:
    saving = recipe.checkpoint
    if saving.must_save_by is not None and not re.fullmatch(r"[0-9]+(:[0-9]+){1,3}", saving.must_save_by):
        yield f"checkpoint.must_save_by must look like 03:45:00 or 1:00:00:00, not {saving.must_save_by!r}"
    if saving.mirror is not None and not re.fullmatch(r"s3://[\w.-]+/.*[^/]/?", saving.mirror):
        yield "checkpoint.mirror must look like s3://bucket/runs/first"
    if not saving.keep_best and {"checkpoint.metric", "checkpoint.higher_is_better"} & set(stated_keys(recipe)):
        yield "checkpoint.metric and higher_is_better have no effect while checkpoint.keep_best is 0"
    if not saving.metric.startswith(("train/", "validation/")):
        yield "checkpoint.metric must begin with train/ or validation/"
    if saving.keep_best and saving.metric.startswith("validation/") and not recipe.data.has_validation:
        yield f"checkpoint.metric {saving.metric} needs data.validation"
    is_ungraded = recipe.on_policy and not has_rewards(recipe, "validation")
    if saving.keep_best and saving.metric == "validation/accuracy" and is_ungraded:
        yield "checkpoint.metric validation/accuracy needs an environment; without one there is validation/teacher_gap"
    if saving.keep_best and saving.metric.endswith("/teacher_gap") and saving.higher_is_better:
        yield f"checkpoint.metric {saving.metric} should fall: set checkpoint.higher_is_better=false"
