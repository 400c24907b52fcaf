"""The live side of a run. Tasks are given a handle, and look its session up here."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ClassVar

from pawl.components.algorithm import build_algorithm
from pawl.components.handles import Batch, Listener, Progress, RunHandle
from pawl.components.inputs import Inputs
from pawl.components.recipe.load import load_recipe
from pawl.components.recipe.schema import Recipe
from pawl.components.storage.branching import require_same_losses
from pawl.components.storage.run_directory import RunDirectory
from pawl.infra.flow_runs import FlowRuns
from pawl.infra.lookahead import Lookahead
from pawl.infra.meter import Meter
from pawl.infra.pools import Pools, open_pools
from pawl.infra.saver import Saver
from pawl.infra.stop import Stop
from pawl.infra.tracking.tracker import Tracker
from pawl.infra.watch import Watch


class Session:
    _open: ClassVar[dict[RunHandle, "Session"]] = {}
    pools: Pools
    saver: Saver
    lookahead: Lookahead

    def __init__(
        self,
        inputs: Inputs,
        directory: RunDirectory,
        tracker: Tracker,
        listener: Listener,
        mirror: Callable[[], None],
        began: float,
    ) -> None:
        self.inputs = inputs
        self.recipe = inputs.recipe
        self.algorithm = build_algorithm(inputs.recipe)
        self.directory = directory
        self.journal = directory.journal
        self.tracker = tracker
        self.tell = listener
        self.mirror = mirror
        self.meter = Meter()
        self.stop = Stop()
        self.watch = Watch(inputs.recipe, directory, self.stop, began)
        self.flow_runs = FlowRuns(directory, self.stop)
        self.total_steps: int = directory.state()["total_steps"]
        self.last_finished_step = directory.metrics.last_step()
        lineage = directory.lineage()
        self.origin = lineage["hashes"]["model"]  # Part of journal keys, in place of the weights' bytes.
        self.critic_origin = lineage["hashes"].get("critic model")
        self._earlier = lineage.get("earlier_recipes", [])
        self._inherited = [(x["through_step"], load_recipe(x["recipe"])) for x in self._earlier]

    @classmethod
    def of(cls, run: RunHandle) -> "Session":
        return cls._open[run]

    @contextmanager
    def registered(self) -> Iterator[RunHandle]:
        run = RunHandle(str(self.directory.path))
        self._open[run] = self
        try:
            yield run
        finally:
            del self._open[run]

    @contextmanager
    def devices(self) -> Iterator[None]:
        earlier = [recipe for _, recipe in self._inherited]
        with open_pools(self.inputs, earlier, self.directory, self.stop, self.tell) as self.pools:
            self.saver = Saver(self.directory, self.pools.learners, self.recipe.checkpoint)
            self.lookahead = Lookahead(self.inputs, self.journal, self.pools, self.origin)
            yield

    def recipe_at(self, step: int) -> Recipe:
        """A fork replays the steps that it inherited with the maths that first trained them."""
        return next((recipe for through, recipe in self._inherited if step <= through), self.recipe)

    def batches_to_replay(self, progress: Progress) -> Iterator[Batch]:
        """Of the finished steps after `progress`. One that only collected matters only if it is the last."""
        require_same_losses(self._earlier, progress.step)
        for step in range(progress.step + 1, self.last_finished_step + 1):
            record = self.journal.trained(step)
            assert record is not None
            if record.updates or step == self.last_finished_step:
                yield record.trained.batch

    def validates(self, step: int) -> bool:
        due = step % self.recipe.validation.every == 0 or step == self.total_steps
        return due and self.inputs.validation is not None and step > self.last_finished_step

    def saves(self, step: int) -> bool:
        due = step % self.recipe.checkpoint.every == 0 or step == self.total_steps
        return due and self.recipe.mode == "train"
