"""A group of workers of one kind, as Ray actors in a placement group, called by their own typed methods."""

import contextlib
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, Generic, NoReturn, ParamSpec, TypeVar

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from pawl.components.errors import OutOfMemoryError, PawlError, WorkerLostError
from pawl.components.relocation import as_variables
from pawl.components.storage import locks
from pawl.infra import garbage, memory
from pawl.infra.environment import NO_TELEMETRY, quieten_imports
from pawl.infra.stop import Stop
from pawl.infra.workers import meeting

if TYPE_CHECKING:  # Workers import this module before anything else, and need neither.
    from pawl.infra.reservation import Reservation
    from pawl.infra.shipping import Shipment

_POLL_SECONDS = 0.1
_PROBE_SECONDS = 3
_EXIT_SECONDS = 300

Worker = TypeVar("Worker")
Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")


class Host:
    """The actor. It holds any worker, so that workers are plain classes that also run without Ray."""

    def __init__(self, presence_lock: Path, places: dict[str, Path], working_folder: Path, names_node: bool) -> None:
        garbage.begin_starting()
        os.environ.update(NO_TELEMETRY | as_variables(places))
        quieten_imports()
        with contextlib.suppress(OSError):  # If the recipe names anything in it, it has been shipped.
            os.chdir(working_folder)
        self._names_node = names_node
        self._presence = locks.lock(presence_lock, shared=True) if presence_lock.parent.is_dir() else None

    def listen(self) -> str:
        return meeting.listen()

    def start(self, meeting_place: str | None, kind: Callable[..., Any], *args: Any) -> None:
        if meeting_place:
            meeting.remember(meeting_place)
        try:
            self._worker = self._guarded(kind, *args)
        except PawlError as error:
            if not self._names_node:
                raise
            raise type(error)(f"On node {meeting.own_address()}: {error}") from None
        finally:
            garbage.end_starting()

    def call(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self._guarded(method, self._worker, *args, **kwargs)

    def take_peak(self) -> int:
        peak = memory.peak_bytes()
        memory.reset_peak()
        return peak

    def _guarded(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except (MemoryError, RuntimeError) as error:
            if memory.is_allocation_failure(error):
                raise OutOfMemoryError(memory.memory_message(function)) from error
            raise


@dataclass(frozen=True)
class Site:
    """What a run's pools have in common."""

    reservation: "Reservation"
    shipment: "Shipment"
    folder: Path  # For the locks by which workers show that they are alive.
    stop: Stop

    def wait_for(self, futures: Sequence[Future[Any]], seconds: float = math.inf) -> bool:
        """Raises the first failure at once, and takes notice of a stop or a lost node. False if the time ran out."""
        end = time.monotonic() + seconds
        while True:
            done, pending = wait(futures, _POLL_SECONDS, FIRST_EXCEPTION)
            for future in done:
                future.result()
            if not pending or time.monotonic() > end:
                return not pending
            self.stop.poll()
            self.reservation.check()


@dataclass(frozen=True)
class Needs:
    """Of each worker of a pool."""

    gpus: float = 0  # Its share of its bundle's GPU.
    python: str | None = None  # An interpreter other than the driver's.
    threads: int = 1  # Calls that it takes at once.


class Pool(Generic[Worker]):
    def __init__(self, name: str, site: Site, bundles: Sequence[int], needs: Needs, timeout: float = math.inf) -> None:
        """A worker that has started and then takes longer than `timeout` over a call is taken to hang."""
        self._timeout = timeout
        self.name = name
        self._site = site
        self._presence_lock = site.folder / f".{name}s.lock"
        self._host: Any = ray.remote(type(f"Pawl{name.title()}", (Host,), {}))  # The name that `ps` and Ray show.
        self._bundles = bundles
        self._options = {
            "num_cpus": 0,  # The bundle reserves the cores, and its workers take turns on them.
            "num_gpus": needs.gpus,
            "runtime_env": {"py_executable": needs.python} if needs.python else None,
            "max_concurrency": needs.threads,
        }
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
        reservation, shipment = self._site.reservation, self._site.shipment
        assert reservation.group is not None
        surroundings = self._presence_lock, shipment.places, shipment.working_folder, bool(reservation.remote_nodes)
        missing = self.missing_ranks
        for rank in missing:
            strategy = PlacementGroupSchedulingStrategy(reservation.group, self._bundles[rank])
            self._actors[rank] = self._host.options(scheduling_strategy=strategy, **self._options).remote(*surroundings)
        place = self._actors[0].listen.remote() if as_ranks and len(self) > 1 and reservation.num_nodes > 1 else None
        return [self._actors[rank].start.remote(place, kind, rank, len(self), *args) for rank in missing]

    def stop(self, ranks: Iterable[int] | None = None) -> None:
        for rank in list(self._actors if ranks is None else ranks):
            self.kill(rank)
            self._actors.pop(rank, None)

    def kill(self, rank: int) -> None:
        """From here on it is among the lost."""
        if actor := self._actors.get(rank):
            ray.kill(actor)

    def wait_until_gone(self) -> None:
        """A worker that was stopped, or whose driver was killed, may still be writing for a moment."""
        deadline = time.monotonic() + _EXIT_SECONDS
        while self.is_empty and locks.is_locked(self._presence_lock):
            if time.monotonic() > deadline:
                raise PawlError(f"An earlier {self.name} of this run has not exited: it holds {self._presence_lock}.")
            self._site.stop.poll()
            time.sleep(_POLL_SECONDS)

    def lost_ranks(self) -> list[int]:
        """A worker that is too busy to answer is alive."""
        asked = {actor.take_peak.remote().future(): rank for rank, actor in self._actors.items()}
        return [asked[future] for future in wait(asked, _PROBE_SECONDS).done if future.exception()]

    def call(
        self,
        method: Callable[Concatenate[Worker, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> list[Result]:
        """Make the same call on every worker. Each knows its rank and takes its own share of the work."""
        return self.wait([self.submit(rank, method, *args, **kwargs) for rank in range(len(self))], method)

    def call_first(
        self,
        method: Callable[Concatenate[Worker, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        return self.wait([self.submit(0, method, *args, **kwargs)], method)[0]

    def submit(self, rank: int, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A Ray reference to the result. Given as an argument to another call, the value bypasses the driver."""
        return self._actors[rank].call.remote(method, *args, **kwargs)

    def take_peak(self) -> int:
        """The most memory that any worker has used since the last call of this."""
        return max(self.wait([actor.take_peak.remote() for actor in self._actors.values()], Host.take_peak))

    def wait(self, references: list[Any], function: Callable[..., Any], may_hang: bool = True) -> list[Any]:
        """Raises the first failure at once, since the other ranks may be waiting for the failed one.

        The time-out is only for what `may_hang`: loading a model takes as long as it takes.
        """
        futures = [reference.future() for reference in references]
        with self.explaining(function, list(self._actors)):
            if not self._site.wait_for(futures, self._timeout if may_hang else math.inf):
                self.give_up_on(list(self._actors), self._timeout)
        return [future.result() for future in futures]

    def give_up_on(self, ranks: Iterable[int], seconds: float) -> NoReturn:
        for rank in ranks:
            self.kill(rank)
        raise WorkerLostError(f"A worker of the {self.name} pool made no progress for {seconds:g} seconds.")

    @contextlib.contextmanager
    def explaining(self, function: Callable[..., Any], ranks: Iterable[int]) -> Iterator[None]:
        """Turns Ray's errors from a call on these workers into Pawl's."""
        try:
            yield
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, WorkerLostError):  # It lives, but a process of its own does not.
                for rank in ranks:
                    self.kill(rank)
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
