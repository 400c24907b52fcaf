"""Keeps the engine replicas sampling from a driver thread, while the flow waits or does other work.

A replica works in short calls. It can take new jobs or weights between calls, and counts as hung if a call overruns.
"""

import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from pawl.components.config.schema import RolloutSettings
from pawl.components.core.handles import Metrics
from pawl.components.errors import WorkerLostError
from pawl.components.metrics.summary import prefixed
from pawl.components.rollout.queue import QueueReport
from pawl.infra.pools.pool import Pool, PoolContext
from pawl.infra.workers.engine import Replica, RolloutJob

_CALL_SECONDS, _SHORT_CALL_SECONDS = 2.0, 0.05  # Short calls are for runs that often wait for a call to end.
_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class _Pending:
    replicas: set[int]  # The replicas that have not finished their part of the job.
    done: Future[None]


class Sampler:
    """The queue of rollout jobs. If a replica fails, all jobs fail, but the other replicas still finish their parts."""

    def __init__(self, engines: Pool[Any], context: PoolContext, settings: RolloutSettings) -> None:
        self._engines, self._context, self._settings = engines, context, settings
        self._call_seconds = _SHORT_CALL_SECONDS if settings.max_age or settings.endpoint else _CALL_SECONDS
        self._lock = threading.Lock()
        self._pending: dict[str, _Pending] = {}
        self._due: dict[int, list[RolloutJob]] = {}  # The replicas to call next, with the jobs to hand them.
        self._is_paused = False
        self._pumping: Future[None] | None = None  # Ends when no replica is being called.
        self._failure: Exception | None = None
        self._counts = Counter[str]()

    @property
    def is_busy(self) -> bool:
        return self._pumping is not None or self._failure is not None

    def submit(self, job: RolloutJob) -> Future[None]:
        """Queue a job, and return a future that completes once the journal has all the job's groups."""
        with self._lock:
            self._raise_failure()
            pending = self._pending[job.entry] = _Pending(set(range(len(self._engines))), Future())
            for rank in pending.replicas:
                self._due.setdefault(rank, []).append(job)
            self._start_pumping()
        return pending.done

    def sample(self, job: RolloutJob) -> None:
        self._context.wait_for([self.submit(job)])
        if not self._settings.max_age:  # An engine may still be answering an outside client or a dead episode.
            self._wait_for_calls()
            self._raise_failure()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Pause sampling while the weights change. Without `in_flight_updates`, all jobs are finished first."""
        self._is_paused = self._settings.in_flight_updates
        self._wait_for_calls()
        self._raise_failure()
        yield
        with self._lock:  # After a failure the weights are incomplete, so sampling stays paused.
            self._is_paused = False
            self._start_pumping()

    def reset(self) -> None:
        """Prepare for a new attempt: let the surviving replicas finish, and clear the failure."""
        if self._failure and self._settings.endpoint:  # Their episodes may be waiting for the dead replica.
            self._is_paused = True
        self._wait_for_calls()
        if self._due:  # Sampling was paused, so these replicas hold unfinished jobs.
            self._engines.stop()
        self.abandon()
        self._failure, self._is_paused = None, False

    def abandon(self) -> None:
        with self._lock:
            self._is_paused = True
            self._due.clear()
            self._fail(WorkerLostError("Sampling was given up."))

    def take_metrics(self) -> Metrics:
        """Return the speculative decoding metrics since the previous call."""
        with self._lock:
            counts, self._counts = self._counts, Counter()
        if self._settings.engine.speculation is None:
            return {}
        drafted, accepted = counts["drafted_tokens"], counts["accepted_tokens"]
        rate = {"acceptance_rate": accepted / drafted} if drafted else {}
        return prefixed("speculation", {"drafted_tokens": drafted} | rate)

    @property
    def _serves(self) -> bool:
        """Whether idle replicas must keep serving their endpoint, since a running agent may call any of them."""
        return bool(self._settings.endpoint and self._pending)

    def _wait_for_calls(self) -> None:
        if pumping := self._pumping:
            with self._context.stop.interrupting():
                self._context.wait_for([pumping])

    def _raise_failure(self) -> None:
        if self._failure:
            raise self._failure

    def _start_pumping(self) -> None:
        if self._pumping is None and self._due:
            self._pumping = Future()
            threading.Thread(target=self._pump, args=[self._pumping], name="pawl-sampler", daemon=True).start()

    def _pump(self, pumping: Future[None]) -> None:
        calls: dict[Future[QueueReport], tuple[int, float]] = {}  # The replica and the deadline of each call.
        while True:
            with self._lock:
                for call, (rank, deadline) in list(calls.items()):
                    if call.done() or time.monotonic() > deadline:
                        del calls[call]
                        with self._recording_failure(rank):
                            self._take_report(rank, call)
                for rank in () if self._is_paused else self._due.keys() - {rank for rank, _ in calls.values()}:
                    with self._recording_failure(rank):
                        jobs = self._due.pop(rank)
                        call = self._engines.submit(rank, Replica.work, jobs, self._call_seconds, self._serves)
                        deadline = time.monotonic() + self._call_seconds + self._settings.engine.timeout
                        calls[call.future()] = rank, deadline
                if not calls:
                    self._pumping = None
                    return pumping.set_result(None)
            wait(calls, _POLL_SECONDS, FIRST_COMPLETED)

    def _take_report(self, rank: int, call: Future[QueueReport]) -> None:
        if not call.done():
            self._engines.give_up_on([rank], self._settings.engine.timeout)
        with self._engines.translating_errors(Replica.work, [rank]):
            report = call.result()
        self._counts += report.counts
        for entry in filter(self._pending.__contains__, report.finished):
            self._pending[entry].replicas.remove(rank)
            if not self._pending[entry].replicas:
                self._pending.pop(entry).done.set_result(None)
        if report.is_busy or self._serves:
            self._due.setdefault(rank, [])

    @contextmanager
    def _recording_failure(self, rank: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._due.pop(rank, None)
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        self._failure = self._failure or error
        while self._pending:
            self._pending.popitem()[1].done.set_exception(self._failure)
