"""Simple preference optimisation: give each row's chosen answer the higher mean logprob, by a margin."""

from dataclasses import dataclass
from typing import Any

from pawl.components.config.algorithm_spec import AlgorithmSpec
from pawl.components.config.algorithms import AlgorithmSettings
from pawl.components.config.schema import Recipe
from pawl.components.config.section import key

_METRICS = "rewards_margin logprobs_chosen_mean logprobs_rejected_mean"


@dataclass(frozen=True, kw_only=True)
class SimpoSettings(AlgorithmSettings):
    spec = AlgorithmSpec(row_kind="pair", presets={"simpo": {"train.batch_size": 32}}, metrics=_METRICS)

    type: str = key("simpo", "Prefer the chosen answer's mean logprob by a margin, with no reference model.")
    beta: float = key(0.1, "An answer's reward is this times its mean logprob. The paper uses 2 or more.", gt=0)
    gamma: float = key(0.5, "The margin by which the chosen answer's reward should lead.", ge=0)
    label_smoothing: float = key(0.0, "The probability that a pair's ranking is wrong.", ge=0, lt=0.5)
    alpha: float = key(0.0, "Unless 0, a reward is `beta (1 - p^-alpha) / alpha` (AlphaPO).")
    sft_coef: float = key(0.0, "The weight of the chosen answers' mean negative logprob (CPO-SimPO).", ge=0)

    def build(self, recipe: Recipe) -> Any:
        from pawl.components.algorithms.base import Algorithm, rank_pair
        from pawl.components.losses.reference_free import SimpoLoss

        loss = SimpoLoss(self.beta, self.gamma, self.label_smoothing, self.alpha, self.sft_coef)
        return Algorithm(loss, prepare=rank_pair, loss_terms={"preference_loss": 1.0, "sft_loss": self.sft_coef})
