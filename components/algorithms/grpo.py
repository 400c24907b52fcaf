"""GRPO and its variants: policy gradients with advantages relative to the other samples of a prompt."""

from dataclasses import dataclass
from typing import Any

from pawl.components.config.algorithm_spec import AlgorithmSpec
from pawl.components.config.algorithms import CriticFreeSettings
from pawl.components.config.schema import Recipe
from pawl.components.config.section import key

# Each variant differs from GRPO only in these defaults. To add a variant, add its entry here.
_VARIANTS: dict[str, dict[str, Any]] = {
    "grpo": {},
    "gspo": {
        "algorithm.loss.ratio": "sequence",
        "algorithm.loss.average": "sequence",
        "algorithm.loss.clip_low": 3e-4,
        "algorithm.loss.clip_high": 4e-4,
    },
    "dapo": {
        "algorithm.advantage.baseline": "mean",
        "algorithm.loss.clip_high": 0.28,
        "algorithm.loss.dual_clip": 10.0,
        "algorithm.dynamic_sampling.max_rounds": 10,
    },
    "cispo": {"algorithm.loss.objective": "cispo", "algorithm.loss.clip_low": 1.0, "algorithm.loss.clip_high": 4.0},
    "gdpo": {"algorithm.advantage.baseline": "mean", "algorithm.advantage.per_component": True},
    "reinforce_plus_plus": {
        "algorithm.advantage.baseline": "mean",
        "algorithm.advantage.scale": "none",
        "algorithm.advantage.whiten": True,
    },
    "rloo": {
        "algorithm.advantage.scale": "none",
        "algorithm.loss.average": "fixed",
        "algorithm.kl.applied_to": "reward",
        "algorithm.kl.estimator": "k1",
    },
    "dr_grpo": {
        "algorithm.advantage.baseline": "mean",
        "algorithm.advantage.scale": "none",
        "algorithm.loss.average": "fixed",
    },
}


@dataclass(frozen=True, kw_only=True)
class GrpoSettings(CriticFreeSettings):
    spec = AlgorithmSpec(row_kind="prompt", presets=_VARIANTS, fork_group="policy_gradient")

    type: str = key("grpo", "Policy gradients with no critic. These types differ only in their defaults.")

    def build(self, recipe: Recipe) -> Any:
        from pawl.components.algorithms.base import policy_gradient

        return policy_gradient(recipe, self.advantage)
