"""Creating a fork: a new run directory that starts from the state which another run had after one of its steps."""

import shutil
import uuid
from collections.abc import Iterable
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from pawl.components.algorithms import algorithm_spec, can_fork_between
from pawl.components.config.derived import custom_functions, follows_length
from pawl.components.config.section import NEVER, STATE
from pawl.components.core import files
from pawl.components.core.handles import Stage
from pawl.components.errors import InputError
from pawl.components.recipe.load import load_recipe
from pawl.components.recipe.resume_rules import resume_rule
from pawl.components.runs.inputs import Inputs
from pawl.components.runs.lineage import changed_keys, describe_lineage, differences, extend_history, reward_changes
from pawl.components.runs.python_inputs import keep_python_inputs
from pawl.components.runs.stored_recipes import inherited_recipes, recipe_text, stored_recipe
from pawl.components.storage.outputs import OutputFolder
from pawl.components.storage.recovery import repair
from pawl.components.storage.run_directory import RunDirectory
from pawl.components.storage.run_records import InheritedRecipe, Lineage, ParentRun

_WEIGHT_SOURCES = ("model", "tokenizer", "critic model", "starting adapter")


def forkable_steps(directory: RunDirectory) -> list[int]:
    """Return step 0, the steps with a checkpoint, and the finished steps that the journal can replay from those."""
    starts, journalled = {0, *directory.checkpoints.complete()}, set(directory.journal.trained_steps())
    reached: list[int] = []
    for step in range(max(directory.metrics.last_step(), 0) + 1):
        if step in starts or (step in journalled and reached[-1] == step - 1):
            reached.append(step)
    return reached


