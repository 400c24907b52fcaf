"""One replica's sampling: orders go in, and samples reach the journal as they finish."""

import time
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from pawl.components.records import Group, Prompt, Sample
from pawl.components.rollout import Rollouts, RolloutSpec, Slot
from pawl.components.storage.journal import Journal

_SECONDS_BETWEEN_PARTS = 2  # A group's file is written anew each time that it grows.


@dataclass(frozen=True)
class Report:
    finished: list[str]  # The entries of which the journal now has this replica's whole share.
    is_busy: bool
    counts: Counter[str]


@dataclass(eq=False)
class _OpenGroup:
    entry: str
    prompt: Prompt
    size: int
    samples: dict[int, Sample]  # By their place in the group.


class RolloutQueue:
    """If it `resumes`, what the journal has of an unfinished share is not sampled again. That changes which requests
    meet in a batch, and so the last bits. Of several ranks that sample the same share together, one `writes`.
    """

    def __init__(self, rollouts: Rollouts, journal: Journal, resumes: bool, writes: bool = True) -> None:
        self._rollouts, self._journal = rollouts, journal
        self._resumes, self._writes = resumes, writes
        self._samples_due: dict[str, int] = {}
        self._running: dict[Hashable, tuple[_OpenGroup, int]] = {}
        self._unwritten: set[_OpenGroup] = set()
        self._parts_written_at = 0.0

    def add(self, entry: str, prompts: Sequence[Prompt], spec: RolloutSpec) -> None:
        groups = [_OpenGroup(entry, x, spec.samples_per_prompt, self._stored(entry, x)) for x in prompts]
        if not self._resumes and any(len(group.samples) < group.size for group in groups):
            groups = [_OpenGroup(entry, x, spec.samples_per_prompt, {}) for x in prompts]
        missing = [(group, index) for group in groups for index in range(group.size) if index not in group.samples]
        named = {(entry, group.prompt.draw, index): (group, index) for group, index in missing}
        self._rollouts.begin({name: Slot(group.prompt, index, spec) for name, (group, index) in named.items()})
        self._running.update(named.items())
        self._samples_due[entry] = len(missing)

    def work(self, seconds: float, serves: bool = False) -> Report:
        """Returns early once an entry is finished. If it `serves`, it waits for the endpoint's requests too."""
        end = time.monotonic() + seconds
        try:
            while self._rollouts.is_busy or serves:
                self._step(serves)
                if time.monotonic() > end or 0 in self._samples_due.values():
                    break
        except Exception:
            self._write_parts()
            raise
        if time.monotonic() > self._parts_written_at + _SECONDS_BETWEEN_PARTS:
            self._write_parts()
        finished = [entry for entry, due in self._samples_due.items() if not due]
        self._samples_due = {entry: due for entry, due in self._samples_due.items() if due}
        counts = self._rollouts.engine.take_counts()
        return Report(finished, self._rollouts.is_busy, counts if self._writes else Counter())

    def _step(self, serves: bool) -> None:
        for name, sample in self._rollouts.step(serves).items():
            group, index = self._running.pop(name)
            group.samples[index] = sample
            self._samples_due[group.entry] -= 1
            if len(group.samples) == group.size or sample.episode:  # An episode may have cost hours.
                self._write(group)
            elif self._resumes:
                self._unwritten.add(group)

    def _write_parts(self) -> None:
        for group in list(self._unwritten):
            self._write(group)
        self._parts_written_at = time.monotonic()

    def _write(self, group: _OpenGroup) -> None:
        self._unwritten.discard(group)
        if self._writes:
            samples = tuple(group.samples[index] for index in sorted(group.samples))
            self._journal.write_group(group.entry, Group(group.prompt, samples))

    def _stored(self, entry: str, prompt: Prompt) -> dict[int, Sample]:
        """Without failed episodes, since their cause may have been mended."""
        samples = self._journal.samples_so_far(entry, prompt.draw)
        return {int(x.id.rpartition("-")[2]): x for x in samples if not x.grade.error}
