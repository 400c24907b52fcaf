"""The rules for starting or continuing a run in a directory."""

import uuid
from collections.abc import Callable
from dataclasses import replace

from pawl.components.config.derived import environments, follows_length
from pawl.components.config.schema import Recipe
from pawl.components.core import callables, files
from pawl.components.core.handles import Progress
from pawl.components.errors import InputError
from pawl.components.recipe.load import load_recipe
from pawl.components.runs.early_stopping import stays_stopped
from pawl.components.runs.inputs import Inputs
from pawl.components.runs.lineage import (
    describe_lineage,
    differences,
    extend_history,
    grading_changes,
    obstacles,
    reward_changes,
    reward_settings,
)
from pawl.components.runs.python_inputs import keep_python_inputs
from pawl.components.runs.stored_recipes import RecipeOrigin, owner_after, recipe_text, refuse_takeover, stored_recipe
from pawl.components.storage.recovery import repair
from pawl.components.storage.run_directory import RunDirectory
from pawl.components.storage.run_records import Lineage, RewardVersion

Notify = Callable[[str], None]


def refuse_other_run(directory: RunDirectory, current: Lineage) -> None:
    """Raise `InputError` if the directory has steps that were trained from other inputs than `current` describes."""
    if directory.last_trained_step() and (changes := obstacles(directory.read_lineage(), current)):
        raise InputError(
            f"{directory.path} holds another run:{_listed(changes)}\n"
            "Choose another --run-dir, or branch it with `pawl fork`. To go on with the settings that it has, run "
            f"`pawl train {directory.recipe_file} --run-dir {directory.path}`."
        )


def start_or_resume(
    directory: RunDirectory, inputs: Inputs, notify: Notify, origin: RecipeOrigin | None = None
) -> None:
    """Record these inputs as the run's, or refuse them. A finished run that gets no more steps is left as it is."""
    stored, current = _stored_lineage(directory), describe_lineage(inputs)
    reward, steps_done = current.rewards[0], directory.last_trained_step()
    if origin and stored.run_id:
        refuse_takeover(directory, origin, has_same_reward=not reward_changes(stored.rewards[-1], reward))
    refuse_other_run(directory, current)
    if origin and origin.is_default_dir and steps_done and callables.sources_in(inputs.recipe):
        _refuse_other_callable(directory, stored.rewards[-1], reward)
    too_short = InputError(f"{directory.path} has {steps_done} steps already, more than the recipe asks for.")
    if (inputs.recipe.train.steps or steps_done) < steps_done:
        raise too_short

    # A finished run needs neither its checkpoints nor its journal, so their loss is no reason to train it again.
    finished = directory.read_state().finished if directory.is_finished() else None
    if finished and finished.cursor > inputs.draw_limit():
        raise too_short
    if finished and (inputs.total_steps(finished) == finished.step or stays_stopped(directory, inputs.recipe)):
        _refuse_unused_reward(directory, stored.rewards[-1], reward)
        if stored.validation_data != current.validation_data:
            notify("The held-out rows are not those of this finished run. `pawl eval` scores it on other rows.")
        return
    trained = repair(directory, notify).trained
    if trained.cursor > inputs.draw_limit():
        raise too_short

    recipe = recipe_text(inputs.recipe)
    if steps_done:
        lineage = _continue_run(directory, inputs, stored, current, trained, notify)
    else:
        lineage = _begin_run(directory, stored, current, recipe, notify)
    directory.write_lineage(replace(lineage, recipe_file=owner_after(directory, origin)))
    keep_python_inputs(directory, inputs.recipe)
    files.write_atomically(directory.recipe_file, recipe)
    directory.checksums.record([directory.recipe_file])
    directory.checksums.forget([directory.metrics.path])
    directory.update_state(total_steps=inputs.total_steps(trained), finished=None, published=False, error=None)


