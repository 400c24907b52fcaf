"""Write a run's checkpoint in Hugging Face format, in this process."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from pawl.components.errors import DamagedError, InputError
from pawl.components.export import complete_model_folder
from pawl.components.model_card import model_card
from pawl.components.models.files import inspect_model, model_digest
from pawl.components.recipe.load import load_recipe
from pawl.components.recipe.parallelism import TorchSettings
from pawl.components.storage import files
from pawl.components.storage.branching import as_ranges, stored_recipe
from pawl.components.storage.run_directory import RunDirectory
from pawl.infra.environment import prepare_environment

_MOVABLE = ("model.name", "model.revision", "model.tokenizer", "model.chat_template")


def export(
    source: str | os.PathLike[str], output: str | os.PathLike[str], *overrides: str, step: int | None = None
) -> dict[str, object]:
    """`source` is a run directory or one of its checkpoints. `overrides` say where the base model has moved."""
    found = find_run(Path(source))
    if found is None:
        raise InputError(f"{source} is neither a run directory nor one of its checkpoints")
    if step is not None and found[1] not in (None, step):
        raise InputError(f"{source} is the checkpoint of step {found[1]}, not of step {step}")
    if strays := [override for override in overrides if not override.startswith(_MOVABLE)]:
        raise InputError(f"{strays[0]}: an export accepts only {', '.join(_MOVABLE)} to say where files have moved")
    if Path(output).exists() and (not Path(output).is_dir() or any(Path(output).iterdir())):
        raise InputError(f"{output} exists already.")
    directory, step = found[0], chosen_step(found[0], found[1] if step is None else step)
    prepare_environment()
    with files.replacing_folder(Path(output).absolute()) as folder:
        if model_folder(directory, step, overrides, folder) != folder:
            shutil.copytree(directory.model_folder, folder, dirs_exist_ok=True)
            if directory.adapter_folder.is_dir():
                shutil.copytree(directory.adapter_folder, folder / "adapter")
        recipe = load_recipe(stored_recipe(directory, step))
        card = model_card(recipe, directory.lineage(), directory.metrics.through(step), step)
        (folder / "README.md").write_text(card)
    return {"model": str(Path(output).absolute()), "step": step}


def find_run(path: Path) -> tuple[RunDirectory, int | None] | None:
    """The run that a path belongs to, and the step if it names a checkpoint."""
    path = Path(os.path.normpath(path.absolute()))
    if RunDirectory(path).lineage_file.is_file():
        return RunDirectory(path), None
    directory, number = RunDirectory(path.parent.parent), path.name.removeprefix("step-")
    is_checkpoint = path.parent == directory.checkpoints.folder and number.isdigit()
    return (directory, int(number)) if is_checkpoint and directory.lineage_file.is_file() else None


def chosen_step(directory: RunDirectory, wanted: int | None) -> int:
    """By default the newest."""
    steps = sorted({*directory.checkpoints.complete(), *filter(None, [_final_step(directory)])})
    if not steps or (wanted is not None and wanted not in steps):
        problem = "no checkpoint" + (f" of step {wanted}. It has {as_ranges(steps)}" if steps else "")
        raise InputError(f"{directory.path} has {problem}.")
    return steps[-1] if wanted is None else wanted


def model_folder(directory: RunDirectory, step: int, overrides: Sequence[str], scratch: Path) -> Path:
    """The run's own `model/` if that is this step's and is sound. Otherwise `scratch`, filled from the checkpoint."""
    recipe, lineage = load_recipe(stored_recipe(directory, step), overrides), directory.lineage()
    faults = directory.checksums.faults(directory.model_folder, directory.adapter_folder)
    if step == _final_step(directory) and not any(faults):
        return directory.model_folder
    if fault := directory.checkpoints.fault(step):
        raise DamagedError(f"The checkpoint of step {step} cannot be used: {fault}.")
    model, _ = inspect_model(recipe.model)
    for name, digest in (("model", model_digest(model.files.folder)), ("tokenizer", model.tokenizer_digest)):
        if digest != lineage["hashes"][name]:
            raise InputError(f"The {name} of {recipe.model.name} is not the one that {directory.path} began with.")

    import torch
    from transformers.utils import logging

    from pawl.components.backends import model_kind
    from pawl.components.trainers.checkpoint_export import export_checkpoint
    from pawl.components.trainers.torch_building import Blueprint

    logging.disable_progress_bar()
    kind = model_kind(recipe, "policy", model.files)
    blueprint = Blueprint(kind, model.files, recipe.model, TorchSettings(), torch.device("cpu"))
    export_checkpoint(blueprint, directory.checkpoints.path(step), scratch)
    complete_model_folder(scratch, recipe, model)
    return scratch


def _final_step(directory: RunDirectory) -> int | None:
    is_there = (directory.model_folder / "config.json").is_file()
    return directory.lineage().get("final_model", {}).get("step") if is_there else None
