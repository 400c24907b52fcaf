"""The rules for starting or continuing a run in a directory."""

import uuid
from collections.abc import Callable
from typing import Any

import yaml

from pawl.components.errors import InputError
from pawl.components.handles import Progress
from pawl.components.inputs import Inputs
from pawl.components.recipe.algorithm_rules import follows_length
from pawl.components.recipe.keys import as_mapping
from pawl.components.recipe.schema import Recipe
from pawl.components.storage import files, lineage
from pawl.components.storage.recovery import repair
from pawl.components.storage.run_directory import RunDirectory


def recipe_text(recipe: Recipe) -> bytes:
    return yaml.safe_dump(as_mapping(recipe), sort_keys=False, allow_unicode=True).encode()


def refuse_other_run(directory: RunDirectory, current: dict[str, Any]) -> None:
    """`current` is the lineage of the inputs that are to continue it."""
    if directory.last_trained_step() and (changes := lineage.differences(directory.lineage(), current)):
        listed = "".join(f"\n  {change}" for change in changes)
        raise InputError(
            f"{directory.path} holds another run:{listed}\nChoose another --run-dir, or branch it with `pawl fork`."
        )


def adopt(directory: RunDirectory, inputs: Inputs, tell: Callable[[str], None]) -> None:
    """Record these inputs as the run's, or refuse them if its trained steps were made from others."""
    stored, current = directory.lineage(), lineage.describe_lineage(inputs)
    steps_done = directory.last_trained_step()
    refuse_other_run(directory, current)
    too_short = InputError(f"{directory.path} has {steps_done} steps already, more than the recipe asks for.")
    if (inputs.recipe.train.steps or steps_done) < steps_done:
        raise too_short

    # A finished run needs neither its checkpoints nor its journal, so their loss is no reason to do it again.
    finished = Progress(**directory.state()["finished"]) if directory.is_finished() else None
    stays_finished = finished is not None and inputs.total_steps(finished) == finished.step
    trained = finished if finished and stays_finished else repair(directory, tell).trained
    if trained.cursor > inputs.draw_limit():
        raise too_short

    recipe = recipe_text(inputs.recipe)
    if stays_finished:  # Other data or code has had no part in it.
        current = stored
    elif steps_done:
        current = lineage.continued(stored, current, trained.step + 1)
        if follows_length(inputs.recipe) and directory.state().get("total_steps") != inputs.total_steps(trained):
            current["schedule_from_step"] = trained.step + 1
    else:  # Nothing is trained yet, so anything may change, but a change voids the first validation.
        stored_recipe = directory.recipe_file.read_bytes() if directory.recipe_file.exists() else None
        if stored and lineage.differences(stored, current):
            directory.journal.forget_after(1)
        if stored_recipe != recipe or not current.items() <= stored.items():
            directory.metrics.path.unlink(missing_ok=True)
            stored["run_id"] = uuid.uuid4().hex
        current = stored | current
    files.write_record(directory.lineage_file, current)
    files.write_atomically(directory.recipe_file, recipe)
    directory.checksums.drop_torn_line()
    directory.checksums.record([directory.recipe_file])
    if not stays_finished:
        directory.checksums.forget([directory.metrics.path])
        directory.update_state(total_steps=inputs.total_steps(trained), finished=None, published=False)
    directory.update_state(error=None)
