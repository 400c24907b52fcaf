"""On-policy distillation by policy gradients, which works across tokenizers."""

from dataclasses import dataclass
from typing import Any

from pawl.components.config.algorithm_spec import ON_POLICY_TEACHER_PRESET, AlgorithmSpec
from pawl.components.config.algorithms import OnPolicyTeacherSettings
from pawl.components.config.schema import Recipe
from pawl.components.config.section import key

_PRESETS = {"opd": ON_POLICY_TEACHER_PRESET}


@dataclass(frozen=True, kw_only=True)
class OpdSettings(OnPolicyTeacherSettings):
    spec = AlgorithmSpec(row_kind="prompt", teacher_output="logprobs", presets=_PRESETS, fork_group="policy_gradient")

    type: str = key("opd", "The advantage is the teacher's logprob minus the student's, with any tokenizer.")

    def build(self, recipe: Recipe) -> Any:
        from pawl.components.algorithms.base import policy_gradient

        return policy_gradient(recipe, self.advantage, reward_coef=self.reward_coef, adds_teacher_gap=True)
