"""Settings that are each valid but cannot work together, or would do nothing."""

import json
import re
from collections.abc import Iterator

from pawl.components.recipe.algorithms import GrpoSettings, KlSettings, LossSettings
from pawl.components.recipe.data_rules import data_conflicts
from pawl.components.recipe.schema import CheckpointSettings, Recipe, ValidationSettings

_DEFAULT_CLIPS = (LossSettings.clip_low, LossSettings.clip_high)


def conflicts(recipe: Recipe) -> Iterator[str]:
    train, rollout, validation = recipe.train, recipe.rollout, recipe.validation
    rollout_size = rollout.prompts_per_step * rollout.samples_per_prompt
    if train.steps and train.epochs:
        yield "train.steps and train.epochs are alternatives: set one of them to null"
    if train.batch_size and rollout_size % train.batch_size:
        yield (
            f"train.batch_size ({train.batch_size}) must divide the {rollout_size} samples of a rollout "
            "(rollout.prompts_per_step x rollout.samples_per_prompt)"
        )
    if not all(0 <= beta < 1 for beta in train.optimizer.betas):
        yield "train.optimizer.betas must each be at least 0 and below 1"
    if "" in rollout.stop_strings:
        yield "rollout.stop_strings holds empty text, which would end every completion at once"
    if validation.temperature == 0 and (validation.sampling.filters or validation.samples_per_prompt > 1):
        yield "validation.top_k, top_p and samples_per_prompt need a validation.temperature above 0, which is greedy"
    try:
        json.dumps(recipe.model.chat_template_kwargs)
    except (TypeError, ValueError):
        yield "model.chat_template_kwargs may hold only JSON values: put quotes around a date"
    gpus = recipe.resources.gpus_per_node
    if gpus != "auto" and gpus < 0:
        yield "resources.gpus_per_node must be auto, 0 or more"
    if recipe.logging.model_name and re.search("[/:]", recipe.logging.model_name):
        yield "logging.model_name may not hold / or :"
    if recipe.on_policy:
        yield from _algorithm_conflicts(recipe.algorithm)
    yield from _checkpoint_conflicts(recipe)
    yield from data_conflicts(recipe)


def idle_settings(recipe: Recipe) -> Iterator[str]:
    """Settings that are sound but that others leave without effect. They earn a note and not an error."""
    if not recipe.on_policy:
        return
    loss, single_update = recipe.algorithm.loss, recipe.updates_per_step == 1
    if single_update and (loss.clip_low, loss.clip_high, loss.dual_clip) != (*_DEFAULT_CLIPS, None):
        yield "The ratio is always 1 with one update per rollout, so clipping it has no effect. See train.batch_size."
    if single_update and not recipe.algorithm.kl_coef and recipe.train.logprob_tokens:
        yield "train.logprob_tokens has no effect: with one update per rollout and no KL there is no logprob pass."
    if recipe.data.validation is None and recipe.validation != ValidationSettings():
        yield "The validation settings have no effect without data.validation."
    saving = recipe.checkpoint
    if saving.keep_best and saving.metric.startswith("validation/") and saving.every % recipe.validation.every:
        yield "Only a checkpoint of a validated step can be a best one. See checkpoint.every and validation.every."


def _checkpoint_conflicts(recipe: Recipe) -> Iterator[str]:
    saving = recipe.checkpoint
    usual = saving if recipe.algorithm.type == "sft" else CheckpointSettings()
    if saving.must_save_by is not None and not re.fullmatch(r"[0-9]+(:[0-9]+){1,3}", saving.must_save_by):
        yield f"checkpoint.must_save_by must look like 03:45:00 or 1:00:00:00, not {saving.must_save_by!r}"
    if saving.mirror is not None and not re.fullmatch(r"s3://[\w.-]+/.*[^/]/?", saving.mirror):
        yield "checkpoint.mirror must look like s3://bucket/runs/first"
    if not saving.keep_best and (saving.metric, saving.higher_is_better) != (usual.metric, usual.higher_is_better):
        yield "checkpoint.metric and higher_is_better have no effect while checkpoint.keep_best is 0"
    if not saving.metric.startswith(("train/", "validation/")):
        yield "checkpoint.metric must begin with train/ or validation/"
    if saving.keep_best and saving.metric.startswith("validation/") and recipe.data.validation is None:
        yield f"checkpoint.metric {saving.metric} needs data.validation"


def _algorithm_conflicts(algorithm: GrpoSettings) -> Iterator[str]:
    loss, correction = algorithm.loss, algorithm.loss.correction
    if not algorithm.kl_coef and algorithm.type == "grpo" and algorithm.kl != KlSettings():
        yield "algorithm.kl has no effect while algorithm.kl_coef is 0"
    if loss.ratio == "sequence" and (loss.average, loss.objective) != ("sequence", "clipped"):
        yield "algorithm.loss.ratio sequence needs average sequence and objective clipped"
    if loss.ratio == "sequence" and correction.type == "seq-mask-tis":
        yield "algorithm.loss.correction.type seq-mask-tis needs algorithm.loss.ratio token"
    if loss.objective == "cispo" and loss.average != "token":
        yield "algorithm.loss.objective cispo needs average token"
    if loss.objective != "clipped" and loss.dual_clip:
        yield "algorithm.loss.dual_clip needs objective clipped"
    if loss.objective == "reinforce" and (loss.clip_low, loss.clip_high) != _DEFAULT_CLIPS:
        yield "algorithm.loss.clip_low and clip_high have no effect with objective reinforce"
    if correction.sequence_weight == "product" and (loss.ratio != "sequence" or correction.type == "none"):
        yield "algorithm.loss.correction.sequence_weight needs a correction type and algorithm.loss.ratio sequence"
    if correction.type in ("none", "untruncated"):
        if correction.low is not None or correction.high is not None:
            yield f"algorithm.loss.correction.low and high have no effect with type {correction.type}"
    elif correction.high is None or (correction.low is None and correction.type != "tis"):
        needed = "high" if correction.type == "tis" else "low and high"
        yield f"algorithm.loss.correction.type {correction.type} needs {needed}"
    elif (correction.low or 0) > correction.high:
        yield "algorithm.loss.correction.low is above high"
