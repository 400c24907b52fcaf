"""X-Token: distillation on a dataset from one or more teachers, with any tokenizers."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from pawl.components.config.algorithm_spec import SUPERVISED_PRESET, AlgorithmSpec
from pawl.components.config.algorithms import OfflineTeacherSettings
from pawl.components.config.derived import teacher_key
from pawl.components.config.schema import Recipe
from pawl.components.config.section import IdleKeys, key
from pawl.components.config.teachers import XTokenDivergenceSettings

_PRESETS = {"xtoken": SUPERVISED_PRESET | {"algorithm.ce_coef": 1.0}}
_WHOLE_KL = "with combine mean_logits, which takes the whole KL"


@dataclass(frozen=True, kw_only=True)
class XTokenSettings(OfflineTeacherSettings):
    spec = AlgorithmSpec(row_kind="demonstration", teacher_output="hidden_states", presets=_PRESETS)

    type: str = key("xtoken", "Match all the teachers on a dataset, with any tokenizers.")
    divergence: XTokenDivergenceSettings = key(XTokenDivergenceSettings, "How student and teacher are compared.")
    alignment: Literal["bytes", "nemo"] = key("bytes", "Cut where both tokenizers do, or match tokens as NeMo RL does.")
    exact_chunks_only: bool = key(False, "Leave out chunks whose two sides spell different text.")
    balance: bool = key(False, "Scale each sample's divergence to the size of its cross-entropy.")
    combine: Literal["sum", "mean_logits", "best"] = key(
        "sum", "Sum the teachers' terms, average their logits, or pick each sample's lowest cross-entropy."
    )
    weigh_by: Literal["ce", "entropy", "max_prob"] | None = key(
        None, "Replace `weight` by a softmax over each teacher's confidence in the sample."
    )
    sharpness: float = key(1.0, "The factor on the confidences in that softmax.", gt=0)
    scale_by_vocabulary: bool = key(False, "Scale a teacher's term by its log vocabulary size over the smallest.")

    def build(self, recipe: Recipe) -> Any:
        from pawl.components.algorithms.base import Algorithm
        from pawl.components.distillation.xtoken import TeacherMix, XTokenLoss

        mix = TeacherMix(self.combine, self.weigh_by, self.sharpness, self.scale_by_vocabulary)
        make_loss = partial(XTokenLoss, self.divergence, mix, self.ce_coef, self.balance, len(recipe.teachers))
        return Algorithm(make_loss(), loss_with_heads=make_loss)

    def validate(self, recipe: Recipe) -> Iterator[str]:
        for index, teacher in enumerate(recipe.teachers):
            name = teacher_key(recipe, index)
            if teacher.weight != 1 and self.balance and len(recipe.teachers) == 1:
                yield f"{name}.weight has no effect on a lone teacher with balance"
            elif teacher.weight != 1 and (self.weigh_by or self.combine == "best"):
                yield f"{name}.weight has no effect where the samples decide the teachers' weights"
            if teacher.method and self.combine == "mean_logits":
                yield f"{name}.method has no effect {_WHOLE_KL}"
        if self.combine == "mean_logits" and any(teacher.projection for teacher in recipe.teachers):
            yield "algorithm.combine mean_logits needs teachers with the student's tokenizer, and so no projection"

    def idle_keys(self, recipe: Recipe) -> Iterator[IdleKeys]:
        projected = {x.method or self.divergence.method for x in recipe.teachers if x.projection is not None}
        direct = {x.method or self.divergence.method for x in recipe.teachers if x.projection is None}
        uses_top_k, is_gold = "projected" in projected or direct - {"boundary"}, projected & {"gold", "gold_relaxed"}
        yield not uses_top_k, "algorithm.divergence.", "vocab_top_k", "with this method"
        yield not is_gold, "algorithm.divergence.", "uncommon_top_k", "without a gold method and a projection"
        yield self.combine == "mean_logits", "algorithm.divergence.", "method", _WHOLE_KL
        yield not projected, "algorithm.", "alignment exact_chunks_only", "without a projection"
        yield len(recipe.teachers) == 1, "algorithm.", "combine weigh_by scale_by_vocabulary", "with one teacher"
        yield self.combine != "sum", "algorithm.", "weigh_by scale_by_vocabulary", "unless combine is sum"
        yield not self.weigh_by, "algorithm.", "sharpness", "without weigh_by"
