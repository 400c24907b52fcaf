"""`pawl export`: write a run's checkpoint in Hugging Face format, in this process."""

import os
import shutil
from pathlib import Path

from pawl.components.errors import InputError
from pawl.components.recipe.load import load_recipe
from pawl.components.runs.export import model_card
from pawl.components.runs.stored_recipes import stored_recipe
from pawl.components.runs.weights import chosen_step, find_run, is_exported, write_checkpoint
from pawl.components.storage.outputs import OutputFolder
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
        if not is_exported(directory, step):
            write_checkpoint(directory, step, overrides, folder, adapter_only)
        elif adapter_only:
            shutil.copytree(directory.adapter_folder, folder, dirs_exist_ok=True)
        else:
            shutil.copytree(directory.model_folder, folder, dirs_exist_ok=True)
            if directory.adapter_folder.is_dir():
                shutil.copytree(directory.adapter_folder, folder / "adapter")
        card = model_card(recipe, directory.read_lineage(), directory.metrics.through(step), step, adapter_only)
        (folder / "README.md").write_text(card)
    return {"model": str(Path(output).absolute()), "step": step}
