"""On-policy distillation that matches the teacher's top k on the student's own samples."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from pawl.components.config.algorithm_spec import ON_POLICY_TEACHER_PRESET, AlgorithmSpec
from pawl.components.config.algorithms import OnPolicyTeacherSettings
from pawl.components.config.schema import Recipe
from pawl.components.config.section import key
from pawl.components.config.teachers import TopKSettings

_PRESETS = {"distillation": ON_POLICY_TEACHER_PRESET}


@dataclass(frozen=True, kw_only=True)
class DistillationSettings(OnPolicyTeacherSettings):
    spec = AlgorithmSpec(row_kind="prompt", teacher_output="top_k", presets=_PRESETS, fork_group="policy_gradient")

    type: str = key("distillation", "Match the teacher's top k on the student's own samples.")
    divergence: TopKSettings = key(TopKSettings, "How student and teacher are compared.")

    def build(self, recipe: Recipe) -> Any:
        from pawl.components.algorithms.base import policy_gradient
        from pawl.components.losses.top_k import TopKLoss

        algorithm = policy_gradient(recipe, self.advantage, reward_coef=self.reward_coef)
        return algorithm.with_loss(partial(TopKLoss, self.divergence))
