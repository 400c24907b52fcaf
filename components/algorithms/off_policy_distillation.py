"""Distillation that matches the teacher's top k on a dataset."""

from dataclasses import dataclass
from typing import Any

from pawl.components.config.algorithm_spec import SUPERVISED_PRESET, AlgorithmSpec
from pawl.components.config.algorithms import OfflineTeacherSettings
from pawl.components.config.schema import Recipe
from pawl.components.config.section import key
from pawl.components.config.teachers import TopKSettings

_PRESETS = {"off_policy_distillation": SUPERVISED_PRESET | {"algorithm.divergence.direction": "forward"}}


@dataclass(frozen=True, kw_only=True)
class OffPolicyDistillationSettings(OfflineTeacherSettings):
    spec = AlgorithmSpec(row_kind="demonstration", teacher_output="top_k", presets=_PRESETS)

    type: str = key("off_policy_distillation", "Match the teacher's top k on a dataset.")
    divergence: TopKSettings = key(TopKSettings, "How student and teacher are compared.")

    def build(self, recipe: Recipe) -> Any:
        from pawl.components.algorithms.base import Algorithm
        from pawl.components.losses.likelihood import LikelihoodLoss
        from pawl.components.losses.top_k import TopKLoss

        return Algorithm(TopKLoss(self.divergence, LikelihoodLoss(), self.ce_coef, reports_ce=True))
