"""The live objects of a run. Prefect passes tasks only a `RunHandle`, from which `Session.of` finds these objects."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from pawl.components.core.handles import RunHandle
from pawl.infra.driver.async_rollouts import AsyncRollouts
from pawl.infra.driver.checkpointer import Checkpointer
from pawl.infra.driver.context import RunContext
from pawl.infra.driver.prompt_draws import PromptDraws
from pawl.infra.driver.reporter import Reporter
from pawl.infra.pools.run_pools import open_pools

_SESSIONS: dict[RunHandle, "Session"] = {}


class Workers:
    """A run's `pools`, and the objects that drive them, such as the `checkpointer`. They exist within `opened`."""

    @contextmanager
    def opened(self, context: RunContext, notify: Callable[[str], None]) -> Iterator[None]:
        """Plan the pools, and release their devices at the end. The `restore` task starts their workers."""
        parents = [recipe for _, recipe in context.parents]
        with open_pools(context.inputs, parents, context.directory, context.stop, notify) as pools:
            self.pools = pools
            self.checkpointer = Checkpointer(context, pools.learners)
            self.async_rollouts = AsyncRollouts(context, pools)
            self.prompt_draws = PromptDraws(context, pools)
            yield


class Session(NamedTuple):
    """The three parts of a live run. A task unpacks them, and gives each helper only the parts that it needs."""

    context: RunContext
    workers: Workers
    reporter: Reporter

    @staticmethod
    def of(run: RunHandle) -> "Session":
        return _SESSIONS[run]

    @contextmanager
    def registered(self) -> Iterator[RunHandle]:
        run = RunHandle(str(self.context.directory.path))
        _SESSIONS[run] = self
        try:
            yield run
        finally:
            del _SESSIONS[run]
