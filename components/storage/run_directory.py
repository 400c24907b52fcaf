"""The layout of a run directory, and the rules for starting or continuing a run in one."""

import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from pawl.components.errors import InputError
from pawl.components.handles import Progress
from pawl.components.inputs import Inputs
from pawl.components.recipe.keys import as_mapping
from pawl.components.storage import files, lineage, locks
from pawl.components.storage.checkpoints import Checkpoints
from pawl.components.storage.journal import Journal
from pawl.components.storage.metrics_log import MetricsLog


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.journal = Journal(self.path / "journal")
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self.metrics = MetricsLog(self.path / "metrics.jsonl")
        self.model_folder = self.path / "model"
        self._lineage_file = self.path / "lineage.json"
        self._recipe_file = self.path / "recipe.yaml"
        self._state_file = self.path / "state.json"
        self._lock_file = self.path / ".lock"

    def rollouts_file(self, step: int, held_out: bool = False) -> Path:
        return self.path / ("validation" if held_out else "rollouts") / f"{files.step_name(step)}.jsonl"

    def lineage(self) -> dict[str, Any] | None:
        return files.read_record(self._lineage_file)

    def state(self) -> dict[str, Any]:
        """Notes for `pawl status` and the trackers: the steps planned and exported, the last error, an id."""
        return files.read_record(self._state_file) or {}

    def update_state(self, **values: Any) -> None:
        files.write_record(self._state_file, self.state() | values)

    def is_in_use(self) -> bool:
        return locks.is_locked(self._lock_file)

    @contextmanager
    def owned(self) -> Iterator[None]:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            if not self._lineage_file.exists() and any(not item.name.startswith(".") for item in self.path.iterdir()):
                raise InputError(f"{self.path} holds files that are not a Pawl run. Choose another --run-dir.")
            held = locks.try_lock(self._lock_file)
            if held is None:
                time.sleep(0.2)  # `is_in_use` takes the lock for an instant.
                held = locks.try_lock(self._lock_file)
        except OSError as error:
            raise InputError(f"{self.path} cannot be the run directory: {error.strerror}") from None
        if held is None:
            raise InputError(f"{self.path} is in use by another process.")
        with held:
            yield

    def last_trained(self) -> Progress:
        steps = self.journal.trained_steps()
        journalled = self.journal.trained(steps[-1]) if steps else None
        candidates = [Progress(), *self.checkpoints.complete(), *([journalled.trained.progress] if journalled else [])]
        return max(candidates, key=lambda progress: progress.step)

    def recovery_point(self, last_finished_step: int) -> Progress:
        """The newest checkpoint of a finished step. One saved just before a kill may still lack its metrics."""
        usable = [progress for progress in self.checkpoints.complete() if progress.step <= last_finished_step]
        return usable[-1] if usable else Progress()

    def adopt(self, inputs: Inputs) -> None:
        """Record these inputs as the run's, or refuse them if its trained steps were made from others."""
        stored, current, trained = self.lineage(), lineage.describe_lineage(inputs), self.last_trained()
        changes = lineage.differences(stored, current) if stored else []
        last_finished = max([0, *(line["step"] for line in self.metrics.read()[-1:])])
        steps_done = max(trained.step, last_finished)
        recipe = yaml.safe_dump(as_mapping(inputs.recipe), sort_keys=False, allow_unicode=True)
        total_steps = inputs.total_steps(trained)
        if stored and steps_done:
            if changes:
                listed = "".join(f"\n  {change}" for change in changes)
                raise InputError(f"{self.path} holds another run:{listed}\nChoose another --run-dir for this one.")
            if total_steps < steps_done or trained.cursor > inputs.draw_limit():
                raise InputError(f"{self.path} has {steps_done} steps already, more than the recipe asks for.")
            to_replay = range(self.recovery_point(last_finished).step + 1, steps_done + 1)
            lost = set(to_replay) - set(self.journal.trained_steps())
            if lost and not (self.is_finished() and total_steps == steps_done):
                raise InputError(f"{self.path} cannot go on: no checkpoint or journal entry holds step {min(lost)}.")
            current = lineage.continued(stored, current, steps_done + 1)
        elif stored != current or not self._recipe_file.exists() or self._recipe_file.read_text() != recipe:
            # Nothing is trained yet, so anything may change, but the first validation is void.
            self.metrics.path.unlink(missing_ok=True)
            self._state_file.unlink(missing_ok=True)
        files.write_record(self._lineage_file, current)
        files.write_atomically(self._recipe_file, recipe.encode())
        self.update_state(total_steps=total_steps, error=None, run_id=self.state().get("run_id", uuid.uuid4().hex))

    def is_finished(self) -> bool:
        state = self.state()
        return state.get("exported_step", -1) == state.get("total_steps") and self.model_folder.is_dir()

    def prune(self, keep: int) -> None:
        """The journal stays back to the recovery point before the newest, in case the newest is lost."""
        complete = self.checkpoints.complete()
        if len(complete) > 1:
            self.journal.forget_through(complete[-2].step)
        self.checkpoints.keep_newest(keep)
