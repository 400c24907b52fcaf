"""`pawl sweep`: train one run for each combination of values."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from pawl.components.config.schema import Recipe
from pawl.components.core import locks
from pawl.components.core.handles import Listener
from pawl.components.errors import InputError, RunStoppedError
from pawl.components.recipe.overrides import Override
from pawl.components.runs.callbacks import Callback
from pawl.components.runs.sweeps.grid import Combination, combinations
from pawl.components.runs.sweeps.halving import Halving, checked_halving, is_unsound
from pawl.components.runs.sweeps.record import SweepRecord
from pawl.components.runs.sweeps.shared_journal import SharedStages
from pawl.components.storage.run_directory import RunDirectory
from pawl.infra.driver.services import kept_services
from pawl.infra.process.garbage import collecting_seldom
from pawl.infra.process.stop import handling_signals
from pawl.pipelines.commands.compare import compare
from pawl.pipelines.launch.recipe_source import RecipeSource, default_run_dir, recipe_origin, resolve
from pawl.pipelines.launch.sweep_runs import Member, Turns, checked_member, naming, recipe_digests


@collecting_seldom()
def sweep(
    recipe: RecipeSource,
    *overrides: Override,
    run_dir: str | os.PathLike[str] | None = None,
    halve_at: int | None = None,
    metric: str | None = None,
    goal: Literal["max", "min"] | None = None,
    listener: Listener | None = None,
    callback: Callback | None = None,
) -> dict[str, Any]:
    """Train a run for each combination of values, in folders under `run_dir`, and return `status` of that folder.

    Give the values to try as `"seed=0,1"` or as `{"seed": [0, 1]}`. With `halve_at`, the worse half of the runs by
    `metric` is dropped at that step, at twice that step, and so on. A run that fails does not raise: see its `state`.
    Bad input raises `InputError` before any run starts, and a stop raises `RunStoppedError`.
    """
    began, folder = time.monotonic(), Path(run_dir or f"{default_run_dir(recipe)}-sweep").absolute()
    if halve_at is None and (metric or goal):
        raise InputError("--metric and --goal choose the runs to drop, so they need --halve-at.")
    if RunDirectory(folder).lineage_file.exists() or "{hash}" in str(folder):
        raise InputError(f"{folder} names one run, and a sweep needs a folder for several.", key="--run-dir")
    grid, record = combinations(overrides), SweepRecord(folder)
    recipes = [_resolved(recipe, combination, listener if combination is grid[0] else None) for combination in grid]
    record.check()
    wanted = [(x.values, digest) for x, digest in zip(grid, recipe_digests(grid, recipes), strict=True)]
    names = record.admit(wanted)
    try:
        with handling_signals(), kept_services():
            members = [
                checked_member(x, resolved, folder / name, recipe_origin(recipe, folder / name, not run_dir))
                for x, resolved, name in zip(grid, recipes, names, strict=True)
            ]
            halving = None
            if halve_at is not None:
                runs, last_step = [(x.recipe, x.yardstick) for x in members], max(x.total_steps for x in members)
                halving = checked_halving(halve_at, metric, goal, runs, last_step)
            with _owned(folder):
                record.write()
                _Schedule(members, record, Turns(SharedStages(folder), listener, callback, began)).follow(halving)
    except KeyboardInterrupt:
        raise RunStoppedError("Stopped. The same command continues the sweep.") from None
    return compare([folder])


def _resolved(source: RecipeSource, combination: Combination, listener: Listener | None) -> Recipe:
    with naming(combination):
        recipe, translation = resolve(source, combination.overrides)
    if listener and translation:
        for note in translation.notes():
            listener(note)
    return recipe


@contextmanager
def _owned(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    if (held := locks.try_lock(folder / ".pawl-sweep.lock")) is None:
        raise InputError(f"{folder} is in use by another sweep.")
    with held:
        yield


class _Schedule:
    """The order in which a sweep's runs train. It keeps nothing that the runs' directories do not say."""

    def __init__(self, members: Sequence[Member], record: SweepRecord, turns: Turns) -> None:
        self._members, self._record, self._turns = members, record, turns
        self._remaining = {member.name: member for member in members}  # Those that have not been dropped.
        self._failed: set[str] = set()

    def follow(self, halving: Halving | None) -> None:
        for step in halving.steps(max(member.total_steps for member in self._members)) if halving else ():
            if halving and len(self._remaining) > 1:
                self._train(pause_at=step)
                self._drop_half(halving, step)
        self._train(pause_at=None)
        self._turns.shared.forget_later_steps()

    def _train(self, pause_at: int | None) -> None:
        """Bring every remaining run to a step, or to its end."""
        due = [member for member in self._remaining.values() if self._is_due(member, pause_at)]
        for index, member in enumerate(due):
            place = f"Run {self._members.index(member) + 1} of {len(self._members)}"
            heading = f"{place}, up to step {pause_at}" if pause_at else place
            has_kin = any(other.kinship == member.kinship for other in due[index + 1 :])
            self._record.note(member.name)
            if error := self._turns.take(
                member, f"{heading}: {str(member.combination) or member.name}", pause_at, has_kin
            ):
                self._failed.add(member.name)
                self._record.note(member.name, error=error)

    def _is_due(self, member: Member, pause_at: int | None) -> bool:
        if member.cannot_learn():
            self._failed.add(member.name)
        if member.name in self._failed or member.is_done():
            return False
        return pause_at is None or member.total_steps <= pause_at or member.directory.metrics.last_step() < pause_at

    def _drop_half(self, halving: Halving, step: int) -> None:
        scores, unsound = dict[str, float | None](), set()
        for name, member in self._remaining.items():
            lines = member.directory.metrics.through(step)
            has_failed_before = name in self._failed and member.directory.metrics.last_step() < step
            scores[name] = None if has_failed_before else halving.score(lines, step)
            if is_unsound(lines, member.recipe):
                unsound.add(name)
        if not self._failed and all(score is None for score in scores.values()):
            raise InputError(f"no run has a value of {halving.metric} by step {step}", key="--metric")
        kept = halving.survivors(scores, unsound)
        for name in [name for name in scores if name not in kept]:
            directory = self._remaining.pop(name).directory
            if name in self._failed or directory.is_finished():
                continue
            self._record.note(name, dropped_at=directory.metrics.last_step())
            if self._turns.listener:
                score = "missing or not finite" if scores[name] is None else f"{scores[name]:.4g}"
                reason = ", and it has collapsed or games its reward" if name in unsound else ""
                self._turns.listener(f"Dropped {name} after step {step}: its {halving.metric} is {score}{reason}.")
