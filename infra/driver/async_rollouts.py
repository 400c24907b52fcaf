"""Asynchronous RL: rounds of prompts that are sampled and graded before the step that will train on them."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

from pawl.components.core.handles import Batch
from pawl.components.rewards.failures import GradingCounts
from pawl.components.storage.journal import AHEAD
from pawl.infra.driver.context import RunContext
from pawl.infra.pools.run_pools import Pools
from pawl.infra.workers.engine import RolloutJob


@dataclass(frozen=True)
class _Round:
    samples_entry: str
    grades_entry: str
    sampled: Future[None]
    graded: Future[list[GradingCounts]]


class AsyncRollouts:
    """The rounds in progress. Steps take them in the order of their prompts, so no slow sample is ever skipped."""

    def __init__(self, context: RunContext, pools: Pools) -> None:
        self._inputs, self._journal, self._pools = context.inputs, context.journal, pools
        self._model = context.model_hash, context.recipe.model.precision
        self._rounds: dict[Sequence[int], _Round] = {}
        self._taken: dict[tuple[str, ...], _Round] = {}  # Keyed by the entries of the batch that took the samples.
        self._threads = ThreadPoolExecutor(context.recipe.rollout.max_age + 1, "pawl-ahead")

    def begin(self, rounds: Sequence[Sequence[int]]) -> None:
        """Start sampling and grading the rounds that have not begun yet, with the engines' present weights."""
        journal, spec = self._journal, self._inputs.rollout_spec()
        for draws in [draws for draws in rounds if draws not in self._rounds]:
            samples = journal.entry(AHEAD, f"generate-{draws[0]}", self._model, self._inputs.draws_key(draws), spec)
            grades = journal.entry(AHEAD, f"score-{draws[0]}", samples, self._inputs.reward_key)
            if journal.result(samples) is None:
                sampled = self._pools.sampler.submit(RolloutJob(samples, draws, spec))
            else:
                sampled = Future()
                sampled.set_result(None)
            graded = self._threads.submit(self._grade, Batch(AHEAD, draws, (samples,)), grades, sampled)
            self._rounds[draws] = _Round(samples, grades, sampled, graded)

    def take_samples(self, batch: Batch, draws: Sequence[int]) -> None:
        """Wait until a round is sampled, and link its groups into the batch's journal entry."""
        taken = self._taken[batch.entries] = self._rounds[draws]
        self._pools.context.wait_for([taken.sampled])
        self._pools.grader.offload(self._journal.take_over, taken.samples_entry, batch.entries[0], batch.group_ids)

    def take_grades(self, batch: Batch, entry: str) -> list[GradingCounts] | None:
        """Wait until the batch's round is graded, and link its grades into `entry`.

        Returns None unless `take_samples` has just filled the batch, since samples from before a restart may differ.
        """
        if (taken := self._taken.pop(batch.entries, None)) is None:
            return None
        self._pools.context.wait_for([taken.graded])
        self._pools.grader.offload(self._journal.take_over, taken.grades_entry, entry, batch.group_ids)
        return taken.graded.result()

    def forget_before(self, cursor: int) -> None:
        """Delete the rounds that have been trained on. After a restart, their grading may have to finish first."""
        for draws in [draws for draws in self._rounds if draws[0] < cursor]:
            self._pools.context.wait_for([self._rounds.pop(draws).graded])
        self._pools.grader.offload(self._journal.forget_ahead, cursor)

    def reset(self) -> None:
        """Wait for grading to end and drop all rounds. Call it after `Sampler.reset`. The journal keeps their work."""
        while wait([each.graded for each in self._rounds.values()], 0.1).not_done:
            self._pools.context.stop.check()
        self._rounds, self._taken = {}, {}

    def _grade(self, batch: Batch, entry: str, sampled: Future[None]) -> list[GradingCounts]:
        sampled.result()
        if self._journal.result(entry) is not None:
            return []
        outcomes = self._pools.grade(entry, batch)
        if not any(outcome.first_error for outcome in outcomes):  # A restart retries errors, which may then be fixed.
            self._journal.finish(batch.entries[0], batch)
            self._journal.finish(entry, batch)
        return outcomes
