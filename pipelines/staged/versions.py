"""The hash that names a version of a stage, and whether a version holds the stage's finished result."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path

from pawl.components.config.derived import environments
from pawl.components.core.files import digest_of
from pawl.components.models.files import find_model, model_digest
from pawl.components.runs.inputs import Inputs, open_held_out
from pawl.components.runs.lineage import describe_reward, fingerprint, held_out_digest, reward_changes
from pawl.components.runs.stored_recipes import stored_recipe
from pawl.components.storage.run_directory import RunDirectory
from pawl.infra.remote.dvc_data import read_repository
from pawl.pipelines.commands.check import checked_inputs
from pawl.pipelines.staged.definition import BASE, PipelineStage
from pawl.pipelines.staged.directory import PipelineDirectory

METRICS_FILE, SAMPLES_FILE = "metrics.json", "samples.jsonl"


def open_stage(stage: PipelineStage) -> list[Inputs]:
    """Open the inputs of a stage whose models are bound: a run's, or an evaluation's for each model that it scores."""
    recipe = stage.recipe
    if not stage.is_evaluation:
        return [checked_inputs(recipe)]
    others = (replace(recipe.model, name=x, revision=None, tokenizer=None, lora=None) for x in stage.scored.values())
    models = (recipe.model if other.name == BASE else other for other in others)
    return [open_held_out(replace(recipe, model=model), read_repository) for model in models]


def find_version(directory: PipelineDirectory, stage: PipelineStage, opened: Sequence[Inputs]) -> Path:
    """Return the folder for a stage's result. It may not exist yet."""
    key = _version_key(stage, opened)
    versions = (directory.version(stage.name, f"{key}-{n}" if n > 1 else key) for n in count(1))
    return next(version for version in versions if not _was_altered(RunDirectory(version), opened[0]))


def _version_key(stage: PipelineStage, opened: Sequence[Inputs]) -> str:
    """Return a hash of the data, code, settings and weights that decide a stage's result. It covers no path."""
    recipe = stage.recipe
    parts: list[object] = [(fingerprint(inputs), inputs.model.stop_token_ids) for inputs in opened]
    parts.append([settings.on_error for settings in environments(recipe).values()])  # A run may change it midway.
    if stage.is_evaluation:
        parts += map(held_out_digest, opened)
        if not recipe.on_policy:  # A loss may have the recipe's own model as its reference.
            parts.append(model_digest(find_model(recipe.model, with_weights=True).folder))
    return digest_of(parts)[:12]


def _was_altered(directory: RunDirectory, inputs: Inputs) -> bool:
    """Return whether someone has continued the run by hand, to another length or with another reward."""
    if not directory.recipe_file.is_file():
        return False
    stored, train, reward = stored_recipe(directory)["train"], inputs.recipe.train, describe_reward(inputs)
    has_other_reward = any(reward_changes(used, reward) for used in directory.read_lineage().rewards)
    return has_other_reward or (stored["steps"], stored["epochs"]) != (train.steps, train.epochs)


def is_done(stage: PipelineStage, version: Path) -> bool:
    if stage.is_evaluation:
        return (version / METRICS_FILE).is_file()
    state = RunDirectory(version).read_state()
    is_cut_short = state.stop_reason and not stage.recipe.train.early_stopping  # A callback has stopped it.
    return RunDirectory(version).is_finished() and state.published and not is_cut_short
