"""Supervised fine-tuning: imitate the assistant's turns in a dataset."""

from dataclasses import dataclass
from typing import Any, Literal

from pawl.components.config.algorithm_spec import SUPERVISED_PRESET, AlgorithmSpec
from pawl.components.config.algorithms import AlgorithmSettings, CustomLossSettings
from pawl.components.config.schema import Recipe
from pawl.components.config.section import key


@dataclass(frozen=True, kw_only=True)
class SftSettings(AlgorithmSettings):
    spec = AlgorithmSpec(row_kind="demonstration", presets={"sft": SUPERVISED_PRESET})

    type: str = key("sft", "Imitate the assistant's turns.")
    turns: Literal["all", "last"] = key("all", "The assistant turns to train on.")
    loss: CustomLossSettings = key(CustomLossSettings, "By default the loss is the mean negative logprob.")

    def build(self, recipe: Recipe) -> Any:
        from pawl.components.algorithms.base import Algorithm
        from pawl.components.losses.likelihood import LikelihoodLoss

        return Algorithm(LikelihoodLoss(self.loss.function))
