"""Keeps the engine's replicas at work from a thread of the driver, while the flow waits or does something else.

A replica works in short calls. Between two it can be given new orders or weights, and one that overruns has hung.
"""

import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from pawl.components.errors import WorkerLostError
from pawl.components.handles import Metrics
from pawl.components.recipe.schema import RolloutSettings
from pawl.components.rollout_queue import Report
from pawl.components.summary import prefixed
from pawl.infra.pool import Pool, Site
from pawl.infra.workers.engine import Order, Replica

_CALL_SECONDS, _SHORT_CALL_SECONDS = 2.0, 0.05  # The latter where the flow must often wait for a call's end.
_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class _Pending:
    replicas: set[int]  # Those that have yet to finish their share.
    done: Future[None]


class Sampler:
    """After a replica's failure all orders fail, but the other replicas still finish their shares."""

    def __init__(self, engines: Pool[Any], site: Site, settings: RolloutSettings) -> None:
        self._engines, self._site, self._settings = engines, site, settings
        self._call_seconds = _SHORT_CALL_SECONDS if settings.max_age or settings.endpoint else _CALL_SECONDS
        self._lock = threading.Lock()
        self._pending: dict[str, _Pending] = {}
        self._due: dict[int, list[Order]] = {}  # The replicas to call, with the orders that they have yet to be given.
        self._is_paused = False
        self._pumping: Future[None] | None = None  # Ends when no replica is being called.
        self._failure: Exception | None = None
        self._counts = Counter[str]()

    @property
    def is_busy(self) -> bool:
        return self._pumping is not None or self._failure is not None

    def order(self, order: Order) -> Future[None]:
        """It is done once the journal has all its groups."""
        with self._lock:
            self._raise_failure()
            pending = self._pending[order.entry] = _Pending(set(range(len(self._engines))), Future())
            for rank in pending.replicas:
                self._due.setdefault(rank, []).append(order)
            self._start_pumping()
        return pending.done

    def sample(self, order: Order) -> None:
        self._site.wait_for([self.order(order)])
        if not self._settings.max_age:  # An engine may still owe an outsider or a dead episode its answer.
            self._wait_for_calls()
            self._raise_failure()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For changing the weights. Without `in_flight_updates`, all orders are finished first."""
        self._is_paused = self._settings.in_flight_updates
        self._wait_for_calls()
        self._raise_failure()
        yield
        with self._lock:  # Not after a failure, which leaves the weights in pieces.
            self._is_paused = False
            self._start_pumping()

    def settle(self) -> None:
        """Before a new attempt: let the living replicas finish, and forget what has failed."""
        if self._failure and self._settings.endpoint:  # Their episodes may be waiting for the one that is gone.
            self._is_paused = True
        self._wait_for_calls()
        if self._due:  # It was paused, and these are in the middle of something.
            self._engines.stop()
        self.abandon()
        self._failure, self._is_paused = None, False

    def abandon(self) -> None:
        with self._lock:
            self._due.clear()
            self._fail(WorkerLostError("Sampling was given up."))

    def take_figures(self) -> Metrics:
        """Since the last call."""
        with self._lock:
            counts, self._counts = self._counts, Counter()
        if self._settings.engine.speculation is None:
            return {}
        drafted, accepted = counts["drafted_tokens"], counts["accepted_tokens"]
        return prefixed(
            "speculation", {"drafted_tokens": drafted} | ({"acceptance_rate": accepted / drafted} if drafted else {})
        )

    @property
    def _serves(self) -> bool:
        """Every replica answers its endpoint while any has orders, as an agent elsewhere may call any of them."""
        return bool(self._settings.endpoint and self._pending)

    def _wait_for_calls(self) -> None:
        if pumping := self._pumping:
            with self._site.stop.interrupting():
                self._site.wait_for([pumping])

    def _raise_failure(self) -> None:
        if self._failure:
            raise self._failure

    def _start_pumping(self) -> None:
        if self._pumping is None and self._due:
            self._pumping = Future()
            threading.Thread(target=self._pump, args=[self._pumping], name="pawl-sampler", daemon=True).start()

    def _pump(self, pumping: Future[None]) -> None:
        calls: dict[Future[Report], tuple[int, float]] = {}  # With the replica, and the time by which it must answer.
        while True:
            with self._lock:
                for call, (rank, deadline) in list(calls.items()):
                    if call.done() or time.monotonic() > deadline:
                        del calls[call]
                        with self._noting_failure(rank):
                            self._take_report(rank, call)
                for rank in () if self._is_paused else self._due.keys() - {rank for rank, _ in calls.values()}:
                    with self._noting_failure(rank):
                        orders = self._due.pop(rank)
                        call = self._engines.submit(rank, Replica.work, orders, self._call_seconds, self._serves)
                        calls[call.future()] = (
                            rank,
                            time.monotonic() + self._call_seconds + self._settings.engine.timeout,
                        )
                if not calls:
                    self._pumping = None
                    return pumping.set_result(None)
            wait(calls, _POLL_SECONDS, FIRST_COMPLETED)

    def _take_report(self, rank: int, call: Future[Report]) -> None:
        if not call.done():
            self._engines.give_up_on([rank], self._settings.engine.timeout)
        with self._engines.explaining(Replica.work, [rank]):
            report = call.result()
        self._counts += report.counts
        for entry in filter(self._pending.__contains__, report.finished):
            self._pending[entry].replicas.remove(rank)
            if not self._pending[entry].replicas:
                self._pending.pop(entry).done.set_result(None)
        if report.is_busy or self._serves:
            self._due.setdefault(rank, [])

    @contextmanager
    def _noting_failure(self, rank: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._due.pop(rank, None)
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        self._failure = self._failure or error
        while self._pending:
            self._pending.popitem()[1].done.set_exception(self._failure)
