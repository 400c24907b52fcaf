"""The worker that runs one rank of a frozen teacher model."""

from collections import Counter

from pawl.components.core.handles import Batch
from pawl.components.distillation.host import TeacherHost
from pawl.components.distillation.teacher_head import FrozenHead
from pawl.components.records import samples_of
from pawl.infra.process.memory import if_out_of_memory
from pawl.infra.workers.compute import join_ranks, prepare_process
from pawl.infra.workers.setup import Turn, WorkerSetup

_TOKENS_AT_ONCE = 1 << 16  # A rank holds the outputs for about this many tokens before it writes them.
_ADVICE = "Give it separate devices with resources.colocate=false, or shard it with its keys workers and shard."


@if_out_of_memory("loading a teacher", _ADVICE)
class TeacherWorker:
    def __init__(self, rank: int, size: int, setup: WorkerSetup, index: int) -> None:
        self._rank, self._size, directory = rank, size, setup.run_directory()
        self._journal, device = directory.journal, prepare_process(setup)
        if size > 1 and setup.recipe.teachers[index].shard:
            join_ranks(setup, rank, size)
        teachers, cache = setup.algorithm.teachers, setup.algorithm.teacher_cache
        self._host = TeacherHost(setup.recipe, setup.model, teachers, cache, index, device, directory.images, size)

    @if_out_of_memory("asking a teacher", f"Lower train.logprob_tokens. {_ADVICE}")
    def annotate(self, entry: str, batch: Batch, held_out: bool) -> Counter[str]:
        """Write the teacher's outputs for this rank's groups, and return token counts to be summed over the ranks."""
        self._host.counts.clear()
        waiting = list(reversed(batch.group_ids[self._rank :: self._size]))
        while self._host.any_rank_has_work(bool(waiting)):
            groups, tokens = [], 0
            while waiting and tokens < _TOKENS_AT_ONCE:
                groups += self._journal.read(batch, [waiting.pop()], with_routes=False)
                tokens += sum(len(sample.token_ids) for sample in samples_of(groups[-1:]))
            self._journal.write_annotations(entry, groups, self._host.annotate(groups, held_out))
        return self._host.counts

    @if_out_of_memory("loading a teacher", _ADVICE)
    def head(self) -> FrozenHead | None:
        """Return the teacher's output layer on rank 0, and None elsewhere. All ranks must be called together."""
        return self._host.head(is_wanted=self._rank == 0)

    def take_turn(self, turn: Turn) -> None:
        (self._host.sleep if turn == "none" else self._host.wake)()
