"""Requests to stop a run, from a signal or another thread, and the points at which the run obeys them."""

import contextvars
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

from pawl.components.errors import RunStoppedError

Result = TypeVar("Result")


class Stop:
    """A run's stop signal. It ends sampling and grading at once, but lets an update finish so that it can be saved."""

    def __init__(self) -> None:
        self.reason: str | None = None
        self.was_signalled = False
        self._is_urgent = False
        self._may_interrupt = False

    def request(self, reason: str) -> None:
        self.reason = self.reason or reason

    def check(self) -> None:
        if self.reason:
            raise RunStoppedError(f"Stopped: {self.reason}. The same command continues the run.")

    def poll(self) -> None:
        """Raise `RunStoppedError` if a stop may interrupt the present work. Call it while waiting for a worker."""
        if self._may_interrupt or self._is_urgent:
            self.check()

    @contextmanager
    def interrupting(self) -> Iterator[None]:
        """Let a stop interrupt the block. Use it for work that does not change the trainer's weights."""
        self.check()
        self._may_interrupt = True
        try:
            yield
        finally:
            self._may_interrupt = False

    def run(self, function: Callable[[], Result]) -> Result:
        """Call `function`, with SIGTERM and Ctrl-C as stop requests. A second signal skips saving, and a third raises.

        The function runs in another thread, because on the main thread each Prefect flow installs its own handler.
        """

        def on_signal(number: int, _: object) -> None:
            if self._is_urgent:
                raise KeyboardInterrupt
            self._is_urgent = self.was_signalled
            self.was_signalled = True
            self.request(f"it got {signal.Signals(number).name}")

        def call() -> None:
            try:
                outcome.set_result(function())
            except BaseException as error:
                outcome.set_exception(error)

        outcome: Future[Result] = Future()
        thread = threading.Thread(target=contextvars.copy_context().run, args=[call], name="pawl-flow", daemon=True)
        with handling_signals(on_signal):
            thread.start()
            while thread.is_alive():
                thread.join(0.1)  # The kernel may give a signal to another thread, which does not wake this one.
        return outcome.result()


@contextmanager
def handling_signals(handler: Callable[[int, Any], None] = signal.default_int_handler) -> Iterator[None]:
    """Handle SIGTERM and SIGINT with `handler` within the block. By default both raise `KeyboardInterrupt`."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                stack.callback(signal.signal, number, signal.signal(number, handler) or signal.SIG_DFL)
        yield
