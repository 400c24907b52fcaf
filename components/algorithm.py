"""An algorithm is the set of parts that the one step flow is given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from pawl.components.advantages import grpo_advantages
from pawl.components.losses.base import Loss
from pawl.components.losses.clipped import ClippedLoss
from pawl.components.recipe.algorithms import AdvantageSettings
from pawl.components.recipe.schema import Recipe
from pawl.components.records import OLD_LOGPROBS, REFERENCE_LOGPROBS, Sample, Sampling
from pawl.components.trainers.base import LogprobQuery, ModelRole

Estimator = Callable[[Sequence[Sample], torch.device], list[np.ndarray]]


@dataclass(frozen=True)
class Algorithm:
    queries: dict[str, LogprobQuery]  # By the column that each fills.
    estimator: Estimator  # Gives each sample its column of advantages.
    loss: Loss

    @property
    def models(self) -> set[ModelRole]:
        return {query.model for query in self.queries.values()}


def build_algorithm(recipe: Recipe) -> Algorithm:
    settings, rollout = recipe.algorithm, recipe.rollout
    queries = {}
    # With one update per rollout the old policy is the one being trained, and its pass would repeat that work.
    if recipe.updates_per_step > 1:
        queries[OLD_LOGPROBS] = LogprobQuery("policy", rollout.sampling)
    if settings.kl_coef:
        queries[REFERENCE_LOGPROBS] = LogprobQuery("reference", Sampling(rollout.temperature))
    loss = ClippedLoss(settings.loss, settings.kl_coef, settings.kl)
    return Algorithm(queries if recipe.mode == "train" else {}, partial(_group_relative, settings.advantage), loss)


def _group_relative(settings: AdvantageSettings, samples: Sequence[Sample], device: torch.device) -> list[np.ndarray]:
    counted = [sample for sample in samples if sample.weight]
    rewards = torch.tensor([sample.grade.reward for sample in counted], dtype=torch.float64, device=device)
    group_ids = torch.tensor([sample.group_id for sample in counted], device=device)
    values = grpo_advantages(rewards, group_ids, settings).advantages.tolist()
    by_id = {sample.id: value for sample, value in zip(counted, values, strict=True)}
    return [sample.spread(by_id.get(sample.id, 0.0)) for sample in samples]
