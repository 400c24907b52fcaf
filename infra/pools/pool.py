"""A pool: workers of one kind, which run as Ray actors in a placement group and are called through typed methods."""

import contextlib
import math
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, Generic, NoReturn, ParamSpec, TypeVar

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from pawl.components.core import locks
from pawl.components.core.pins import current_pins
from pawl.components.core.relocation import as_variables
from pawl.components.core.work_meter import Meter
from pawl.components.errors import OutOfMemoryError, PawlError, WorkerLostError, is_allocation_failure
from pawl.infra.process import garbage, memory
from pawl.infra.process.environment import NO_TELEMETRY, quieten_imports
from pawl.infra.process.stop import Stop
from pawl.infra.workers import rendezvous

if TYPE_CHECKING:  # Every worker imports this module as it starts, and does not need these two.
    from pawl.infra.cluster.file_staging import FileStager
    from pawl.infra.cluster.reservation import Reservation

_POLL_SECONDS = 0.1
_PROBE_SECONDS = 3
_EXIT_SECONDS = 300
_RELEASE_SECONDS = 5

Worker = TypeVar("Worker")
Result = TypeVar("Result")
P = ParamSpec("P")


class WorkerHost:
    """The Ray actor that wraps a worker, so that workers are plain classes which also run without Ray."""

    def __init__(
        self, presence_lock: Path, variables: dict[str, str], working_folder: Path, imports: list[str], names_node: bool
    ) -> None:
        garbage.begin_starting()
        os.environ.update(NO_TELEMETRY | variables)
        sys.path += [folder for folder in imports if folder not in sys.path]
        quieten_imports()
        with contextlib.suppress(OSError):  # The folder exists on this node if the recipe names a file in it.
            os.chdir(working_folder)
        self._names_node = names_node
        Meter.report_to(presence_lock.parent)
        self._presence = locks.lock(presence_lock, shared=True) if presence_lock.parent.is_dir() else None

    def start(self, rank_0_address: str | None, kind: Callable[..., Any], *args: Any) -> None:
        if rank_0_address:
            rendezvous.remember(rank_0_address)
        try:
            self._worker = self.run(kind, *args)
        except PawlError as error:
            if not self._names_node:
                raise
            raise type(error)(f"On node {rendezvous.node_address()}: {error}") from None
        finally:
            garbage.end_starting()

    def call(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self.run(method, self._worker, *args, **kwargs)

    def run(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except (MemoryError, RuntimeError) as error:
            if is_allocation_failure(error):
                raise OutOfMemoryError(memory.memory_message(function)) from error
            raise


@dataclass(frozen=True)
class PoolContext:
    """The devices, staged files and stop signal that all of a run's pools share."""

    reservation: "Reservation"
    stager: "FileStager"
    folder: Path  # Workers hold a lock in this folder for as long as they live.
    stop: Stop

    def wait_for(self, futures: Sequence[Future[Any]], seconds: float = math.inf) -> bool:
        """Wait for the futures, or return False on a timeout. A failure, a stop or a lost node raises at once."""
        end = time.monotonic() + seconds
        while True:
            done, pending = wait(futures, _POLL_SECONDS, FIRST_EXCEPTION)
            for future in done:
                future.result()
            if not pending or time.monotonic() > end:
                return not pending
            self.stop.poll()
            self.reservation.check()


class Pool(Generic[Worker]):
    """One worker on each of `bundles`. A worker that takes over `timeout` seconds for a call counts as hung."""

    def __init__(
        self, name: str, context: PoolContext, bundles: Sequence[int], timeout: float = math.inf, **ray_options: Any
    ) -> None:
        self.name, self._context, self._bundles, self._timeout = name, context, bundles, timeout
        self._presence_lock = context.folder / f".{name}s.lock"
        self._host: Any = ray.remote(type(f"Pawl{name.title()}", (WorkerHost,), {}))  # The name that `ps` and Ray show.
        self._options = {"num_cpus": 0, **ray_options}  # The bundle reserves the cores, and its workers share them.
        self._actors: dict[int, Any] = {}

    def __len__(self) -> int:
        return len(self._bundles)

    @property
    def is_up(self) -> bool:
        return len(self._actors) == len(self) > 0

    @property
    def is_empty(self) -> bool:
        return not self._actors

    @property
    def missing_ranks(self) -> list[int]:
        return [rank for rank in range(len(self)) if rank not in self._actors]

    def start(self, kind: Callable[..., Worker], *args: Any, as_ranks: bool = False) -> list[Any]:
        """Begin building `kind(rank, size, *args)` for each worker that is missing. Pass the result to `wait`.

        Workers that are started `as_ranks` can call `join_ranks`.
        """
        reservation, stager = self._context.reservation, self._context.stager
        assert reservation.group is not None
        variables = as_variables(stager.locations) | current_pins().as_variables()
        imports = [] if reservation.remote_nodes or self._options.get("runtime_env") else _import_folders()
        host_args = self._presence_lock, variables, stager.working_folder, imports, bool(reservation.remote_nodes)
        missing = self.missing_ranks
        for rank in missing:
            strategy = PlacementGroupSchedulingStrategy(reservation.group, self._bundles[rank])
            self._actors[rank] = self._host.options(scheduling_strategy=strategy, **self._options).remote(*host_args)
        spans_nodes = as_ranks and len(self) > 1 and reservation.num_nodes > 1
        address = self.submit_function(0, rendezvous.listen) if spans_nodes else None
        return [self._actors[rank].start.remote(address, kind, rank, len(self), *args) for rank in missing]

    def stop(self, ranks: Iterable[int] | None = None) -> None:
        for rank in list(self._actors if ranks is None else ranks):
            if actor := self._actors.pop(rank, None):
                ray.kill(actor)

    def wait_until_gone(self) -> None:
        """If the pool is empty, wait until its earlier workers have exited. They may still be writing files."""
        deadline = time.monotonic() + _EXIT_SECONDS
        while self.is_empty and locks.is_locked(self._presence_lock):
            if time.monotonic() > deadline:
                raise PawlError(f"An earlier {self.name} of this run has not exited: it holds {self._presence_lock}.")
            self._context.stop.poll()
            time.sleep(_POLL_SECONDS)

    def wait_briefly_until_gone(self) -> None:
        """Give stopped workers time to exit, so that whatever runs next finds their memory free."""
        deadline = time.monotonic() + _RELEASE_SECONDS
        while locks.is_locked(self._presence_lock) and time.monotonic() < deadline:
            time.sleep(0.01)

    def lost_ranks(self) -> list[int]:
        """Return the ranks whose workers have died. A worker that is too busy to answer counts as alive."""
        asked = {self.submit_function(rank, memory.take_peak).future(): rank for rank in self._actors}
        return [asked[future] for future in wait(asked, _PROBE_SECONDS).done if future.exception()]

    def call(self, method: Callable[Concatenate[Worker, P], Result], *args: P.args, **kwargs: P.kwargs) -> list[Result]:
        """Make the same call on every worker. Each knows its rank and picks its part of the work."""
        return self.wait(self.submit_all(method, *args, **kwargs), method)

    def call_first(self, method: Callable[Concatenate[Worker, P], Result], *args: P.args, **kwargs: P.kwargs) -> Result:
        return self.wait([self.submit(0, method, *args, **kwargs)], method)[0]

    def offload(self, function: Callable[..., Result], *args: Any) -> Result:
        """Call a plain function in the first worker's process, to keep its work or its imports out of the driver."""
        return self.wait([self.submit_function(0, function, *args)], function)[0]

    def submit_function(self, rank: int, function: Callable[..., Any], *args: Any) -> Any:
        return self._actors[rank].run.remote(function, *args)

    def submit_all(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> list[Any]:
        return [self.submit(rank, method, *args, **kwargs) for rank in range(len(self))]

    def submit(self, rank: int, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Start a call and return its Ray reference. Passed to another call, the result bypasses the driver."""
        return self._actors[rank].call.remote(method, *args, **kwargs)

    def take_peak(self) -> int:
        """Return the most bytes that any worker has used since the previous call."""
        return max(self.wait([self.submit_function(rank, memory.take_peak) for rank in self._actors], memory.take_peak))

    def wait(self, references: list[Any], function: Callable[..., Any], has_timeout: bool = True) -> list[Any]:
        """Return the results of calls. The first failure raises at once, as other ranks may be waiting for that one."""
        futures = [reference.future() for reference in references]
        with self.translating_errors(function, list(self._actors)):
            if not self._context.wait_for(futures, self._timeout if has_timeout else math.inf):
                self.give_up_on(list(self._actors), self._timeout)
        return [future.result() for future in futures]

    def give_up_on(self, ranks: Iterable[int], seconds: float) -> NoReturn:
        self._kill(ranks)
        raise WorkerLostError(f"A worker of the {self.name} pool made no progress for {seconds:g} seconds.")

    @contextlib.contextmanager
    def translating_errors(self, function: Callable[..., Any], ranks: Iterable[int]) -> Iterator[None]:
        """Turn the errors that Ray raises for a call on these ranks into Pawl's errors."""
        try:
            yield
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, WorkerLostError):  # The worker is alive, but its child process died.
                self._kill(ranks)
            if isinstance(error.cause, PawlError):
                raise error.cause from None
            raise
        except ray.exceptions.OutOfMemoryError as error:
            raise OutOfMemoryError(memory.memory_message(function)) from error
        except ray.exceptions.RayActorError as error:
            raise WorkerLostError(
                f"A worker of the {self.name} pool died. "
                f"If the system killed it for its memory use: {memory.memory_message(function)}"
            ) from error

    def _kill(self, ranks: Iterable[int]) -> None:
        """Kill workers but keep their handles, so that `lost_ranks` reports them."""
        for actor in filter(None, map(self._actors.get, ranks)):
            ray.kill(actor)


def _import_folders() -> list[str]:
    """Return the folders that the calling program has in its `sys.path` now, which may be later than Ray's start."""
    return [str(Path(folder).absolute()) for folder in sys.path]
