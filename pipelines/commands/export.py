"""`pawl export`: write a run's checkpoint in Hugging Face format, in this process, and push it to the Hub."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from pawl.components.errors import InputError
from pawl.components.models.hub_upload import check_destination, upload
from pawl.components.models.weight_files import weight_files
from pawl.components.recipe.load import load_recipe
from pawl.components.recipe.overrides import Override, override_texts
from pawl.components.runs.export import state_precision
from pawl.components.runs.model_card import model_card
from pawl.components.runs.stored_recipes import stored_recipe
from pawl.components.runs.weights import MOVABLE, chosen_step, copy_model, is_exported, write_checkpoint
from pawl.components.storage.outputs import OutputFolder
from pawl.components.storage.run_directory import RunDirectory
from pawl.components.storage.run_paths import find_run
from pawl.infra.process.environment import prepare_environment

_PRECISIONS = ("float32", "bfloat16", "float16")
_CARD = "README.md"


def export(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *overrides: Override,
    step: int | None = None,
    adapter_only: bool = False,
    precision: str = "float32",
    push_to_hub: str | None = None,
    public: bool = False,
) -> dict[str, object]:
    """Export a run directory or one of its checkpoints. `overrides` say where the base model has moved.

    With `adapter_only`, `output` gets just the adapters, in peft's format. `push_to_hub` is a repository to upload the
    export to, which is private without `public`. The result then also has its `url`, and the files `removed` there.
    """
    found, moved = find_run(Path(source)), override_texts(overrides)
    if found is None:
        raise InputError(f"{source} is neither a run directory nor one of its checkpoints")
    if step is not None and found[1] not in (None, step):
        raise InputError(f"{source} is the checkpoint of step {found[1]}, not of step {step}")
    if refused := [override for override in moved if not override.startswith(MOVABLE)]:
        raise InputError(f"{refused[0]}: an export accepts only {', '.join(MOVABLE)} to say where files have moved")
    if precision not in _PRECISIONS:
        raise InputError(f"it must be {' or '.join(_PRECISIONS)}, not {precision!r}", key="--precision")
    if public and push_to_hub is None:
        raise InputError("--public is for --push-to-hub.")
    target = OutputFolder(Path(output), "OUTPUT")
    target.check()
    directory, step = found[0], chosen_step(found[0], found[1] if step is None else step)
    recipe = load_recipe(stored_recipe(directory, step))
    if adapter_only and not recipe.model.lora:
        raise InputError(f"{directory.path} was trained without model.lora, so it has no adapter", key="--adapter-only")
    prepare_environment()
    repository = None if push_to_hub is None else check_destination(push_to_hub, public, adapter_only)
    with target.filling() as folder:
        own_files = _write_weights(directory, step, moved, folder, adapter_only, precision)
        card = model_card(recipe, directory.read_lineage(), directory.metrics.through(step), step, folder, precision)
        (folder / _CARD).write_text(card)
    result: dict[str, object] = {"model": str(Path(output).absolute()), "step": step}
    if repository is None:
        return result
    title = f"Step {step} of {recipe.algorithm.type}, trained with Pawl"
    url, removed = upload(Path(output), [_CARD, *own_files], repository, public, title)
    return result | {"url": url, "removed": removed}


def _write_weights(
    directory: RunDirectory, step: int, moved: Sequence[str], folder: Path, adapter_only: bool, precision: str
) -> list[str]:
    """Write all but the card. Return the files' names, less those that the user had added to the run's own export."""
    if not (is_copy := is_exported(directory, step)):
        write_checkpoint(directory, step, moved, folder, adapter_only, precision)
    else:
        if not adapter_only:
            copy_model(directory, folder, precision)
        if adapter_only or directory.adapter_folder.is_dir():
            shutil.copytree(
                directory.adapter_folder, folder if adapter_only else folder / "adapter", dirs_exist_ok=True
            )
    if not adapter_only:
        state_precision(folder, precision)
    elif precision != "float32":
        import torch

        from pawl.components.trainers.checkpoint_export import round_adapter

        round_adapter(folder, getattr(torch, precision))
    names = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    if not is_copy:
        return names
    exported = (name for name in directory.checksums.current() if name.startswith(("model/", "adapter/")))
    recorded = {name.removeprefix("adapter/" if adapter_only else "model/") for name in exported}
    shards = {path.name for path in weight_files(folder)} | {"model.safetensors.index.json"}  # Rounding renames them.
    return [name for name in names if name in recorded | shards]
