"""Checks across a whole recipe, for settings that are each valid but cannot work together or have no effect."""

import re
from collections.abc import Iterator

from pawl.components.config.algorithms import LossSettings
from pawl.components.config.data import DataSource
from pawl.components.config.derived import has_rewards
from pawl.components.config.image_rules import image_keys, vision_model_conflicts
from pawl.components.config.logging import logging_problems
from pawl.components.config.schema import Recipe, ValidationSettings
from pawl.components.core.user_code import is_reference
from pawl.components.recipe.algorithm_rules import algorithm_conflicts
from pawl.components.recipe.logged_metrics import stopping_conflicts
from pawl.components.recipe.lora_rules import lora_conflicts, lora_notes
from pawl.components.recipe.presets import stated_keys
from pawl.components.rewards.settings import MathSettings, UngradedSettings


def conflicts(recipe: Recipe) -> Iterator[str]:
    """Yield a message for each reason to refuse the recipe."""
    rollout, validation = recipe.rollout, recipe.validation
    if "" in rollout.stop_strings:
        yield "rollout.stop_strings holds empty text, which would end every completion at once"
    if validation.temperature == 0 and (validation.sampling.filters or validation.samples_per_prompt > 1):
        yield "validation.top_k, top_p and samples_per_prompt need a validation.temperature above 0, which is greedy"
    gpus = recipe.resources.gpus_per_node
    if gpus != "auto" and gpus < 0:
        yield "resources.gpus_per_node must be auto, 0 or more"
    yield from logging_problems(recipe.logging)
    yield from algorithm_conflicts(recipe)
    yield from lora_conflicts(recipe)
    yield from _checkpoint_conflicts(recipe)
    yield from _data_conflicts(recipe)
    yield from stopping_conflicts(recipe)


def idle_settings(recipe: Recipe) -> Iterator[str]:
    """Yield a note for each harmless setting that other settings leave without effect. These are not errors."""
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
    yield from lora_notes(recipe)
    if recipe.train.early_stopping and recipe.mode == "collect":
        yield "train.early_stopping has no effect while mode is collect."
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


def _data_conflicts(recipe: Recipe) -> Iterator[str]:
    data = recipe.data
    if data.train == () or data.validation == ():
        yield f"data.{'train' if data.train == () else 'validation'} is an empty list"
        return
    if data.validation and data.validation_split:
        yield "data.validation and data.validation_split are alternatives: set one of them to null"
    if data.validation_split and data.validation_split > 1 and data.validation_split % 1:
        yield "data.validation_split must be a fraction below 1, or a whole number of rows"
    if data.overlong == "truncate" and recipe.on_policy:
        yield "data.overlong truncate is for algorithms that sample nothing; a prompt that is cut asks something else"
    if data.max_prompt_length and not recipe.on_policy:
        yield "data.max_prompt_length is for algorithms that sample; model.max_length limits a whole row"
    yield from (f"environment.{problem}" for problem in recipe.environment.validate())
    yield from _weight_conflicts(recipe)
    if recipe.model.vision and len(set(recipe.model.vision.freeze)) == 3:
        yield "model.vision.freeze leaves nothing to train"
    if image_keys(recipe):  # The model is not open yet, but with such a key it must be one that reads images.
        yield from vision_model_conflicts(recipe)

    stated = data.stated("train") | data.stated("validation")
    for name, value in data.row_settings().items():
        inheriting = [source for source in stated.values() if name not in source.row_settings()]
        yield from _row_setting_conflicts(recipe, "data", name, value, inheriting)
    for dataset, source in stated.items():
        yield from _source_conflicts(f"data.{dataset}", source)
        for name, value in source.row_settings().items():
            yield from _row_setting_conflicts(recipe, f"data.{dataset}", name, value, [source])
        if source.environment is None:
            continue
        yield from (f"data.{dataset}.environment.{problem}" for problem in source.environment.validate())
        if not recipe.on_policy:
            yield f"data.{dataset}.environment has no effect: {recipe.algorithm.type} grades nothing"
        if source.environment.workers != 1:
            yield f"data.{dataset}.environment.workers has no effect: environment.workers serve every dataset"
    is_unused = all(source.environment for source in stated.values())
    defaults = [kind(workers=recipe.environment.workers) for kind in (MathSettings, UngradedSettings)]
    if is_unused and recipe.environment not in defaults:
        yield "environment has no effect, except for its workers: every dataset has its own"


def _row_setting_conflicts(
    recipe: Recipe, section: str, name: str, value: str, users: list[DataSource]
) -> Iterator[str]:
    dotted = f"{section}.{name}"
    if not users:
        yield f"{dotted} has no effect: every dataset has its own"
    elif name == "prompt_template" and "{prompt}" not in value:
        yield f"{dotted} must contain {{prompt}}"
    elif name in ("chosen_key", "rejected_key") and recipe.algorithm.spec.row_kind not in ("pair", "labelled"):
        yield f"{dotted} is for algorithms that read pairs, such as dpo"
    elif name == "label_key" and recipe.algorithm.spec.row_kind != "labelled":
        yield f"{dotted} is for kto"
    elif name in ("chosen_key", "rejected_key") and any(
        x.label_key or x.answer_key or recipe.data.label_key or recipe.data.answer_key for x in users
    ):
        yield f"{dotted} is for pairs, and cannot be combined with label_key or answer_key"
    elif name == "answer_key" and recipe.algorithm.spec.row_kind == "pair":
        yield f"{dotted} is not for pairs: name their columns with chosen_key and rejected_key"
    elif name == "answer_key" and recipe.on_policy:
        specs = [(source.environment or recipe.environment).spec for source in users]
        if not any(spec.reads_answer for spec in specs):
            yield f"{dotted} is for environment.type math; a reward function reads the row itself"


def _weight_conflicts(recipe: Recipe) -> Iterator[str]:
    weighted = [source.weight is not None for source in recipe.data.stated("train").values()]
    if weighted == [True]:
        yield "data.train.weight has no effect on a single dataset"
    elif any(weighted) and not all(weighted):
        yield f"data.train.{weighted.index(False)}.weight is required: give every dataset a weight, or none"
    for dataset, source in recipe.data.stated("validation").items():
        if source.weight is not None:
            yield f"data.{dataset}.weight has no effect: each held-out row counts once"


def _source_conflicts(name: str, source: DataSource) -> Iterator[str]:
    if source.transform is not None and not is_reference(source.transform):
        yield f"{name}.transform must look like my_rows.py:reshape"
    if source.repo is None:
        if source.name is None:
            yield f"{name}.name is required, or else {name}.repo and path"
        elif source.path:
            yield f"{name}.path needs {name}.repo"
    elif source.path is None or source.name or source.subset or source.split:
        yield f"{name}.repo needs {name}.path, and takes no name, subset or split"
    elif re.match(r"https?://[^/]*@|\w+://[^/]*:[^/]*@", source.repo):
        yield f"{name}.repo holds a credential, which would be stored with the run. Use a Git credential helper."
