"""Start a run, or continue it."""

import os
import shutil
from pathlib import Path
from typing import Any

from pawl.components.errors import InputError
from pawl.components.handles import Listener
from pawl.components.inputs import Inputs
from pawl.components.storage.files import replacing_folder
from pawl.components.storage.lineage import fingerprint
from pawl.components.storage.run_directory import RunDirectory
from pawl.pipelines.inspecting import status
from pawl.pipelines.launching import launch
from pawl.pipelines.recipe_source import RecipeSource, default_run_dir, resolve


def train(
    recipe: RecipeSource,
    *overrides: str,
    run_dir: str | os.PathLike[str] | None = None,
    output: str | os.PathLike[str] | None = None,
    listener: Listener = lambda event: None,
) -> dict[str, Any]:
    """Train to the end and return the run's `status`. `listener` is told of each finished step and of any note.

    `{hash}` in `run_dir` stands for all that decides the weights. `output` is a new folder for a copy of the model.
    Raises `InputError` before any worker starts, `RunStoppedError` when asked to stop, or another `PawlError`.
    """
    (resolved, translation), wanted = resolve(recipe, overrides), os.fspath(run_dir or default_run_dir(recipe))
    for note in translation.notes() if translation else ():
        listener(note)
    if output is not None and resolved.mode != "train":
        raise InputError("--output is for a trained model, and mode is collect.")
    if output is not None and Path(output).exists():
        raise InputError(f"--output: {output} exists already.")

    def place(inputs: Inputs) -> RunDirectory:
        return RunDirectory(Path(wanted.replace("{hash}", fingerprint(inputs)) if "{hash}" in wanted else wanted))

    directory = launch(resolved, place, listener)
    if output is not None:
        with replacing_folder(Path(output)) as folder:
            shutil.copytree(directory.model_folder, folder, dirs_exist_ok=True)
    return status(directory.path)
