"""Reward modelling: learn a score that is higher for each row's chosen answer."""

from dataclasses import dataclass
from typing import Any

from pawl.components.config.algorithm_spec import AlgorithmSpec
from pawl.components.config.algorithms import AlgorithmSettings, CustomLossSettings
from pawl.components.config.schema import Recipe
from pawl.components.config.section import key

_PRESET = {"train.batch_size": 32, "train.optimizer.lr": 1e-5}


@dataclass(frozen=True, kw_only=True)
class RewardModelSettings(AlgorithmSettings):
    spec = AlgorithmSpec(row_kind="pair", model_head="score", presets={"reward_model": _PRESET})

    type: str = key("reward_model", "Learn a score that is higher for each row's chosen answer.")
    loss: CustomLossSettings = key(CustomLossSettings, "By default the loss is the margin's negative log-sigmoid.")

    def build(self, recipe: Recipe) -> Any:
        from pawl.components.algorithms.base import Algorithm, score_pair_at_the_end
        from pawl.components.losses.preference import RewardModelLoss

        return Algorithm(RewardModelLoss(self.loss.function), prepare=score_pair_at_the_end)
