"""`Algorithm`, the parts that a training step needs, and helpers for an algorithm's `build`. Imports torch."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from pawl.components.advantages.estimate import Estimator
from pawl.components.config.algorithms import AdvantageSettings, GaeSettings
from pawl.components.config.derived import balances_experts, most_sampled_tokens
from pawl.components.config.schema import Recipe
from pawl.components.distillation.teacher_head import TeacherHead
from pawl.components.losses.balancing import BalancingLoss
from pawl.components.losses.base import Loss, SummedLoss
from pawl.components.losses.clipped import ClippedLoss
from pawl.components.losses.tally import Tally
from pawl.components.losses.unpaired import with_margin
from pawl.components.losses.value import ValueLoss
from pawl.components.records import (
    OLD_LOGPROBS,
    REFERENCE_LOGPROBS,
    UNFILTERED_OLD_LOGPROBS,
    VALUES,
    Grade,
    Group,
    Role,
    Sample,
    Sampling,
)
from pawl.components.trainers.base import LogprobQuery, ModelRole

# The `queries` of an offline algorithm that needs the starting model's logprobs.
REFERENCE_QUERY = {REFERENCE_LOGPROBS: LogprobQuery("reference", Sampling())}
# With this query, each offline row's prompt is also joined with another row's answers, which the policy then scores.
MISMATCH_QUERY = {OLD_LOGPROBS: LogprobQuery("policy", Sampling(), of_mismatches=True)}


@dataclass(frozen=True)
class Algorithm:
    """The parts of a training step that differ between algorithms."""

    loss: Loss
    queries: Mapping[str, LogprobQuery] = field(default_factory=dict)  # Passes before training, by the column filled.
    sampling: Sampling = field(default_factory=Sampling)  # The temperature and filters of the loss's logprobs.
    estimator: Estimator | None = None
    value_loss: ValueLoss | None = None
    prepare: Callable[[Group, int | None], Group] = lambda group, pad_token_id: group  # Applied to each offline row.
    first_update_loss: Loss | None = None  # Replaces `loss` in a step's first update of the policy.
    loss_with_heads: Callable[[Sequence[TeacherHead]], Loss] | None = None  # For `spec.needs_teacher_heads`.
    auxiliary: tuple[Loss, ...] = ()  # The model's own losses, added to the policy's in training but not in validation.
    prepared_with: tuple[object, ...] = ()  # The settings that decide an offline row's samples. They name its entry.
    # For a loss whose `counts` are more than one divisor: the metrics that it is the sum of, with their weights.
    loss_terms: Mapping[str, float] = field(default_factory=dict)

    @property
    def needs_mismatches(self) -> bool:
        return any(query.of_mismatches for query in self.queries.values())

    def held_out_metrics(self, tally: Tally, count: float) -> dict[str, float]:
        """Return the loss and metrics of rows that were tallied with divisors of 1. `count` is their summed counts."""
        metrics = with_margin(tally.metrics())
        terms = [weight * metrics[name] for name, weight in self.loss_terms.items()]
        return metrics | {"loss": sum(terms) if terms else tally.loss / count}

    @property
    def models(self) -> set[ModelRole]:
        return {query.model for query in self.queries.values()}

    def loss_of(self, roles: Collection[Role]) -> Loss:
        """Return the loss of an update that trains the policy, the critic or both."""
        critic = [self.value_loss] if self.value_loss and "critic" in roles else []
        parts = critic if critic and "policy" not in roles else [self.loss, *self.auxiliary, *critic]
        return SummedLoss(tuple(parts)) if len(parts) > 1 else parts[0]

    def with_loss(self, change: Callable[[Loss], Loss]) -> Self:
        """Return a copy whose policy loss, in every update, is `change(loss)`."""
        first = change(self.first_update_loss) if self.first_update_loss else None
        return replace(self, loss=change(self.loss), first_update_loss=first)


def build_algorithm(recipe: Recipe, heads: Sequence[TeacherHead] = (), is_first_update: bool = False) -> Algorithm:
    """Build the recipe's algorithm. A trainer passes the teachers' `heads` if the algorithm's spec asks for them."""
    algorithm: Algorithm = recipe.algorithm.build(recipe)
    if balances_experts(recipe):
        algorithm = replace(algorithm, auxiliary=(BalancingLoss(recipe.model.load_balancing_coef),))
    if algorithm.loss_with_heads:
        return replace(algorithm, loss=algorithm.loss_with_heads(heads))
    if is_first_update and algorithm.first_update_loss:
        return replace(algorithm, loss=algorithm.first_update_loss)
    return algorithm


def policy_gradient(recipe: Recipe, advantage: AdvantageSettings | GaeSettings, **options: Any) -> Algorithm:
    """Build an on-policy algorithm with the clipped loss. `options` are further fields of `Estimator`."""
    settings, critic, limit = recipe.on_policy, recipe.critic, most_sampled_tokens(recipe)
    assert settings is not None
    estimator = Estimator(advantage, settings.shaping, settings.kl_coef, settings.kl, limit, **options)
    kl_in_loss = settings.kl_coef if settings.kl.applied_to == "loss" else 0.0
    loss = ClippedLoss(settings.loss, kl_in_loss, settings.kl, limit)

    sampling, unfiltered, queries = recipe.rollout.sampling, Sampling(recipe.rollout.temperature), {}
    # With one update per rollout the old policy is the one being trained, and its pass would repeat that work.
    if recipe.updates_per_step > 1 or settings.shaping.max_prob_error:
        queries[OLD_LOGPROBS] = LogprobQuery("policy", sampling)
    if settings.kl_coef:
        queries[REFERENCE_LOGPROBS] = LogprobQuery("reference", unfiltered)
    if estimator.adds_teacher_gap or (settings.kl_coef and not kl_in_loss):
        queries[UNFILTERED_OLD_LOGPROBS if sampling.filters else OLD_LOGPROBS] = LogprobQuery("policy", unfiltered)
    if critic:
        queries[VALUES] = LogprobQuery("critic", unfiltered, "values")
    value_loss = ValueLoss(critic.loss_coef, critic.clip) if critic else None
    return Algorithm(loss, queries, sampling, estimator, value_loss, first_update_loss=replace(loss, is_on_policy=True))


def rank_pair(group: Group, pad_token_id: int | None) -> Group:
    """Give a pair's chosen sample reward 1, which is how `PairLoss` tells it from the rejected one."""
    chosen, rejected = group.samples
    return replace(group, samples=(replace(chosen, grade=Grade(1.0)), rejected))


def score_pair_at_the_end(group: Group, pad_token_id: int | None) -> Group:
    """Rank a pair, and give each sample one trained position, at which the score head reads the whole text.

    A value is read before its token, so a dummy token is appended, which the model never sees. As in transformers,
    the text ends at the last token that is not padding.
    """

    def marked(sample: Sample) -> Sample:
        end = np.flatnonzero(sample.token_ids != pad_token_id)[-1] + 1
        return replace(sample, token_ids=np.pad(sample.token_ids[:end], (0, 1)), loss_mask=np.arange(end + 1) == end)

    return replace(group, samples=tuple(map(marked, rank_pair(group, pad_token_id).samples)))
