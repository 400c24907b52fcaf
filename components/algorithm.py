"""An algorithm is the set of parts that a step flow is given."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch

from pawl.components.advantages.estimate import Estimate, estimate
from pawl.components.distillation.lent import LentTeacher
from pawl.components.losses.base import Loss
from pawl.components.losses.clipped import ClippedLoss
from pawl.components.losses.likelihood import LikelihoodLoss
from pawl.components.losses.preference import DpoLoss, RewardModelLoss
from pawl.components.losses.top_k import TopKLoss
from pawl.components.losses.value import JointLoss, ValueLoss
from pawl.components.losses.xtoken import XTokenLoss
from pawl.components.recipe.algorithms import (
    CriticFreeSettings,
    DistillationSettings,
    DpoSettings,
    OffPolicyDistillationSettings,
    OpdSettings,
    PpoSettings,
    RewardModelSettings,
    SftSettings,
    XTokenSettings,
)
from pawl.components.recipe.data_rules import most_sampled_tokens
from pawl.components.recipe.schema import Recipe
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


@dataclass(frozen=True)
class Algorithm:
    loss: Loss
    queries: dict[str, LogprobQuery] = field(default_factory=dict)  # By the column that each fills.
    sampling: Sampling = field(default_factory=Sampling)  # The distribution that the loss is about.
    estimator: Callable[[Sequence[Sample], torch.device], Estimate] | None = None
    value_loss: ValueLoss | None = None
    prepare: Callable[[Group, int | None], Group] = lambda group, pad_token_id: group  # For an example as it is loaded.

    @property
    def models(self) -> set[ModelRole]:
        return {query.model for query in self.queries.values()}

    def loss_of(self, roles: Collection[Role]) -> Loss:
        if self.value_loss is None or "critic" not in roles:
            return self.loss
        return JointLoss(self.loss, self.value_loss) if "policy" in roles else self.value_loss


def build_algorithm(recipe: Recipe, lent: Sequence[LentTeacher] = ()) -> Algorithm:
    """`lent` is for a trainer that is to compute X-Token's loss."""
    match settings := recipe.algorithm:
        case SftSettings():
            return Algorithm(LikelihoodLoss(settings.loss.function))
        case DpoSettings():
            queries = {REFERENCE_LOGPROBS: LogprobQuery("reference", Sampling())}
            return Algorithm(DpoLoss(settings), queries, prepare=_ranked)
        case RewardModelSettings():
            return Algorithm(RewardModelLoss(settings.loss.function), prepare=_scored_at_the_end)
        case OffPolicyDistillationSettings():
            return Algorithm(TopKLoss(settings.divergence, LikelihoodLoss(), settings.ce_coef, reports_ce=True))
        case XTokenSettings():
            return Algorithm(XTokenLoss(settings, len(recipe.teachers), lent))
    in_loss, rollout, critic = settings.kl.applied_to == "loss", recipe.rollout, recipe.critic
    loss = ClippedLoss(settings.loss, settings.kl_coef * in_loss, settings.kl, most_sampled_tokens(recipe))
    return Algorithm(
        TopKLoss(settings.divergence, loss) if isinstance(settings, DistillationSettings) else loss,
        _on_policy_queries(settings, recipe),
        rollout.sampling,
        partial(estimate, settings, most_sampled_tokens(recipe)),
        ValueLoss(critic.loss_coef, critic.clip) if critic else None,
    )


def _on_policy_queries(settings: CriticFreeSettings | PpoSettings, recipe: Recipe) -> dict[str, LogprobQuery]:
    sampling, whole, queries = recipe.rollout.sampling, Sampling(recipe.rollout.temperature), {}
    # With one update per rollout the old policy is the one being trained, and its pass would repeat that work.
    if recipe.updates_per_step > 1 or settings.shaping.max_prob_error:
        queries[OLD_LOGPROBS] = LogprobQuery("policy", sampling)
    if settings.kl_coef:
        queries[REFERENCE_LOGPROBS] = LogprobQuery("reference", whole)
    if isinstance(settings, OpdSettings) or (settings.kl_coef and settings.kl.applied_to != "loss"):
        queries[UNFILTERED_OLD_LOGPROBS if sampling.filters else OLD_LOGPROBS] = LogprobQuery("policy", whole)
    if recipe.critic:
        queries[VALUES] = LogprobQuery("critic", whole, "values")
    return queries


def _ranked(group: Group, pad_token_id: int | None) -> Group:
    chosen, rejected = group.samples
    return replace(group, samples=(replace(chosen, grade=Grade(1.0)), rejected))


def _scored_at_the_end(group: Group, pad_token_id: int | None) -> Group:
    """A value is read before its token, so one more token, which the model never sees, marks the end.

    As in transformers, the end is the last token that is not the padding token.
    """

    def marked(sample: Sample) -> Sample:
        end = np.flatnonzero(sample.token_ids != pad_token_id)[-1] + 1
        return replace(sample, token_ids=np.pad(sample.token_ids[:end], (0, 1)), loss_mask=np.arange(end + 1) == end)

    return replace(group, samples=tuple(map(marked, _ranked(group, pad_token_id).samples)))
