"""Tells a run's display which stage is in progress."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from pawl.components.core.display import Activity, Display
from pawl.components.core.work_meter import COMPUTED, FOLDER_NAME, GRADED, SAMPLED, Meter
from pawl.infra.driver.context import RunContext

_STAGES: dict[str, tuple[str, tuple[Meter, ...]]] = {
    "restore": ("starting workers", ()),
    "sync_weights": ("sending weights", ()),
    "generate": ("sampling", (SAMPLED,)),
    "score": ("grading", (GRADED,)),
    "logprob": ("logprobs", (COMPUTED,)),
    "train": ("training", (COMPUTED,)),
    "checkpoint": ("saving", ()),
    "validate": ("validating", (COMPUTED, SAMPLED, GRADED)),
    "export": ("exporting", ()),
}


class Activities:
    def __init__(self, context: RunContext, display: Display | None) -> None:
        self._context, self._display = context, display
        self._folder = context.directory.path / FOLDER_NAME

    @contextmanager
    def shown(self, step: int) -> Iterator[None]:
        """Keep the display open. `step` is the last finished one."""
        if self._display is None:
            yield
            return
        algorithm = self._context.recipe.on_policy
        self._display.open(max(step, 0), self._context.total_steps, has_kl=bool(algorithm and algorithm.kl_coef))
        try:
            if self._display.is_live:
                self._folder.mkdir(exist_ok=True)
            yield
        finally:
            self._display.close()
            shutil.rmtree(self._folder, ignore_errors=True)

    def begin(self, stage: str, detail: str = "") -> None:
        """Show a stage until the next one begins."""
        if self._display and self._display.is_live:
            for path in self._folder.glob("*"):
                path.unlink(missing_ok=True)
            label, meters = _STAGES.get(stage, ("preparing", ()))
            self._display.activity = Activity(f"{label} {detail}".strip(), self._context.directory.path, meters)
