"""The weights of a run or a checkpoint, as a folder in Hugging Face format."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from pawl.components.config.parallelism import TorchSettings
from pawl.components.core.pins import pinned
from pawl.components.errors import DamagedError, InputError
from pawl.components.models.adapter_files import adapter_digest, find_adapter
from pawl.components.models.files import ModelFiles, inspect_model, model_digest
from pawl.components.models.weight_files import weight_files
from pawl.components.recipe.load import load_recipe
from pawl.components.runs.export import complete_adapter_folder, complete_model_folder
from pawl.components.runs.forks import as_ranges
from pawl.components.runs.stored_recipes import stored_pins, stored_recipe
from pawl.components.storage.run_directory import RunDirectory

BASE = "base"  # As a model's name, it stands for the model that training began with.
# The keys that say where a run's files have moved.
MOVABLE = ("model.name", "model.revision", "model.tokenizer", "model.chat_template", "model.lora.adapter")


def chosen_step(directory: RunDirectory, wanted: int | None) -> int:
    """Return the wanted step if it has a checkpoint or is the final model's. The default is the newest such step."""
    steps = sorted({*directory.checkpoints.complete(), *filter(None, [_final_step(directory)])})
    if not steps or (wanted is not None and wanted not in steps):
        problem = "no checkpoint" + (f" of step {wanted}. It has {as_ranges(steps)}" if steps else "")
        raise InputError(f"{directory.path} has {problem}.")
    return steps[-1] if wanted is None else wanted


def model_folder(directory: RunDirectory, step: int, overrides: Sequence[str], scratch: Path) -> Path:
    """Return the run's `model/` if it is intact and from this step. Otherwise export the checkpoint to `scratch`."""
    if is_exported(directory, step):
        return directory.model_folder
    write_checkpoint(directory, step, overrides, scratch)
    return scratch


def is_exported(directory: RunDirectory, step: int) -> bool:
    """Return whether the run's `model/` is intact and from this step."""
    errors = directory.checksums.find_errors(directory.model_folder, directory.adapter_folder)
    return step == _final_step(directory) and not any(errors)


def write_checkpoint(
    directory: RunDirectory,
    step: int,
    overrides: Sequence[str],
    folder: Path,
    adapter_only: bool = False,
    precision: str = "float32",
) -> None:
    """Check a checkpoint and its base model, and write them into `folder`. `overrides` say where files have moved."""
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
        export_checkpoint(model_spec, directory.checkpoints.path(step), folder, adapter_only, getattr(torch, precision))
    if not adapter_only:
        complete_model_folder(folder, recipe, model)
    if lora:
        complete_adapter_folder(folder if adapter_only else folder / "adapter", recipe, model)


def copy_model(directory: RunDirectory, folder: Path, precision: str) -> None:
    """Copy the run's `model/` into `folder`, with its weights in `precision`. This needs no base model."""
    source, left_out = directory.model_folder, set[Path]()
    if precision != "float32":
        import torch

        from pawl.components.models.model_source import ModelSource
        from pawl.components.runs.backends import model_kind
        from pawl.components.trainers.checkpoint_export import round_model

        recipe = load_recipe(stored_recipe(directory))
        files = ModelFiles(str(source), source, None, with_weights=True, with_images=recipe.model.vision is not None)
        exported = ModelSource(model_kind(recipe, "policy", files), files, recipe.model, torch.float32)
        round_model(exported, folder, getattr(torch, precision))
        left_out = {*weight_files(source), source / "model.safetensors.index.json"}

    def ignored(parent: str, names: list[str]) -> list[str]:
        return [name for name in names if Path(parent, name) in left_out]

    shutil.copytree(source, folder, ignore=ignored, dirs_exist_ok=True)


def _final_step(directory: RunDirectory) -> int | None:
    final = directory.read_lineage().final_model
    return final.step if final and (directory.model_folder / "config.json").is_file() else None
