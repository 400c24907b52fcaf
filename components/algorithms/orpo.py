"""Odds ratio preference optimisation: imitate each row's chosen answer, and raise its odds over the rejected one's."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from pawl.components.config.algorithm_spec import AlgorithmSpec
from pawl.components.config.algorithms import AlgorithmSettings
from pawl.components.config.schema import Recipe
from pawl.components.config.section import key
from pawl.components.records import IN_PROMPT, Group, Sample

_METRICS = "rewards_margin logprobs_chosen_mean logprobs_rejected_mean log_odds_ratio"


@dataclass(frozen=True, kw_only=True)
class OrpoSettings(AlgorithmSettings):
    spec = AlgorithmSpec(row_kind="pair", presets={"orpo": {"train.batch_size": 32}}, metrics=_METRICS)

    type: str = key("orpo", "Imitate the chosen answer and raise its odds, with no reference model.")
    beta: float = key(0.1, "The weight of the odds-ratio loss, which is the paper's lambda.", ge=0)
    sft_on_prompt: bool = key(True, "The likelihood loss covers a prompt without images too, as in TRL.")

    def build(self, recipe: Recipe) -> Any:
        from pawl.components.algorithms.base import Algorithm
        from pawl.components.losses.reference_free import OrpoLoss

        return Algorithm(
            OrpoLoss(self.beta),
            prepare=partial(_rank_and_mark_prompt, self.sft_on_prompt),
            prepared_with=(self.sft_on_prompt,),
            loss_terms={"sft_loss": 1.0, "preference_loss": self.beta},
        )


def _rank_and_mark_prompt(sft_on_prompt: bool, group: Group, pad_token_id: int | None) -> Group:
    """Rank a pair, and add the chosen sample's prompt to its trained tokens if the likelihood loss is to cover it."""
    from pawl.components.algorithms.base import rank_pair

    def marked(sample: Sample, trains_prompt: bool) -> Sample:
        in_prompt = np.zeros_like(sample.loss_mask)
        in_prompt[1 : sample.loss_mask.argmax()] = trains_prompt  # Nothing predicts the first token.
        return replace(
            sample, loss_mask=sample.loss_mask | in_prompt, columns={IN_PROMPT: in_prompt.astype(np.float32)}
        )

    chosen, rejected = rank_pair(group, pad_token_id).samples
    # The tokens that stand for an image are not text to predict.
    return replace(group, samples=(marked(chosen, sft_on_prompt and not chosen.media), marked(rejected, False)))
