"""`pawl export`: write a run's checkpoint in Hugging Face format, in this process."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from pawl.components.config.parallelism import TorchSettings
from pawl.components.core.pins import pinned
from pawl.components.errors import DamagedError, InputError
from pawl.components.models.adapter_files import adapter_digest, find_adapter
from pawl.components.models.files import inspect_model, model_digest
from pawl.components.recipe.load import load_recipe
from pawl.components.runs.export import complete_adapter_folder, complete_model_folder, model_card
from pawl.components.runs.forks import as_ranges
from pawl.components.runs.stored_recipes import stored_pins, stored_recipe
from pawl.components.storage.outputs import OutputFolder
from pawl.components.storage.run_directory import RunDirectory
from pawl.infra.process.environment import prepare_environment

_MOVABLE = ("model.name", "model.revision", "model.tokenizer", "model.chat_template", "model.lora.adapter")


def export(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *overrides: str,
    step: int | None = None,
    adapter_only: bool = False,
) -> dict[str, object]:
    """Export a run directory or one of its checkpoints. `overrides` say where the base model has moved.

    With `adapter_only`, `output` gets just the adapters, in peft's format.
    """
    found = find_run(Path(source))
    if found is None:
        raise InputError(f"{source} is neither a run directory nor one of its checkpoints")
    if step is not None and found[1] not in (None, step):
        raise InputError(f"{source} is the checkpoint of step {found[1]}, not of step {step}")
    if refused := [override for override in overrides if not override.startswith(_MOVABLE)]:
        raise InputError(f"{refused[0]}: an export accepts only {', '.join(_MOVABLE)} to say where files have moved")
    target = OutputFolder(Path(output), "OUTPUT")
    target.check()
    directory, step = found[0], chosen_step(found[0], found[1] if step is None else step)
    recipe = load_recipe(stored_recipe(directory, step))
    if adapter_only and not recipe.model.lora:
        raise InputError(f"{directory.path} was trained without model.lora, so it has no adapter", key="--adapter-only")
    prepare_environment()
    with target.filling() as folder:
        if not _is_exported(directory, step):
            _write_checkpoint(directory, step, overrides, folder, adapter_only)
        elif adapter_only:
            shutil.copytree(directory.adapter_folder, folder, dirs_exist_ok=True)
        else:
            shutil.copytree(directory.model_folder, folder, dirs_exist_ok=True)
            if directory.adapter_folder.is_dir():
                shutil.copytree(directory.adapter_folder, folder / "adapter")
        card = model_card(recipe, directory.read_lineage(), directory.metrics.through(step), step, adapter_only)
        (folder / "README.md").write_text(card)
    return {"model": str(Path(output).absolute()), "step": step}


def find_run(path: Path) -> tuple[RunDirectory, int | None] | None:
    """Return the run that a path names and, if it names a checkpoint, the step. Return None for other paths."""
    path = Path(os.path.normpath(path.absolute()))
    if RunDirectory(path).lineage_file.is_file():
        return RunDirectory(path), None
    directory, number = RunDirectory(path.parent.parent), path.name.removeprefix("step-")
    is_checkpoint = path.parent == directory.checkpoints.folder and number.isdigit()
    return (directory, int(number)) if is_checkpoint and directory.lineage_file.is_file() else None


def chosen_step(directory: RunDirectory, wanted: int | None) -> int:
    """Return the wanted step if it has a checkpoint or is the final model's. The default is the newest such step."""
    steps = sorted({*directory.checkpoints.complete(), *filter(None, [_final_step(directory)])})
    if not steps or (wanted is not None and wanted not in steps):
        problem = "no checkpoint" + (f" of step {wanted}. It has {as_ranges(steps)}" if steps else "")
        raise InputError(f"{directory.path} has {problem}.")
    return steps[-1] if wanted is None else wanted


def model_folder(directory: RunDirectory, step: int, overrides: Sequence[str], scratch: Path) -> Path:
    """Return the run's `model/` if it is intact and from this step. Otherwise export the checkpoint to `scratch`."""
    if _is_exported(directory, step):
        return directory.model_folder
    _write_checkpoint(directory, step, overrides, scratch)
    return scratch


def _is_exported(directory: RunDirectory, step: int) -> bool:
    errors = directory.checksums.find_errors(directory.model_folder, directory.adapter_folder)
    return step == _final_step(directory) and not any(errors)


def _write_checkpoint(
    directory: RunDirectory, step: int, overrides: Sequence[str], folder: Path, adapter_only: bool = False
) -> None:
    recipe, lineage = load_recipe(stored_recipe(directory, step), overrides), directory.read_lineage()
    if error := directory.checkpoints.find_error(step):
        raise DamagedError(f"The checkpoint of step {step} cannot be used: {error}.")
    with pinned(stored_pins(directory)):
        model, lora = inspect_model(recipe.model)[0], recipe.model.lora
        digests = {"model": model_digest(model.files.folder), "tokenizer": model.tokenizer_digest}
        if lora and lora.adapter:
            digests["starting adapter"] = adapter_digest(find_adapter(lora.adapter))
        for name, digest in digests.items():
            if digest != lineage.hashes.get(name):
                raise InputError(f"The {name} of {recipe.model.name} is not the one that {directory.path} began with.")

        import torch
        from transformers.utils import logging

        from pawl.components.runs.backends import model_kind
        from pawl.components.trainers.checkpoint_export import export_checkpoint
        from pawl.components.trainers.torch_building import ModelSpec

        logging.disable_progress_bar()
        kind = model_kind(recipe, "policy", model.files)
        model_spec = ModelSpec(kind, model.files, recipe.model, TorchSettings(), torch.device("cpu"))
        export_checkpoint(model_spec, directory.checkpoints.path(step), folder, adapter_only)
    if not adapter_only:
        complete_model_folder(folder, recipe, model)
    if lora:
        complete_adapter_folder(folder if adapter_only else folder / "adapter", recipe, model)


def _final_step(directory: RunDirectory) -> int | None:
    final = directory.read_lineage().final_model
    return final.step if final and (directory.model_folder / "config.json").is_file() else None