def as_ranges(steps: Iterable[int]) -> str:
    """Format ascending steps compactly, such as `0, 3, 6 to 7`."""
    runs = ([step for _, step in run] for _, run in groupby(enumerate(steps), lambda pair: pair[1] - pair[0]))
    return ", ".join(f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def require_forkable(directory: RunDirectory, step: int | None) -> int:
    possible = forkable_steps(directory)
    if step is None or step not in possible:
        problem = "Name a step to fork at" if step is None else f"Step {step} cannot be restored for a fork"
        raise InputError(problem, hint=f"You can fork {directory.path} at these steps: {as_ranges(possible)}.")
    return step


def create_fork(parent: RunDirectory, step: int, inputs: Inputs, path: Path, from_stage: Stage | None) -> RunDirectory:
    """Create a fork of `parent` after `step`. It does not reuse the next step's stages from `from_stage` on."""
    old, new = parent.read_lineage(), describe_lineage(inputs)
    OutputFolder(path, "--run-dir").check()
    require_forkable(parent, step)
    _require_same_model(old, new, step)
    recipes, checkpoint = _recipes_through(parent, step), checkpoint_before(parent, step)
    require_unchanged_losses(recipes, checkpoint)
    if algorithm_spec(old.settings["algorithm.type"]).needs_teacher_heads and checkpoint < step:
        _require_same_teachers(old, new, checkpoint)
    if (inputs.recipe.train.steps or step) < step:
        raise InputError(f"train.steps ({inputs.recipe.train.steps}) counts from the start, and the fork has {step}.")
    lineage = replace(
        new,
        run_id=uuid.uuid4().hex,
        parent=ParentRun(old.run_id, step, from_stage, str(parent.path), old.hashes),
        inherited_recipes=recipes,
        rewards=extend_history(old.rewards, new.rewards[0], step + 1),
        arithmetic=old.arithmetic,
        validations=tuple(basis for basis in old.validations if basis.from_step <= step),
    )

    draft = RunDirectory(path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial"))
    draft.path.mkdir(parents=True)
    damage: list[str] = []
    try:
        _copy_history(parent, draft, step, _reusable_entries(parent, inputs, new, step, from_stage))
        keep_python_inputs(draft, inputs.recipe, parent)
        files.write_atomically(draft.recipe_file, recipe_text(inputs.recipe))
        draft.write_lineage(lineage)
        repair(draft, damage.append)
        draft.path.rename(path)
    except (InputError, FileNotFoundError) as error:
        reason = damage[0].replace(str(draft.path), str(parent.path)) if damage else error
        raise InputError(f"Step {step} of {parent.path} is damaged, or was pruned meanwhile. {reason}") from None
    finally:
        shutil.rmtree(draft.path, ignore_errors=True)
    return RunDirectory(path)


def _require_same_model(old: Lineage, new: Lineage, step: int) -> None:
    refused = (NEVER, STATE) if step else (NEVER,)  # At step 0 there is no state yet.
    changed = [f"the {name}" for name in changed_keys(old.hashes, new.hashes) if name in _WEIGHT_SOURCES]
    changed += [key for key in changed_keys(old.settings, new.settings) if resume_rule(key, new.settings) in refused]
    if step and not can_fork_between(old.settings["algorithm.type"], new.settings["algorithm.type"]):
        changed = ["algorithm.type"]
    if changed:
        raise InputError(
            f"A fork continues from its parent's weights and optimiser, so {' and '.join(changed)} cannot change.",
            hint="Start a new run from the model that `pawl export` writes.",
        )


def _require_same_teachers(old: Lineage, new: Lineage, checkpoint: int) -> None:
    """Refuse other teachers: the journalled hidden states need the same output layers and projection matrices."""
    if any("teacher" in name for name in changed_keys(old.hashes | old.settings, new.hashes | new.settings)):
        problem = f"With other teachers or matrices, the steps after {checkpoint} cannot be replayed."
        raise InputError(problem, hint="Fork at a checkpoint.")


def require_unchanged_losses(recipes: Iterable[InheritedRecipe], checkpoint: int) -> None:
    """Raise `InputError` if a custom loss was edited that the inherited steps after `checkpoint` need for a replay."""
    for inherited in recipes:
        if inherited.through_step > checkpoint and inherited.loss_code:
            from pawl.components.losses.custom import load_custom_functions  # This imports torch.

            recipe = load_recipe(inherited.recipe)
            if load_custom_functions(recipe)["loss code"] != inherited.loss_code:
                raise InputError(
                    f"{custom_functions(recipe)['loss']} has been edited, so the steps after {checkpoint} cannot be "
                    "replayed. Restore it and put the new loss in another file, or fork at a checkpoint."
                )


def checkpoint_before(directory: RunDirectory, step: int) -> int:
    """Return the newest complete checkpoint at or before `step`, or 0 for the base model."""
    return max([0, *(number for number in directory.checkpoints.complete() if number <= step)])


def _copy_history(parent: RunDirectory, fork: RunDirectory, step: int, entries: list[Path]) -> None:
    """Give the fork these journal entries, and the parent's checkpoint, journal, rollouts and metrics up to `step`."""
    folders, rollouts = list(entries), []
    if step:  # At step 0 there is only a validation, which is cheap to repeat and may now have another reward.
        start = checkpoint_before(parent, step)
        folders += [parent.checkpoints.path(start), *map(parent.journal.step_folder, range(start + 1, step + 1))]
        rollouts = [x for held_out in (False, True) for n, x in parent.rollouts_files(held_out).items() if n <= step]
        rollouts += parent.pass_rates.files_through(step)
        files.write_lines(fork.metrics.path, parent.metrics.through(step))
    for source in [*(file for folder in folders for file in files.files_in(folder)), *rollouts]:
        files.link_or_copy(source, fork.path / source.relative_to(parent.path))
    journal = fork.journal
    for sha256 in {x for number in journal.steps() for entry in journal.entries(number) for x in journal.media(entry)}:
        files.link_or_copy(parent.images.path(sha256), fork.images.path(sha256))
    hashes = [(name, sha256) for name, sha256 in parent.checksums.current().items() if (fork.path / name).exists()]
    files.write_lines(fork.checksums.path, ({"path": name, "sha256": sha256} for name, sha256 in hashes))


def _reusable_entries(
    parent: RunDirectory, inputs: Inputs, new: Lineage, step: int, from_stage: Stage | None
) -> list[Path]:
    """Return the entries that were made with weights which the fork will also have.

    The fork uses only those whose names match its own settings, since an entry's name is a hash of its inputs.
    """
    journal, old = parent.journal, parent.read_lineage()
    entries = journal.entries_before(step + 1, from_stage or "train") + ([] if step else journal.entries(0))
    inherited_later = any(recipe.through_step > step for recipe in old.inherited_recipes)
    rewards = map(old.reward_at, range(step + 1, parent.last_trained_step() + 2))
    same_reward = not any(reward_changes(reward, new.rewards[0]) for reward in rewards)
    same_maths = same_reward and not differences(old, new) and not follows_length(inputs.recipe)
    nobody_trains = old.settings["mode"] == new.settings["mode"] == "collect"
    if from_stage is None and not inherited_later and (same_maths or nobody_trains):
        entries += [entry for number in journal.steps() if number > step for entry in journal.entries(number)]
    folders = (journal.folder / entry for entry in dict.fromkeys(entries))
    return [folder for folder in folders if (folder / "done.json").exists()]


def _recipes_through(parent: RunDirectory, step: int) -> tuple[InheritedRecipe, ...]:
    """Return the recipes that trained the parent's steps up to `step`."""
    newest = InheritedRecipe(step, stored_recipe(parent), parent.read_lineage().hashes.get("loss code"))
    recipes = [*inherited_recipes(parent), newest]
    before = [recipe for recipe in recipes if recipe.through_step < step]
    return (*before, replace(recipes[len(before)], through_step=step)) if step else ()
