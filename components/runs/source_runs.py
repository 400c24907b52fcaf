"""The runs whose weights a recipe names as its model, a teacher, the critic or a reward model."""

from collections.abc import Iterator
from pathlib import Path

from pawl.components.config.schema import Recipe
from pawl.components.core.pins import Pins, pinned
from pawl.components.models.files import model_digest
from pawl.components.models.snapshots import find_snapshot, has_moved_on, read_source
from pawl.components.recipe.named_models import named_models
from pawl.components.storage.run_paths import find_run
from pawl.components.storage.run_records import SourceRun


def source_runs(recipe: Recipe, pins: Pins) -> dict[str, SourceRun]:
    """Return the run and step that each of the recipe's models comes from, if it is known, by the model's key."""
    with pinned(pins):
        found = {key: _source(name, key) for key, name in _weights(recipe).items()}
    return {key: source for key, source in found.items() if source}


def notes_on_source_runs(recipe: Recipe, pins: Pins) -> Iterator[str]:
    """Yield a note for each named run whose weights are no longer those that the pins keep."""
    for key, name in _weights(recipe).items():
        with pinned(pins):
            snapshot = find_snapshot(name, key)
        if snapshot and has_moved_on(name, snapshot) and (source := read_source(snapshot)):
            yield (
                f"{name} has changed since this run began. As its {key}, this run keeps step {source.step} of "
                f"{source.run_dir}. For the new weights, choose another --run-dir."
            )


def _weights(recipe: Recipe) -> dict[str, str]:
    return {key: name for key, name in named_models(recipe).items() if not key.endswith(".tokenizer")}


def _source(name: str, key: str) -> SourceRun | None:
    folder = find_snapshot(name, key) or Path(name)
    if source := read_source(folder):
        return source
    found = find_run(folder.resolve().parent) if folder.name == "model" and folder.is_dir() else None
    if found and (final := (lineage := found[0].read_lineage()).final_model) and model_digest(folder) == final.sha256:
        return SourceRun(lineage.run_id, final.step, str(found[0].path))
    return None
