"""The parts of scheduled retraining: whether the data is new, and whether the new model beats the current one."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pawl.components.config.derived import has_rewards
from pawl.components.config.lora import exports_model
from pawl.components.config.model import ModelSettings
from pawl.components.config.schema import Recipe
from pawl.components.core import files
from pawl.components.errors import InputError, PawlError
from pawl.components.metrics.model_comparison import Verdict, judge_results
from pawl.components.models.files import find_files, load_tokenizer
from pawl.components.recipe.resume_rules import fixed_settings
from pawl.components.runs.inputs import training_rows_digest
from pawl.components.storage.run_directory import RunDirectory
from pawl.infra.remote.dvc_data import read_repository
from pawl.pipelines.commands.evaluate import BASE, score_models
from pawl.pipelines.launch.recipe_source import resolve_recipe


@dataclass(frozen=True)
class Comparison:
    verdict: Verdict
    current_version: str | None  # None for the base model, which is the current one until another is promoted.

    def describe(self, run_dir: Path) -> str:
        """Return a message for the flow run's state."""
        verdict, current = self.verdict, f"version {self.current_version}" if self.current_version else "the base model"
        sentences = [f"No held-out row has a score for both {run_dir} and {current}."]
        if verdict.rows:
            sentences = [
                f"{run_dir} has {verdict.measure} {verdict.candidate:.4g}, and {current} {verdict.current:.4g}, "
                f"on {verdict.rows} rows (p = {verdict.p_value:.2g})."
            ]
        if verdict.failed_rows:
            sentences.append(f"Grading failed on {verdict.failed_rows} rows. The first: {verdict.first_error}")
        if verdict.outcome == "undecided":
            sentences.insert(0, "Failed gradings leave it open, so the next run compares them again.")
        elif verdict.outcome == "not better" and verdict.lead > 0:
            sentences.append("The lead is within the noise.")
        return " ".join(sentences)


def require_promotable(recipe: Recipe) -> None:
    if recipe.on_policy and not recipe.teachers and not has_rewards(recipe, "validation"):
        raise InputError(f"Retraining compares models by reward, and this {recipe.algorithm.type} recipe has none.")
    if not exports_model(recipe.model.lora):
        raise InputError("Retraining compares and registers whole models", key="model.lora.export_merged")
    if not recipe.data.has_validation or recipe.mode != "train" or not recipe.logging.register:
        raise InputError(
            "Retraining compares and registers models: it needs data.validation, and mode and "
            "logging.register at their defaults."
        )


def run_dir_for_the_data(recipe: Recipe, runs_dir: Path) -> Path:
    """Name a run after its training rows and fixed settings. A reward that was fixed thus continues the same run."""
    rows = training_rows_digest(recipe, read_repository)
    digest = files.digest_of(rows, fixed_settings(recipe), recipe.model.name, recipe.model.revision)
    return runs_dir / f"{recipe.logging.model_name}-{digest[:12]}"


def is_decided(run_dir: Path) -> bool:
    return RunDirectory(run_dir).read_state().promoted is not None


def was_compared(run_dir: Path) -> bool:
    """Return whether an earlier attempt finished training and began to compare the models."""
    directory = RunDirectory(run_dir)
    return directory.is_finished() and directory.read_state().comparison is not None


def compare(recipe: str, overrides: Sequence[str], run_dir: Path) -> Comparison:
    """Score the run's model and the current champion on today's held-out rows, as older scores do not compare."""
    from pawl.infra.tracking.registry import download_champion

    RunDirectory(run_dir).update_state(comparison={})
    resolved, model = resolve_recipe(recipe, overrides), RunDirectory(run_dir).model_folder
    with tempfile.TemporaryDirectory() as scratch:
        version, folder = download_champion(resolved, scratch) or (None, None)
        if folder and not (resolved.on_policy and has_rewards(resolved, "validation")):
            _require_same_tokens(resolved, model, Path(folder), f"version {version}")
        candidate, current = score_models(recipe, overrides, [model, folder or BASE])
    return Comparison(judge_results(candidate, current), version)


def _require_same_tokens(recipe: Recipe, candidate: Path, champion: Path, label: str) -> None:
    """Refuse to compare losses that are means over different tokens."""
    settings = ModelSettings(name=recipe.model.name, trust_remote_code=recipe.model.trust_remote_code)
    ours, theirs = (load_tokenizer(find_files(str(x), None, "model", False), settings) for x in (candidate, champion))
    if ours.get_vocab() != theirs.get_vocab():
        raise PawlError(
            f"The champion, {label}, has another tokenizer than {candidate}, so their losses do not compare. "
            "Remove its alias in MLflow to compare with the base model, or choose another logging.model_name."
        )


def decide(recipe: Recipe, run_dir: Path, comparison: Comparison) -> None:
    """Promote the run's model if it is better, and record the comparison in the run's state."""
    from pawl.infra.tracking.registry import promote, register

    directory, verdict = RunDirectory(run_dir), comparison.verdict
    if verdict.outcome == "better":
        promote(recipe, register(recipe, directory))
    scores: dict[str, object] = {"outcome": verdict.outcome, "measure": verdict.measure, "candidate": verdict.candidate}
    scores |= {"current": verdict.current, "rows": verdict.rows, "p_value": verdict.p_value}
    failures = {"failed_rows": verdict.failed_rows, "first_error": verdict.first_error}
    promoted = None if verdict.outcome == "undecided" else verdict.outcome == "better"
    directory.update_state(
        promoted=promoted, comparison=scores | failures | {"current_version": comparison.current_version}
    )
