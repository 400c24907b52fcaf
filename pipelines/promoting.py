"""The parts of scheduled retraining: whether the data is new, and whether the new model beats the current one."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pawl.components.errors import InputError
from pawl.components.inputs import training_rows_digest
from pawl.components.recipe.data_rules import has_rewards
from pawl.components.recipe.schema import Recipe
from pawl.components.storage import files
from pawl.components.storage.lineage import fixed_settings
from pawl.components.storage.run_directory import RunDirectory
from pawl.infra.dvc_data import read_repository
from pawl.pipelines.evaluating import evaluate
from pawl.pipelines.recipe_source import resolve_recipe

_METRIC = "validation/accuracy"


@dataclass(frozen=True)
class Comparison:
    candidate: float
    current: float
    current_version: str | None  # None for the base model, which is the current one until another is promoted.

    @property
    def is_better(self) -> bool:
        return self.candidate > self.current


def require_promotable(recipe: Recipe) -> None:
    if not has_rewards(recipe, "validation"):
        raise InputError(
            f"Retraining compares models by their reward, and this {recipe.algorithm.type} recipe has none."
        )
    if not recipe.data.has_validation or recipe.mode != "train" or not recipe.logging.register:
        raise InputError(
            "Retraining compares and registers models: it needs data.validation, and mode and "
            "logging.register at their defaults."
        )


def run_dir_for_the_data(recipe: Recipe, runs_dir: Path) -> Path:
    """The same as long as the training rows and the maths are. A mended reward continues the run that it broke."""
    rows = training_rows_digest(recipe, read_repository)
    digest = files.digest_of(rows, fixed_settings(recipe), recipe.model.name, recipe.model.revision)
    return runs_dir / f"{recipe.logging.model_name}-{digest[:12]}"


def is_decided(run_dir: Path) -> bool:
    return "promoted" in RunDirectory(run_dir).state()


def compare(recipe: str, overrides: Sequence[str], run_dir: Path) -> Comparison:
    """Both on today's held-out rows, since a score from other rows says nothing."""
    from pawl.infra.tracking.registry import download_champion

    with tempfile.TemporaryDirectory() as scratch:
        name = str(resolve_recipe(recipe, overrides).logging.model_name)
        version, folder = download_champion(name, scratch) or (None, None)
        current = evaluate(recipe, *overrides, model=folder)[_METRIC]
    candidate = evaluate(recipe, *overrides, model=RunDirectory(run_dir).model_folder)[_METRIC]
    assert current is not None and candidate is not None
    return Comparison(candidate, current, version)


def decide(recipe: Recipe, run_dir: Path, comparison: Comparison) -> None:
    from pawl.infra.tracking.registry import promote, register

    directory = RunDirectory(run_dir)
    if comparison.is_better:
        promote(register(recipe, directory))
    directory.update_state(promoted=comparison.is_better, comparison=comparison)
