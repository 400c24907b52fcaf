"""A group of workers of one kind, as Ray actors in a placement group, called by their own typed methods."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import as_completed
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from pawl.components.errors import OutOfMemoryError, PawlError
from pawl.infra import memory
from pawl.infra.environment import NO_TELEMETRY

Worker = TypeVar("Worker")
Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")


class Host:
    """The actor. It holds any worker, so that workers are plain classes that also run without Ray."""

    def __init__(self) -> None:
        os.environ.update(NO_TELEMETRY)

    def start(self, kind: Callable[..., Any], *args: Any) -> None:
        self._worker = self._guarded(kind, *args)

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


class Pool(Generic[Worker]):
    def __init__(
        self, name: str, group: PlacementGroup, bundles: Sequence[int], gpus: float = 0, python: str | None = None
    ) -> None:
        """`gpus` is each worker's share of its bundle's GPU, and `python` an interpreter other than the driver's."""
        self.name = name
        host = ray.remote(Host)
        self._actors: list[Any] = [
            host.options(
                num_cpus=0,  # The bundle reserves the cores, and its workers take turns on them.
                num_gpus=gpus,
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, bundle),
                runtime_env={"py_executable": python} if python else None,
            ).remote()
            for bundle in bundles
        ]

    def __len__(self) -> int:
        return len(self._actors)

    def start(self, kind: Callable[..., Worker], *args: Any) -> list[Any]:
        """Begin building `kind(rank, size, *args)` in every actor. Pass the result to `wait`."""
        return [actor.start.remote(kind, rank, len(self), *args) for rank, actor in enumerate(self._actors)]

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
        return max(self.wait([actor.take_peak.remote() for actor in self._actors], Host.take_peak))

    def wait(self, references: list[Any], function: Callable[..., Any]) -> list[Any]:
        """Raises the first failure at once, since the other ranks may be waiting for the failed one."""
        try:
            # Waiting inside Ray's own C++ would mangle the exception that a SIGTERM handler raises.
            futures = [reference.future() for reference in references]
            for future in as_completed(futures):
                future.result()
            return [future.result() for future in futures]
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, PawlError):
                raise error.cause from None
            raise
        except ray.exceptions.OutOfMemoryError as error:
            raise OutOfMemoryError(memory.memory_message(function)) from error
        except ray.exceptions.RayActorError as error:
            raise PawlError(
                f"A worker of the {self.name} pool died. The same command continues the run. "
                f"If the system killed it for its memory use: {memory.memory_message(function)}"
            ) from error

    def stop(self) -> None:
        for actor in self._actors:
            ray.kill(actor)
