"""PPO: policy gradients with advantages from a learnt critic."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pawl.components.config.algorithm_spec import AlgorithmSpec
from pawl.components.config.algorithms import CriticSettings, GaeSettings, OnPolicySettings
from pawl.components.config.schema import Recipe
from pawl.components.config.section import IdleKeys, key

_PRESET = {"algorithm.critic.optimizer.lr": 1e-5, "algorithm.kl.applied_to": "reward", "algorithm.kl.estimator": "k1"}


@dataclass(frozen=True, kw_only=True)
class PpoSettings(OnPolicySettings):
    spec = AlgorithmSpec(row_kind="prompt", needs_critic=True, presets={"ppo": _PRESET})

    type: str = key("ppo", "Policy gradients with GAE and a learnt critic.")
    advantage: GaeSettings = key(GaeSettings, "How rewards and values become advantages.")
    critic: CriticSettings = key(CriticSettings, "The model that estimates each token's value.")

    def build(self, recipe: Recipe) -> Any:
        from pawl.components.algorithms.base import policy_gradient

        return policy_gradient(recipe, self.advantage)

    def validate(self, recipe: Recipe) -> Iterator[str]:
        if recipe.train.steps and self.critic.warmup_steps >= recipe.train.steps:
            yield "algorithm.critic.warmup_steps leaves the policy none of train.steps"
        if self.critic.kind == "head" and self.critic.optimizer.name == "muon":
            yield "algorithm.critic.optimizer.name muon is for hidden layers, and a value head has none"

    def idle_keys(self, recipe: Recipe) -> Iterator[IdleKeys]:
        yield self.critic.kind == "head", "algorithm.critic.", "model workers", "with kind head"
        is_replaced = self.advantage.length_alpha and self.advantage.value_lam is not None
        yield is_replaced, "algorithm.advantage.", "lam", "beside length_alpha and value_lam"
