"""A new run directory that begins as another stood after one of its steps."""

import shutil
import uuid
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path
from typing import Any

import yaml

from pawl.components.errors import InputError
from pawl.components.handles import Stage
from pawl.components.inputs import Inputs
from pawl.components.recipe.algorithm_rules import follows_length, own_functions
from pawl.components.recipe.algorithms import DistillationSettings, GrpoSettings, OpdSettings
from pawl.components.recipe.keys import tags
from pawl.components.recipe.load import load_recipe
from pawl.components.storage import files, lineage
from pawl.components.storage.adoption import recipe_text
from pawl.components.storage.recovery import repair
from pawl.components.storage.run_directory import RunDirectory

_WEIGHT_SOURCES = ("model", "tokenizer", "critic model")
_STATE_KEYS = (
    *("model.lora", "model.vision", "train.optimizer.name"),
    *("algorithm.critic.kind", "algorithm.critic.optimizer.name"),
)


def steps_within_reach(directory: RunDirectory) -> list[int]:
    """The finished steps whose weights a checkpoint, or the base model, and the journal after it can give."""
    starts, journalled = {0, *directory.checkpoints.complete()}, set(directory.journal.trained_steps())
    reached: list[int] = []
    for step in range(max(directory.metrics.last_step(), 0) + 1):
        if step in starts or (step in journalled and reached[-1] == step - 1):
            reached.append(step)
    return reached


