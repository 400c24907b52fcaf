"""One replica's queue of rollout jobs, which writes samples to the journal as they finish."""

import time
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from pawl.components.core.work_meter import SAMPLED
from pawl.components.errors import PawlError
from pawl.components.records import Group, Prompt, RolloutSpec, Sample, Slot
from pawl.components.rollout.generation import Rollouts
from pawl.components.storage.journal import Journal

_SECONDS_BETWEEN_PARTS = 2  # Each partial write rewrites a group's whole file, so they are rationed.
_PAUSE_PER_SECOND_WRITTEN = 10  # With routes a file is large, and writing must not crowd out sampling.


@dataclass(frozen=True)
class QueueReport:
    finished: list[str]  # The journal entries for which all of this replica's samples are now written.
    is_busy: bool
    counts: Counter[str]


@dataclass(eq=False)
class _OpenGroup:
    entry: str
    prompt: Prompt
    spec: RolloutSpec
    samples: dict[int, Sample]  # By their index in the group.

    @property
    def size(self) -> int:
        return self.spec.samples_per_prompt


class RolloutQueue:
    """A queue that samples what the journal lacks.

    With `resumes`, the samples that the journal has of an unfinished job are kept. That changes which requests share a
    batch, and so the last bits. Where several ranks sample the same data-parallel shard together, only one `writes`.
    """

    def __init__(self, rollouts: Rollouts, journal: Journal, resumes: bool, writes: bool = True) -> None:
        self._rollouts, self._journal = rollouts, journal
        self._resumes, self._writes = resumes, writes
        self._samples_due: dict[str, int] = {}
        self._sizes: dict[str, int] = {}
        self._running: dict[Hashable, tuple[_OpenGroup, int]] = {}
        self._unwritten: set[_OpenGroup] = set()
        self._parts_due_at = 0.0

    def add(self, entry: str, prompts: Sequence[Prompt], spec: RolloutSpec) -> None:
        groups = [_OpenGroup(entry, x, spec, self._stored(entry, x)) for x in prompts]
        if not self._resumes and any(len(group.samples) < group.size for group in groups):
            groups = [_OpenGroup(entry, x, spec, {}) for x in prompts]
        missing = [(group, index) for group in groups for index in range(group.size) if index not in group.samples]
        named = {(entry, group.prompt.draw, index): (group, index) for group, index in missing}
        self._rollouts.begin({name: Slot(group.prompt, index, spec) for name, (group, index) in named.items()})
        self._running.update(named.items())
        self._samples_due[entry], self._sizes[entry] = len(missing), sum(group.size for group in groups)
        self._show_progress()

    def work(self, seconds: float, serves: bool = False) -> QueueReport:
        """Sample for about `seconds`, or until an entry finishes. With `serves`, also wait for endpoint requests."""
        end = time.monotonic() + seconds
        try:
            while self._rollouts.is_busy or serves:
                self._step(serves)
                self._show_progress()
                if time.monotonic() > end or 0 in self._samples_due.values():
                    break
        except Exception:
            self._write_parts()
            raise
        if time.monotonic() > self._parts_due_at:
            self._write_parts()
        finished = [entry for entry, due in self._samples_due.items() if not due]
        self._samples_due = {entry: due for entry, due in self._samples_due.items() if due}
        self._sizes = {entry: self._sizes[entry] for entry in self._samples_due}
        counts = self._rollouts.engine.take_counts()
        return QueueReport(finished, self._rollouts.is_busy, counts if self._writes else Counter())

    def _step(self, serves: bool) -> None:
        for name, sample in self._rollouts.step(serves).items():
            group, index = self._running.pop(name)
            if group.spec.records_routes and sample.num_trained and sample.routes is None:
                raise PawlError(f"Sample {sample.id} came without its routes, which model.router_replay needs.")
            group.samples[index] = sample
            self._samples_due[group.entry] -= 1
            if len(group.samples) == group.size or sample.episode:  # An episode may have cost hours.
                self._write(group)
            elif self._resumes:
                self._unwritten.add(group)

    def _show_progress(self) -> None:
        """Count the samples of the oldest job, which is the one that the run is waiting for."""
        if self._writes and (entry := next(iter(self._samples_due), None)):
            SAMPLED.set(self._sizes[entry] - self._samples_due[entry], self._sizes[entry])

    def _write_parts(self) -> None:
        began = time.monotonic()
        for group in list(self._unwritten):
            self._write(group)
        now = time.monotonic()
        self._parts_due_at = now + max(_SECONDS_BETWEEN_PARTS, _PAUSE_PER_SECOND_WRITTEN * (now - began))

    def _write(self, group: _OpenGroup) -> None:
        self._unwritten.discard(group)
        if self._writes:
            samples = tuple(group.samples[index] for index in sorted(group.samples))
            self._journal.write_group(group.entry, Group(group.prompt, samples))

    def _stored(self, entry: str, prompt: Prompt) -> dict[int, Sample]:
        """Return a prompt's journalled samples by index, omitting failed episodes, whose cause may have been fixed."""
        samples = self._journal.samples_so_far(entry, prompt.draw)
        return {int(x.id.rpartition("-")[2]): x for x in samples if not x.grade.error}
