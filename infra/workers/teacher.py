"""One rank of a frozen teacher."""

from collections import Counter

from pawl.components.distillation.host import TeacherHost
from pawl.components.distillation.lent import FrozenHead
from pawl.components.handles import Batch
from pawl.components.records import samples_of
from pawl.infra.memory import if_out_of_memory
from pawl.infra.workers.compute import join_ranks, prepare_process
from pawl.infra.workers.setup import WorkerSetup

_TOKENS_AT_ONCE = 1 << 16  # Whose answers a rank holds before it writes them.
_ADVICE = "Give it devices of its own with resources.colocate=false, or divide it with its keys workers and shard."


@if_out_of_memory("loading a teacher", _ADVICE)
class TeacherWorker:
    def __init__(self, rank: int, size: int, setup: WorkerSetup, index: int) -> None:
        self._rank, self._size, directory = rank, size, setup.run_directory()
        self._journal, device = directory.journal, prepare_process(setup)
        if size > 1 and setup.recipe.teachers[index].shard:
            join_ranks(setup, rank, size)
        self._host = TeacherHost(setup.recipe, setup.model, setup.algorithm, index, device, directory.images, size)

    @if_out_of_memory("asking a teacher", f"Lower train.logprob_tokens. {_ADVICE}")
    def teach(self, entry: str, batch: Batch, held_out: bool) -> Counter[str]:
        """Returns counts of tokens, to be summed over the ranks."""
        self._host.counts.clear()
        waiting = list(reversed(batch.group_ids[self._rank :: self._size]))
        while self._host.anyone_has(bool(waiting)):
            groups, tokens = [], 0
            while waiting and tokens < _TOKENS_AT_ONCE:
                groups += self._journal.read(batch, [waiting.pop()])
                tokens += sum(len(sample.token_ids) for sample in samples_of(groups[-1:]))
            self._journal.write_annotations(entry, groups, self._host.annotate(groups, held_out))
        return self._host.counts

    @if_out_of_memory("loading a teacher", _ADVICE)
    def head(self) -> FrozenHead | None:
        """All ranks are called together, and the first gives it."""
        return self._host.head(is_wanted=self._rank == 0)

    def sleep(self) -> None:
        self._host.sleep()

    def wake(self) -> None:
        self._host.wake()
