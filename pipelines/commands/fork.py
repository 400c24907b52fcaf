"""`pawl fork` and `pawl rerun`: branch a run after one of its steps, or do a step again."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from pawl.components.config.schema import Recipe
from pawl.components.core import files
from pawl.components.core.handles import STAGES, Listener, Stage
from pawl.components.core.pins import Pins
from pawl.components.errors import InputError
from pawl.components.recipe.load import load_recipe
from pawl.components.recipe.overrides import Override, override_texts
from pawl.components.recipe.presets import without_preset
from pawl.components.runs.callbacks import Callback
from pawl.components.runs.forks import create_fork, require_forkable
from pawl.components.runs.inputs import Inputs
from pawl.components.runs.lineage import describe_lineage
from pawl.components.runs.resume import refuse_other_run
from pawl.components.runs.stored_recipes import stored_pins, stored_recipe
from pawl.components.storage.run_directory import RunDirectory
from pawl.pipelines.commands.status import run_result
from pawl.pipelines.launch.launcher import launch
from pawl.pipelines.launch.watching import watching


def fork(
    parent_dir: str | os.PathLike[str],
    *overrides: Override,
    at_step: int | None = None,
    from_stage: Stage | None = None,
    run_dir: str | os.PathLike[str] | None = None,
    listener: Listener | None = None,
    callback: Callback | None = None,
) -> dict[str, Any]:
    """Train a new run that shares the parent's first `at_step` steps. The same call continues it.

    The next step reuses every journalled stage that the overrides leave valid, or only those before `from_stage`.
    """
    parent = RunDirectory(Path(os.path.normpath(Path(parent_dir).absolute())))
    _check_stage(from_stage)
    texts = override_texts(overrides)
    default = parent.path.with_name(f"{parent.path.name}-at-{at_step}-{files.digest_of(texts, from_stage)[:6]}")
    path = Path(run_dir).absolute() if run_dir else default
    origin = RunDirectory(path).read_lineage().parent
    if origin and (origin.run_dir, origin.step, origin.from_stage) == (str(parent.path), at_step, from_stage):
        return _continue(RunDirectory(path), texts, listener, callback)  # Its parent may have moved, or be gone.
    step = require_forkable(RunDirectory.existing(parent.path), at_step)
    recipe = forked_recipe(stored_recipe(parent), texts)
    create = partial(create_fork, parent, step, path=path, from_stage=from_stage)
    return _train(recipe, create, stored_pins(parent), listener, callback)


def rerun(
    run_dir: str | os.PathLike[str],
    step: int,
    stage: Stage,
    *overrides: Override,
    fork_dir: str | os.PathLike[str] | None = None,
    request: str | None = None,
    listener: Listener | None = None,
    callback: Callback | None = None,
) -> dict[str, Any]:
    """Do `step` again from `stage`, and go on to the end. A step that was trained on is left alone and forked.

    A second call with the same `request` and `fork_dir` continues the first, and does not begin again.
    """
    directory = RunDirectory.existing(Path(run_dir))
    _check_stage(stage)
    if request and directory.read_state().rerun == request:
        return _continue(directory, overrides, listener, callback)
    trained = directory.last_trained_step()
    if not 1 <= step <= trained + 1:
        raise InputError(f"{directory.path} has {trained} trained steps, so step must be from 1 to {trained + 1}.")
    if step <= trained:
        if listener:
            listener(f"Step {step} has been trained on, so this is a fork after step {step - 1}.")
        return fork(
            run_dir,
            *overrides,
            at_step=step - 1,
            from_stage=stage,
            run_dir=fork_dir,
            listener=listener,
            callback=callback,
        )

    def forget(inputs: Inputs) -> RunDirectory:
        with directory.owned():
            refuse_other_run(directory, describe_lineage(inputs))
            if directory.last_trained_step() >= step:
                raise InputError(f"Step {step} has been trained on meanwhile. Ask again to get a fork.")
            directory.journal.forget_from(step, stage)
            if stage in STAGES[: STAGES.index("score")]:  # Otherwise the step would reuse the same samples.
                directory.journal.forget_ahead()
            directory.update_state(rerun=request)
        return directory

    recipe = load_recipe(stored_recipe(directory), overrides)
    return _train(recipe, forget, stored_pins(directory), listener, callback)


def forked_recipe(stored: dict[str, Any], overrides: Sequence[str]) -> Recipe:
    """Return the parent's stored recipe with the overrides applied, and without the parent's mirror."""
    if any(override.startswith("algorithm.type=") for override in overrides):
        stored = without_preset(stored, load_recipe(stored))
    return load_recipe(stored, ["checkpoint.mirror=null", *overrides])


def _continue(
    directory: RunDirectory, overrides: Sequence[Override], listener: Listener | None, callback: Callback | None
) -> dict[str, Any]:
    recipe = load_recipe(stored_recipe(directory), overrides)
    return _train(recipe, lambda _: directory, stored_pins(directory), listener, callback)


def _train(
    recipe: Recipe,
    choose: Callable[[Inputs], RunDirectory],
    pins: Pins,
    listener: Listener | None,
    callback: Callback | None,
) -> dict[str, Any]:
    with watching(listener, callback) as watcher:
        directory = launch(recipe, choose, watcher, pins)
    return run_result(directory)


def _check_stage(stage: str | None) -> None:
    if stage is not None and stage not in STAGES:
        raise InputError(f"{stage} is not a stage. Choose from {', '.join(STAGES)}.")
