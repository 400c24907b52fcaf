"""What a program sees of a live run: the `Step` that its callback gets, and the `Watcher` that carries it there."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast

from pawl.components.core.handles import Listener, Metrics, StepFinished
from pawl.components.errors import InputError
from pawl.components.storage.logs import Lines
from pawl.components.storage.run_directory import RunDirectory

_NO_REASON = "a callback asked for it"


class Rollout(TypedDict):
    """One sample, as a line of `rollouts/` or `validation/` holds it."""

    id: str
    group_id: int
    source: str
    row: int
    prompt: str
    completion: str
    reward: float | None
    components: dict[str, float]
    error: str | None
    advantage: float | None
    finish_reason: str
    prompt_length: int
    token_ids: list[int]
    logged: NotRequired[dict[str, Any]]
    correct: NotRequired[bool | None]
    messages: NotRequired[list[dict[str, Any]]]


class Step:
    """A finished step, as a callback gets it. Step 0 is the first validation. Samples are read on first use."""

    def __init__(self, directory: RunDirectory, event: StepFinished) -> None:
        self.run_dir: Path = directory.path
        self.step: int = event.step
        self.total_steps: int = event.total_steps
        self.metrics: Metrics = dict(event.metrics)
        self.stop_reason: str | None = None
        self._directory = directory

    def __repr__(self) -> str:
        return f"Step({self.step} of {self.total_steps} in {self.run_dir})"

    @cached_property
    def samples(self) -> list[Rollout]:
        """The samples that the step trained on. An offline algorithm samples nothing."""
        return self._read(held_out=False)

    @cached_property
    def validation_samples(self) -> list[Rollout]:
        """The held-out samples, if the step was validated."""
        return self._read(held_out=True)

    def stop(self, reason: str = _NO_REASON) -> None:
        """End the run after this step. It saves, exports its model and returns, with `reason` in its status."""
        self.stop_reason = "".join(char if char.isprintable() else " " for char in str(reason)) or _NO_REASON

    def _read(self, held_out: bool) -> list[Rollout]:
        return cast(list[Rollout], Lines(self._directory.rollouts_file(self.step, held_out)).read())


Callback = Callable[[Step], object]  # The result is ignored.


class Watcher:
    """A listener together with a callback. It keeps the callback's error, so that the run can save before it raises."""

    def __init__(self, listener: Listener, callback: Callback | None = None) -> None:
        if callback is not None and not callable(callback):
            raise InputError(f"must be a function of one step, not a {type(callback).__name__}", key="callback")
        self.listener, self._callback = listener, callback
        self.error: BaseException | None = None

    def __call__(self, event: str | StepFinished) -> None:
        self.listener(event)

    def call_back(self, step: Step) -> None:
        if self._callback is not None and self.error is None:
            try:
                self._callback(step)
            except BaseException as error:  # Such as `sys.exit`, which would end only the flow's thread.
                self.error = error