def _continue_run(
    directory: RunDirectory, inputs: Inputs, stored: Lineage, current: Lineage, trained: Progress, notify: Notify
) -> Lineage:
    """Return the new lineage of a run that has trained steps, and announce what differs for the steps to come."""
    next_step, total_steps = trained.step + 1, inputs.total_steps(trained)
    earlier, reward = stored.reward_at(trained.step), current.rewards[0]
    if total_steps == trained.step == directory.metrics.last_step():  # Not even a validation is left to grade.
        _refuse_unused_reward(directory, earlier, reward)
    if changes := grading_changes(earlier, reward):
        notify(f"The reward differs from step {next_step} on: {'; '.join(changes)}.")
    lineage = replace(_with_settings_of(current, stored), rewards=extend_history(stored.rewards, reward, next_step))
    before, after = _on_error_values(_last_recipe(directory) or inputs.recipe), _on_error_values(inputs.recipe)
    if before != after:
        notify(f"environment.on_error was {before} and is {after} from step {next_step} on.")
        lineage = replace(lineage, on_error_from_step=next_step)
    if follows_length(inputs.recipe) and directory.read_state().total_steps != total_steps:
        lineage = replace(lineage, schedule_from_step=next_step)
    return lineage


def _begin_run(directory: RunDirectory, stored: Lineage, current: Lineage, recipe: bytes, notify: Notify) -> Lineage:
    """Return the new lineage of a run with no trained step. Any change is allowed, and discards step 0's metrics."""
    if stored.run_id and differences(stored, current):
        directory.journal.forget_after(1)
    if stored.run_id and (changes := reward_changes(stored.rewards[-1], current.rewards[0])):
        notify(f"The reward differs from step 1 on: {'; '.join(changes)}.")
    lineage = replace(_with_settings_of(current, stored), hashes=current.hashes, rewards=current.rewards)
    lineage = replace(lineage, source_runs=current.source_runs)
    lineage = replace(lineage, model_commit=current.model_commit, teachers=current.teachers, versions=current.versions)
    if lineage == stored and directory.recipe_file.exists() and directory.recipe_file.read_bytes() == recipe:
        return stored
    directory.metrics.path.unlink(missing_ok=True)
    return replace(lineage, run_id=uuid.uuid4().hex)


def _with_settings_of(new: Lineage, old: Lineage) -> Lineage:
    """Return the old lineage with the parts that every start of a run renews."""
    old = replace(old, source_runs=old.source_runs | new.source_runs)  # A copy of the same weights keeps the link.
    return replace(
        old, settings=new.settings, validation_data=new.validation_data, data_sources=new.data_sources, pins=new.pins
    )


def _stored_lineage(directory: RunDirectory) -> Lineage:
    """Return the run's lineage. If its newest reward lacks settings, take them from the stored recipe."""
    stored = directory.read_lineage()
    if stored.rewards and stored.rewards[-1].settings is None and (recipe := _last_recipe(directory)):
        newest = replace(stored.rewards[-1], settings=reward_settings(recipe))
        return replace(stored, rewards=(*stored.rewards[:-1], newest))
    return stored


def _last_recipe(directory: RunDirectory) -> Recipe | None:
    """Return the recipe of the run's last start, or None if its file is damaged, which does not stop a run."""
    try:
        return load_recipe(stored_recipe(directory))
    except InputError:
        return None


def _on_error_values(recipe: Recipe) -> str:
    return ", ".join(sorted({x.on_error for x in environments(recipe).values()})) if recipe.on_policy else ""


def _refuse_unused_reward(directory: RunDirectory, trained_with: RewardVersion, given: RewardVersion) -> None:
    if changes := reward_changes(trained_with, given):
        raise InputError(
            f"{directory.path} has no step left to train, and was trained with another reward:{_listed(changes)}\n"
            "Choose another --run-dir, ask for more train.steps, or branch it with `pawl fork`."
        )


def _refuse_other_callable(directory: RunDirectory, trained_with: RewardVersion, given: RewardVersion) -> None:
    """All recipes from Python share one default directory, so there another reward may well mean another run."""
    if changes := reward_changes(trained_with, given):
        raise InputError(
            f"{directory.path} was trained with another reward:{_listed(changes)}\n"
            f"Give a new run_dir to start afresh, or run_dir={str(directory.path)!r} to go on from its weights."
        )


def _listed(changes: list[str]) -> str:
    return "".join(f"\n  {change}" for change in changes)
