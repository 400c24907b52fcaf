"""Two small algorithms, written as a newcomer would write them. Only the tests register them."""

from dataclasses import dataclass

from pawl.components.config.algorithm_spec import AlgorithmSpec
from pawl.components.config.algorithms import AlgorithmSettings, CriticFreeSettings
from pawl.components.config.section import key


@dataclass(frozen=True, kw_only=True)
class SimpoSettings(AlgorithmSettings):
    spec = AlgorithmSpec(row_kind="pair", presets={"toy_simpo": {"train.batch_size": 32}})

    type: str = key("toy_simpo", "Prefer the chosen answer by a margin, with no reference model.")
    beta: float = key(2.0, "The scale of an answer's mean logprob.", gt=0)
    margin: float = key(1.0, "The lead that the chosen answer should have.", ge=0)

    def build(self, recipe):
        from torch.nn.functional import logsigmoid

        from pawl.components.algorithms.base import Algorithm, rank_pair
        from pawl.components.losses.base import LossOutput
        from pawl.components.losses.preference import PairLoss, Pairs

        beta, margin = self.beta, self.margin

        class SimpoLoss(PairLoss):
            outputs = frozenset(["logprobs"])

            def __call__(self, outputs, batch, totals):
                pairs = Pairs(batch)
                scores = beta * batch.sample_sum(outputs["logprobs"].double()) / batch.lengths.clamp(min=1)
                lead = scores[pairs.chosen] - scores[pairs.rejected]
                loss = pairs.mean(-logsigmoid(lead - margin)).total / (totals["pairs"] or 1.0)
                return LossOutput(loss, {"accuracy": pairs.mean(lead > 0)})

        return Algorithm(SimpoLoss(), prepare=rank_pair)

    def validate(self, recipe):
        if self.margin > 10 * self.beta:
            yield "algorithm.margin is out of reach: keep it below 10 times algorithm.beta"


@dataclass(frozen=True, kw_only=True)
class RankSettings(CriticFreeSettings):
    spec = AlgorithmSpec(row_kind="prompt", fork_group="policy_gradient")

    type: str = key("toy_rank", "The advantage is a sample's wins less its losses within its group.")

    def build(self, recipe):
        from pawl.components.algorithms.base import policy_gradient

        return policy_gradient(recipe, self.advantage, per_sample=rank_advantages)


def rank_advantages(batch):
    same_group = batch.group_ids[:, None] == batch.group_ids
    wins = (batch.rewards[:, None] - batch.rewards).sign() * same_group
    return wins.sum(1) / same_group.sum(1)
