"""Decides which draws of the training rows each round of an on-policy run samples."""

from collections.abc import Mapping, Sequence

from pawl.components.core.handles import Batch, Metrics, Progress
from pawl.components.metrics.pass_rate import pass_rate
from pawl.components.metrics.sample_scores import correct_components
from pawl.components.metrics.summary import prefixed
from pawl.components.rollout.curriculum import Choice, PassHistory, Standing, choose
from pawl.components.storage.journal import Journal
from pawl.components.storage.pass_rates import StepPassRates
from pawl.infra.driver.context import RunContext
from pawl.infra.pools.run_pools import Pools


class PromptDraws:
    """The draws of a run's rounds: consecutive ones, or those that its curriculum chooses."""

    def __init__(self, context: RunContext, pools: Pools) -> None:
        self._context, self._pools, self._log = context, pools, context.directory.pass_rates
        self._recipe, self._rows = context.recipe, context.inputs.train
        self._history: PassHistory | None = None
        self._read_through = 0

    def next(self, progress: Progress) -> Sequence[int]:
        """Return the draws of the round that begins at `progress`."""
        if self._recipe.rollout.curriculum is None:
            return self._context.inputs.next_draws(progress)
        return self._choose(progress).draws

    def ahead(self, progress: Progress) -> list[Sequence[int]]:
        """Return the later rounds that may begin now. Each step uses at least one, so none gets too old."""
        rounds, steps_left = [self.next(progress)], self._context.inputs.total_steps(progress) - progress.step - 1
        for later in range(1, min(self._recipe.rollout.max_age, steps_left) + 1):
            rounds.append(self.next(Progress(progress.step + later, rounds[-1][-1] + 1)))
        return rounds[1:]

    def record(self, progress: Progress, rounds: Sequence[Batch]) -> None:
        """Store the pass rates of the graded rounds of the step after `progress`."""
        settings, step, seed = self._recipe.rollout.curriculum, progress.step + 1, self._recipe.shuffle_seed
        assert settings is not None
        correct = correct_components(self._recipe)
        rates = self._pools.grader.offload(_pass_rates, self._context.journal, rounds, correct, settings.pass_reward)
        starts = [progress.cursor, *(batch.group_ids[-1] + 1 for batch in rounds[:-1])]
        choices = [self._choose(Progress(progress.step, start)) for start in starts]
        counts = {name: sum(vars(choice)[name] for choice in choices) for name in ("new", "skipped", "set_aside")}
        by_row = [(self._rows.position(draw, seed), rate) for draw, rate in rates.items()]
        self._log.write(step, StepPassRates(self._rows.identity, by_row, prefixed("train/curriculum", counts)))
        if step <= self._read_through:  # A repair has taken the run back.
            self._history = None

    def metrics(self, step: int) -> Metrics:
        return self._log.read(step).metrics if self._has_record(step) else {}

    def _choose(self, progress: Progress) -> Choice:
        recipe, count = self._recipe, self._recipe.rows_per_step
        assert recipe.rollout.curriculum is not None
        # An asynchronous round is chosen `max_age` steps early, when later pass rates do not exist yet.
        known_through = progress.step - recipe.rollout.max_age
        history = self._history_through(known_through, recipe.rollout.curriculum.memory)

        def standing_of(draw: int) -> Standing | None:
            return history.standing(self._rows.position(draw, recipe.shuffle_seed), known_through)

        one_pass = range(progress.cursor, progress.cursor + max(len(self._rows), count))
        return choose(one_pass, count, standing_of, progress.step + 1, recipe.seed, recipe.rollout.curriculum)

    def _history_through(self, last_step: int, memory: float) -> PassHistory:
        if self._history is None:
            self._history, self._read_through = PassHistory(memory), 0
        for step in range(self._read_through + 1, last_step + 1):
            # A fork may have inherited steps that had other rows.
            if self._has_record(step) and (record := self._log.read(step)).rows == self._rows.identity:
                self._history.add(step, record.pass_rates)
            self._read_through = step
        return self._history

    def _has_record(self, step: int) -> bool:
        return step > 0 and self._context.recipe_at(step).rollout.curriculum is not None


def _pass_rates(
    journal: Journal, rounds: Sequence[Batch], correct: Mapping[str, str], pass_reward: float | None
) -> dict[int, float]:
    groups = (group for batch in rounds for group in journal.read(batch, with_routes=False))
    return {group.id: rate for group in groups if (rate := pass_rate(group, correct, pass_reward)) is not None}
