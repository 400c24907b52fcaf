"""Kahneman-Tversky optimisation: learn from answers that are each labelled as desirable or undesirable."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from pawl.components.config.algorithm_spec import AlgorithmSpec
from pawl.components.config.algorithms import AlgorithmSettings
from pawl.components.config.schema import Recipe
from pawl.components.config.section import key

# The KTO paper's range for the desirable answers' total weight over the undesirable ones'.
_LOWEST_BALANCE, _HIGHEST_BALANCE = 1.0, 4 / 3
_SLACK = 1.05  # Data that is balanced but for a few rows needs no advice.
_METRICS = (
    "preference_loss accuracy kl rewards_margin rewards_desirable_mean rewards_undesirable_mean "
    "logprobs_desirable_mean logprobs_undesirable_mean"
)


@dataclass(frozen=True, kw_only=True)
class KtoSettings(AlgorithmSettings):
    spec = AlgorithmSpec(row_kind="labelled", presets={"kto": {"train.batch_size": 32}}, metrics=_METRICS)

    type: str = key("kto", "Learn from answers that are each labelled as desirable or undesirable.")
    beta: float = key(0.1, "The scale of an answer's log-ratio to the starting model.", gt=0)
    desirable_weight: float = key(1.0, "The weight of a desirable answer's loss.", ge=0)
    undesirable_weight: float = key(1.0, "The weight of an undesirable answer's loss.", ge=0)
    reference_point: Literal["kl", "zero"] = key(
        "kl", "Compare log-ratios with the KL on mismatched answers, or with 0 (unpaired APO-zero)."
    )

    def build(self, recipe: Recipe) -> Any:
        from pawl.components.algorithms.base import MISMATCH_QUERY, REFERENCE_QUERY, Algorithm
        from pawl.components.losses.unpaired import KtoLoss

        loss = KtoLoss(self.beta, self.desirable_weight, self.undesirable_weight)
        queries = REFERENCE_QUERY | MISMATCH_QUERY if self.reference_point == "kl" else REFERENCE_QUERY
        return Algorithm(loss, queries, prepared_with=(self.reference_point,), loss_terms={"preference_loss": 1.0})

    def validate(self, recipe: Recipe) -> Iterator[str]:
        if self.reference_point == "kl" and recipe.train.batch_size == 1:
            yield (
                "train.batch_size is 1, but KTO joins each prompt with the answer of another row of its step. "
                "Raise it, or set algorithm.reference_point=zero"
            )
        if not self.desirable_weight and not self.undesirable_weight:
            yield "algorithm.desirable_weight and undesirable_weight are both 0, which leaves nothing to learn"

    def advice(self, rows: Any) -> Iterator[str]:
        from pawl.components.data.labels import desirable_share

        share = desirable_share(rows)
        if share in (0, 1):
            yield f"Every training answer is {'desirable' if share else 'undesirable'}. KTO works best with both kinds."
            return
        odds, ours, theirs = share / (1 - share), self.desirable_weight, self.undesirable_weight
        if ours and theirs and not _LOWEST_BALANCE / _SLACK <= odds * ours / theirs <= _HIGHEST_BALANCE * _SLACK:
            yield (
                f"{100 * share:.3g}% of the training answers are desirable, so one kind outweighs the other. Set "
                f"either algorithm.desirable_weight to between {_LOWEST_BALANCE * theirs / odds:.3g} and "
                f"{_HIGHEST_BALANCE * theirs / odds:.3g}, or algorithm.undesirable_weight to between "
                f"{odds * ours / _HIGHEST_BALANCE:.3g} and {odds * ours / _LOWEST_BALANCE:.3g}."
            )
