"""Runs a reward in a child process, so that a hang or a crash costs one grading and nothing else."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import groupby

from pawl.components.config.grading import GraderSettings
from pawl.components.config.schema import Recipe
from pawl.components.core.child_process import CHILD_MODULES, TRIES, load_in_child
from pawl.components.core.work_meter import GRADED
from pawl.components.errors import InputError, PawlError
from pawl.components.records import Grade
from pawl.components.rewards.base import Attempt
from pawl.components.rewards.functions.arguments import Binding
from pawl.components.rewards.functions.results import timed_out

EDITED = "The reward's files were edited while in use. Run the same command to use the edits."
_BATCH_SIZE = 64
_BATCH_GRACE_SECONDS = 1  # Lets an async function time its own calls out one by one first.


class IsolatedReward(AbstractContextManager["IsolatedReward"]):
    """A reward in a child process, for one thread at a time. Starting the process counts against no deadline."""

    def __init__(self, recipe: Recipe, settings: GraderSettings) -> None:
        self._recipe, self.settings = recipe, settings
        self.code_digest = self._start()

    def __exit__(self, *_: object) -> None:
        self.close()

    def grade(self, attempts: Sequence[Attempt]) -> list[Grade]:
        """Return exactly one grade for each attempt, in order, whatever the reward does."""
        batches = GRADED.counting(_batches(attempts, _BATCH_SIZE if self._batched else 1))
        if self.settings.spec.calls_service:  # The reward retries by itself.
            return [grade for batch in batches for grade in self._call(batch, transient=True)]
        return [grade for batch in batches for grade in self._grade_with_retry(batch)]

    def close(self) -> None:
        self._process.close()

    def _grade_with_retry(self, attempts: Sequence[Attempt], is_retry: bool = False) -> list[Grade]:
        """Grade so that only an attempt that fails twice keeps an error, and not the others in its batch."""
        grades = self._call(attempts)
        if len(attempts) > 1 and all(grade.error and not grade.transient for grade in grades):
            if len(groups := _groups(attempts)) == 1:
                return self._grade_singly(attempts)
            return [x for group in groups for x in self._grade_with_retry(group, is_retry or len(group) == 1)]
        failed = [attempt for attempt, grade in zip(attempts, grades, strict=True) if grade.error]
        if is_retry or not failed:
            return grades
        again = iter(self._grade_with_retry(failed, is_retry=True))
        return [next(again) if grade.error else grade for grade in grades]

    def _grade_singly(self, group: Sequence[Attempt]) -> list[Grade]:
        """Grade each attempt alone to find those that fail, then the rest together, as the reward may compare them."""
        alone = [self._call([attempt])[0] for attempt in group]
        succeeded = [attempt for attempt, grade in zip(group, alone, strict=True) if not grade.error]
        together = self._call(succeeded) if 1 < len(succeeded) < len(group) else []
        if not together or any(grade.error for grade in together):
            return alone
        return [grade if grade.error else together.pop(0) for grade in alone]

    def _call(self, attempts: Sequence[Attempt], transient: bool = False) -> list[Grade]:
        """Make one call of the reward. With `transient`, a hang or a crash is not blamed on the attempts."""
        timeout = self.settings.timeout
        for _ in range(TRIES):
            # Between calls, anything to read means that the process has died.
            if self._process.connection.closed or self._process.connection.poll():
                self.close()
                if self._start() != self.code_digest:
                    self.close()
                    raise PawlError(EDITED)
            try:
                return self._process.call(attempts, timeout + (_BATCH_GRACE_SECONDS if self._batched else 0))
            except TimeoutError:
                return [replace(timed_out(timeout), transient=transient)] * len(attempts)
            except ChildProcessError as error:
                grade = Grade(error=f"the grader process {error}", transient=transient)
        return [grade] * len(attempts)

    def _start(self) -> str | None:
        """Start the process, and return the hash of the user's code or reward model, if the reward has one."""
        try:
            self._process, reply = load_in_child(CHILD_MODULES["grader"], (self._recipe, self.settings))
        except InputError as error:
            name = getattr(self.settings, "function", None) or getattr(self.settings, "model", self.settings.type)
            raise InputError(f"{name}: {error.message}", key="environment") from None
        self._batched: bool = reply["batched"]
        self.bindings: list[Binding] = reply["bindings"]
        return reply["code_digest"]


def _groups(attempts: Sequence[Attempt]) -> list[list[Attempt]]:
    """Group the attempts by prompt. The samples of a prompt follow each other and share its row."""
    return [list(group) for _, group in groupby(attempts, key=lambda attempt: id(attempt.row))]


def _batches(attempts: Sequence[Attempt], size: int) -> list[list[Attempt]]:
    """Split the attempts into batches. A group stays whole if it fits, since a reward may compare its samples."""
    batches: list[list[Attempt]] = []
    for group in _groups(attempts):
        for part in (group[start : start + size] for start in range(0, len(group), size)):
            if batches and len(batches[-1]) + len(part) <= size:
                batches[-1] += part
            else:
                batches.append(part)
    return batches