def as_ranges(steps: Iterable[int]) -> str:
    runs = ([step for _, step in run] for _, run in groupby(enumerate(steps), lambda pair: pair[1] - pair[0]))
    return ", ".join(f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def require_within_reach(directory: RunDirectory, step: int | None) -> int:
    reach = steps_within_reach(directory)
    if step is None or step not in reach:
        problem = "Name a step to branch at" if step is None else f"Step {step} is out of reach"
        raise InputError(f"{problem}. The steps within reach in {directory.path}: {as_ranges(reach)}.")
    return step


def stored_recipe(directory: RunDirectory, step: int | None = None) -> dict[str, Any]:
    """The run's recipe. For a step that a fork inherited, it is the recipe that trained that step."""
    for earlier in directory.lineage().get("earlier_recipes", []):
        if step is not None and step <= earlier["through_step"]:
            return earlier["recipe"]
    try:
        return dict(yaml.safe_load(directory.recipe_file.read_bytes()))
    except (OSError, ValueError, TypeError, yaml.YAMLError):
        raise InputError(f"{directory.recipe_file} is missing or damaged") from None


def branch(parent: RunDirectory, step: int, inputs: Inputs, path: Path, from_stage: Stage | None) -> RunDirectory:
    """The next step's stages from `from_stage` on are not taken over."""
    theirs, ours = parent.lineage(), lineage.describe_lineage(inputs)
    origin = {"run_id": theirs["run_id"], "step": step, "from_stage": from_stage}
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path} exists already. Choose another --run-dir for the fork.")
    require_within_reach(parent, step)
    _require_same_model(theirs, ours, step)
    require_same_losses(_earlier_recipes(parent, step), _checkpoint_before(parent, step))
    if theirs["settings"]["algorithm.type"] == "xtoken" and _checkpoint_before(parent, step) < step:
        _require_same_teachers(theirs, ours, _checkpoint_before(parent, step))
    if (inputs.recipe.train.steps or step) < step:
        raise InputError(f"train.steps ({inputs.recipe.train.steps}) counts from the start, and the fork has {step}.")

    draft = RunDirectory(path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial"))
    draft.path.mkdir(parents=True)
    faults: list[str] = []
    try:
        reusable = _reusable_entries(parent, inputs, ours, step, from_stage)
        for source in [*_inherited_files(parent, step), *(file for e in reusable for file in files.files_in(e))]:
            files.link_or_copy(source, draft.path / source.relative_to(parent.path))
        entries = (entry for number in draft.journal.steps() for entry in draft.journal.entries(number))
        for sha256 in {sha256 for entry in entries for sha256 in draft.journal.media(entry)}:
            files.link_or_copy(parent.images.path(sha256), draft.images.path(sha256))
        if step:  # A first validation is cheap to make again, and the fork's reward may be another.
            files.write_lines(draft.metrics.path, parent.metrics.through(step))
        inherited = [(name, sha) for name, sha in parent.checksums.current().items() if (draft.path / name).exists()]
        files.write_lines(draft.checksums.path, ({"path": name, "sha256": sha} for name, sha in inherited))
        files.write_atomically(draft.recipe_file, recipe_text(inputs.recipe))
        history = {
            "run_id": uuid.uuid4().hex,
            "parent": origin | {"run_dir": str(parent.path), "hashes": theirs["hashes"]},
            "earlier_recipes": _earlier_recipes(parent, step),
            "reward_code": lineage.reward_history(theirs, ours, step + 1),
        }
        files.write_record(draft.lineage_file, ours | history)
        repair(draft, faults.append)
        draft.path.rename(path)
    except (InputError, FileNotFoundError) as error:
        reason = faults[0].replace(str(draft.path), str(parent.path)) if faults else error
        raise InputError(f"Step {step} of {parent.path} is damaged, or was pruned meanwhile. {reason}") from None
    finally:
        shutil.rmtree(draft.path, ignore_errors=True)
    return RunDirectory(path)


def _require_same_model(theirs: dict[str, Any], ours: dict[str, Any], step: int) -> None:
    changed = [f"the {name}" for name in lineage.changed(theirs["hashes"], ours["hashes"]) if name in _WEIGHT_SOURCES]
    fixed = ("model.precision", *(_STATE_KEYS if step else ()))  # At step 0 there is no state yet.
    changed += [key for key in lineage.changed(theirs["settings"], ours["settings"]) if key.startswith(fixed)]
    types = {each["settings"]["algorithm.type"] for each in (theirs, ours)}
    if step and len(types) > 1 and not types <= {*tags(GrpoSettings), *tags(OpdSettings), *tags(DistillationSettings)}:
        changed = ["algorithm.type"]
    if changed:
        raise InputError(
            f"A fork goes on from its parent's weights and optimiser, so {' and '.join(changed)} cannot change. "
            "Start a new run from the model that `pawl export` writes."
        )


def _require_same_teachers(theirs: dict[str, Any], ours: dict[str, Any], checkpoint: int) -> None:
    """X-Token's journal has the teachers' hidden states, which only their own last layers and matrices can read."""
    if any("teacher" in name for part in ("hashes", "settings") for name in lineage.changed(theirs[part], ours[part])):
        raise InputError(
            f"With other teachers or matrices, the steps after {checkpoint} cannot be replayed. Fork at a checkpoint."
        )


def require_same_losses(earlier_recipes: list[dict[str, Any]], checkpoint: int) -> None:
    """The inherited steps after the checkpoint are replayed with the user's loss as its file is now."""
    for earlier in earlier_recipes:
        if earlier["through_step"] > checkpoint and earlier["loss_code"]:
            from pawl.components.own_maths import load_own_maths

            recipe = load_recipe(earlier["recipe"])
            if load_own_maths(recipe)["loss code"] != earlier["loss_code"]:
                raise InputError(
                    f"{own_functions(recipe)['loss']} has been edited, so the steps after {checkpoint} cannot be "
                    "replayed. Restore it and put the new loss in another file, or fork at a checkpoint."
                )


def _checkpoint_before(parent: RunDirectory, step: int) -> int:
    return max([0, *(number for number in parent.checkpoints.complete() if number <= step)])


def _inherited_files(parent: RunDirectory, step: int) -> list[Path]:
    if not step:
        return []
    start = _checkpoint_before(parent, step)
    folders = [parent.checkpoints.path(start), *map(parent.journal.step_folder, range(start + 1, step + 1))]
    rollouts = (item for held_out in (False, True) for item in parent.rollouts_files(held_out).items())
    return [file for folder in folders for file in files.files_in(folder)] + [p for n, p in rollouts if n <= step]


def _reusable_entries(
    parent: RunDirectory, inputs: Inputs, ours: dict[str, Any], step: int, from_stage: Stage | None
) -> list[Path]:
    """Entries made with weights that the fork will also have. Their names decide which of them its settings use."""
    journal, theirs = parent.journal, parent.lineage()
    entries = journal.entries_before(step + 1, from_stage or "train") + ([] if step else journal.entries(0))
    inherited_later = any(earlier["through_step"] > step for earlier in theirs.get("earlier_recipes", []))
    rewards = {lineage.reward_at(theirs, number) for number in range(step + 1, parent.last_trained_step() + 2)}
    same_maths = not lineage.differences(theirs, ours) and rewards == {lineage.reward_at(ours, 1)}
    same_maths &= not follows_length(inputs.recipe)
    nobody_trains = theirs["settings"]["mode"] == ours["settings"]["mode"] == "collect"
    if from_stage is None and not inherited_later and (same_maths or nobody_trains):
        entries += [entry for number in journal.steps() if number > step for entry in journal.entries(number)]
    return [
        journal.folder / entry for entry in dict.fromkeys(entries) if (journal.folder / entry / "done.json").exists()
    ]


def _earlier_recipes(parent: RunDirectory, step: int) -> list[dict[str, Any]]:
    theirs = parent.lineage()
    own = {"through_step": step, "recipe": stored_recipe(parent), "loss_code": theirs["hashes"].get("loss code")}
    before = [earlier for earlier in theirs.get("earlier_recipes", []) if earlier["through_step"] < step]
    covering = [*theirs.get("earlier_recipes", []), own][len(before)]
    return [*before, covering | {"through_step": step}] if step else []
