"""Direct preference optimisation: prefer each row's chosen answer, relative to the starting model."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pawl.components.config.algorithm_spec import AlgorithmSpec
from pawl.components.config.algorithms import AlgorithmSettings, CustomLossSettings
from pawl.components.config.schema import Recipe
from pawl.components.config.section import IdleKeys, key


@dataclass(frozen=True, kw_only=True)
class DpoSettings(AlgorithmSettings):
    spec = AlgorithmSpec(row_kind="pair", presets={"dpo": {"train.batch_size": 32}})

    type: str = key("dpo", "Prefer each row's chosen answer to its rejected one.")
    beta: float = key(0.1, "The scale of the difference between the two answers' scores.", gt=0)
    length_normalised: bool = key(False, "Divide an answer's score by its number of tokens.")
    preference_coef: float = key(1.0, "The weight of the preference loss.", gt=0)
    sft_coef: float = key(0.0, "The weight of the chosen answer's negative logprob.", ge=0)
    sft_length_normalised: bool = key(False, "Divide that logprob by the answer's number of tokens.")
    loss: CustomLossSettings = key(CustomLossSettings, "By default the loss is the margin's negative log-sigmoid.")

    def build(self, recipe: Recipe) -> Any:
        from pawl.components.algorithms.base import REFERENCE_QUERY, Algorithm, rank_pair
        from pawl.components.losses.preference import DpoLoss

        loss = DpoLoss(
            beta=self.beta,
            length_normalised=self.length_normalised,
            preference_coef=self.preference_coef,
            sft_coef=self.sft_coef,
            sft_length_normalised=self.sft_length_normalised,
            function=self.loss.function,
        )
        return Algorithm(loss, REFERENCE_QUERY, prepare=rank_pair)

    def idle_keys(self, recipe: Recipe) -> Iterator[IdleKeys]:
        yield not self.sft_coef, "algorithm.", "sft_length_normalised", "while algorithm.sft_coef is 0"
