"""Check a run's files against their hashes, and that one of its steps comes out the same again."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pawl.components.errors import InputError
from pawl.components.handles import STAGES, Listener, Stage
from pawl.components.inputs import open_inputs
from pawl.components.recipe.rollout_rules import repeats
from pawl.components.storage import lineage
from pawl.components.storage.branching import as_ranges, branch, steps_within_reach, stored_recipe
from pawl.components.storage.run_directory import RunDirectory
from pawl.infra.dvc_data import read_repository
from pawl.infra.environment import prepare_environment
from pawl.pipelines.forking import forked_recipe
from pawl.pipelines.launching import launch

_FOR_A_TRIAL = ("validation.max_rows=1", "checkpoint={}", "logging={}")


def verify(
    run_dir: str | os.PathLike[str],
    *overrides: str,
    step: int | None = None,
    replay: bool = True,
    listener: Listener = lambda event: None,
) -> dict[str, Any]:
    """The `faults` found, and what was `compared` in the `replayed_step`. `overrides` say where inputs have moved."""
    directory = RunDirectory.existing(Path(run_dir))
    prepare_environment()
    with directory.owned():
        faults = [*_file_faults(directory), *_input_faults(directory, overrides)]
        result: dict[str, Any] = {"faults": faults, "replayed_step": None, "compared": []}
        if replay and not faults and directory.metrics.last_step() > 0:
            chosen = _chosen_step(directory, step)
            listener(f"The files match their hashes. Doing step {chosen} again.")
            equal = _replay(directory, chosen, overrides)
            faults += [f"step {chosen} gives other {name} now" for name, same in equal.items() if not same]
            result |= {"replayed_step": chosen, "compared": list(equal)}
    return result


def _file_faults(directory: RunDirectory) -> Iterator[str]:
    yield from directory.checksums.faults()
    yield from filter(None, map(directory.checkpoints.fault, directory.checkpoints.steps()))
    for step in directory.journal.steps():
        yield from dict.fromkeys(fault for _, fault in directory.journal.faults(step))
        yield from dict.fromkeys(fault for _, fault in directory.image_faults(step))


def _input_faults(directory: RunDirectory, overrides: tuple[str, ...]) -> Iterator[str]:
    stored = directory.lineage()
    try:
        inputs = open_inputs(forked_recipe(stored_recipe(directory), overrides), read_repository)
    except InputError as error:
        yield f"its inputs cannot be opened: {error}"
        return
    current = lineage.describe_lineage(inputs)
    yield from lineage.differences(stored, current)
    if stored["validation_data"] != current["validation_data"]:
        yield "the validation data differs"
    if stored["reward_code"][-1]["sha256"] != current["reward_code"][-1]["sha256"]:
        yield "the reward code differs"


def _chosen_step(directory: RunDirectory, wanted: int | None) -> int:
    """By default the newest with a checkpoint, so that weights can be compared too."""
    history, last = directory.lineage()["reward_code"], directory.metrics.last_step()
    inherited = directory.lineage().get("parent", {}).get("step", 0)
    # Earlier steps had other code, another recipe or another decay.
    first = max(history[-1]["from_step"], inherited + 1, directory.lineage().get("schedule_from_step", 1))
    possible = [step + 1 for step in steps_within_reach(directory) if first <= step + 1 <= last]
    if not possible or (wanted is not None and wanted not in possible):
        listed = as_ranges(possible) or "none, so use --no-replay"
        raise InputError(f"The steps of {directory.path} that can be done again: {listed}.")
    return wanted or max(possible, key=lambda step: (step in directory.checkpoints.steps(), step))


def _replay(directory: RunDirectory, step: int, overrides: tuple[str, ...]) -> dict[str, bool]:
    recipe = forked_recipe(stored_recipe(directory), [*overrides, *_FOR_A_TRIAL])
    first: Stage = STAGES[0] if repeats(recipe) else "score"  # Other samples would prove nothing.
    with tempfile.TemporaryDirectory(prefix=".verifying-", dir=directory.path) as scratch:
        path = Path(scratch, f"verify-{directory.path.name}")
        again = launch(recipe, lambda x: branch(directory, step - 1, x, path, first), lambda _: None, step)
        theirs, ours = _outcome(directory, step), _outcome(again, step)
    return {name: value == ours.get(name) for name, value in theirs.items()}


def _outcome(directory: RunDirectory, step: int) -> dict[str, Any]:
    line = directory.metrics.through(step)[-1]
    outcome: dict[str, Any] = {"metrics": {name: value for name, value in line.items() if name.startswith("train/")}}
    if directory.rollouts_file(step).exists():
        outcome["rollouts"] = directory.rollouts_file(step).read_bytes()
    if step in directory.checkpoints.steps():
        outcome["weights and optimiser state"] = directory.checkpoints.manifest(step)["files"]
    return outcome
