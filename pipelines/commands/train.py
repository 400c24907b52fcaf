"""The command that starts or continues a run."""

import os
import shutil
from pathlib import Path
from typing import Any

from pawl.components.config.lora import exports_model
from pawl.components.core.handles import Listener
from pawl.components.errors import InputError
from pawl.components.recipe.overrides import Override
from pawl.components.runs.callbacks import Callback
from pawl.components.runs.inputs import Inputs
from pawl.components.runs.lineage import fingerprint
from pawl.components.runs.stored_recipes import RecipeOrigin, stored_pins
from pawl.components.storage.outputs import OutputFolder
from pawl.components.storage.run_directory import RunDirectory
from pawl.pipelines.commands.status import run_result
from pawl.pipelines.launch.launcher import launch
from pawl.pipelines.launch.recipe_source import RecipeSource, default_run_dir, recipe_origin, resolve
from pawl.pipelines.launch.watching import watching


def train(
    recipe: RecipeSource,
    *overrides: Override,
    run_dir: str | os.PathLike[str] | None = None,
    output: str | os.PathLike[str] | None = None,
    listener: Listener | None = None,
    callback: Callback | None = None,
) -> dict[str, Any]:
    """Train to the end, and return the run's `status` with its `history`, the rows of `metrics.jsonl`.

    `callback` gets each `Step`, with its metrics and samples, and can stop the run. `listener` receives each note and
    each finished step. Without one, progress shows only in a notebook.
    `{hash}` in `run_dir` stands for a hash of everything that decides the weights. `output` is a new folder for a copy
    of the model. Bad input raises `InputError` before any worker starts, and a stop raises `RunStoppedError`.
    """
    (resolved, translation), wanted = resolve(recipe, overrides), os.fspath(run_dir or default_run_dir(recipe))
    if output is not None and resolved.mode != "train":
        raise InputError("--output is for a trained model, and mode is collect.")
    target = None if output is None else OutputFolder(Path(output), "--output")
    if target:
        target.check(Path(wanted))

    def choose_directory(inputs: Inputs) -> RunDirectory:
        return RunDirectory(Path(wanted.replace("{hash}", fingerprint(inputs)) if "{hash}" in wanted else wanted))

    expected = RunDirectory(Path(wanted))
    origin = RecipeOrigin.of_job() or recipe_origin(recipe, expected.path, is_default_dir=not run_dir)
    with watching(listener, callback) as watcher:
        for note in translation.notes() if translation else ():
            watcher(note)
        directory = launch(resolved, choose_directory, watcher, stored_pins(expected), origin)
    if target:
        with target.filling() as folder:
            shutil.copytree(
                directory.model_folder if exports_model(resolved.model.lora) else directory.adapter_folder,
                folder,
                dirs_exist_ok=True,
            )
    return run_result(directory)
