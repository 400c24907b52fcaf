"""Asynchronous RL: rounds of prompts that are sampled and graded before the step that will train on them.

Steps take the rounds in the order of their draws, however long each needs, so no slow sample is ever passed over.
"""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

from pawl.components.environments.failures import Outcome
from pawl.components.handles import Batch
from pawl.components.inputs import Inputs
from pawl.components.storage.journal import AHEAD, Journal
from pawl.infra.pools import Pools
from pawl.infra.workers import bookkeeping
from pawl.infra.workers.engine import Order


@dataclass(frozen=True)
class _Round:
    samples: str  # Entries of the journal.
    grades: str
    sampled: Future[None]
    graded: Future[list[Outcome]]


class Lookahead:
    def __init__(self, inputs: Inputs, journal: Journal, pools: Pools, origin: str) -> None:
        self._inputs, self._journal, self._pools = inputs, journal, pools
        self._model = origin, inputs.recipe.model.precision
        self._rounds: dict[range, _Round] = {}
        self._taken: dict[tuple[str, ...], _Round] = {}  # By the entries of the step that has its samples.
        self._threads = ThreadPoolExecutor(inputs.recipe.rollout.max_age + 1, "pawl-ahead")

    def begin(self, rounds: Sequence[range]) -> None:
        """With the weights that the engines have now, unless a round has been begun before."""
        journal, spec = self._journal, self._inputs.rollout_spec()
        for draws in [draws for draws in rounds if draws not in self._rounds]:
            samples = journal.entry(AHEAD, f"generate-{draws.start}", self._model, self._inputs.draws_key(draws), spec)
            grades = journal.entry(AHEAD, f"score-{draws.start}", samples, self._inputs.reward_key)
            if journal.result(samples) is None:
                sampled = self._pools.sampler.order(Order(samples, draws, spec))
            else:
                sampled = Future()
                sampled.set_result(None)
            graded = self._threads.submit(self._grade, Batch(AHEAD, draws, (samples,)), grades, sampled)
            self._rounds[draws] = _Round(samples, grades, sampled, graded)

    def take_samples(self, batch: Batch, draws: range) -> None:
        """Waits for the round, and puts its groups into the batch's entry."""
        taken = self._taken[batch.entries] = self._rounds[draws]
        self._pools.site.wait_for([taken.sampled])
        self._take_over(taken.samples, batch.entries[0], batch)

    def take_grades(self, batch: Batch, entry: str) -> list[Outcome] | None:
        """None unless the batch has just been taken over. Samples from before a restart may be other ones."""
        if (taken := self._taken.pop(batch.entries, None)) is None:
            return None
        self._pools.site.wait_for([taken.graded])
        self._take_over(taken.grades, entry, batch)
        return taken.graded.result()

    def forget_before(self, cursor: int) -> None:
        """Rounds that have been trained on. One that was still graded after a restart must end first."""
        for draws in [draws for draws in self._rounds if draws.start < cursor]:
            self._pools.site.wait_for([self._rounds.pop(draws).graded])
        self._pools.graders.call_first(bookkeeping.forget_ahead, self._journal, cursor)

    def settle(self) -> None:
        """Before a new attempt, once sampling has ended. The journal keeps what has been finished."""
        while wait([each.graded for each in self._rounds.values()], 0.1).not_done:
            self._pools.site.stop.check()
        self._rounds, self._taken = {}, {}

    def _grade(self, batch: Batch, entry: str, sampled: Future[None]) -> list[Outcome]:
        sampled.result()
        if self._journal.result(entry) is not None:
            return []
        outcomes = self._pools.grade(entry, batch)
        if not any(outcome.first_error for outcome in outcomes):  # After a restart, the cause may have been mended.
            self._journal.finish(batch.entries[0], batch)
            self._journal.finish(entry, batch)
        return outcomes

    def _take_over(self, source: str, entry: str, batch: Batch) -> None:
        self._pools.graders.call_first(bookkeeping.take_over, self._journal, source, entry, batch.group_ids)
