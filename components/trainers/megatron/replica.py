"""The tensor-parallel ranks and the stages that hold one copy of the policy, as a model for the decoding loop."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor
from torch.nn.functional import pad

from pawl.components.models.attention import Attention, LayerRule
from pawl.components.models.distribution import draw
from pawl.components.models.division import joined, largest
from pawl.components.records import Sampling
from pawl.components.trainers.megatron.passes import ranks_in_step
from pawl.components.trainers.megatron.stage import Stage


class Replica:
    """Its ranks make the same calls. Before the last stage, features and logits have rows but no columns."""

    def __init__(self, stage: Stage) -> None:
        self._stage, self.device, self._in_step = stage, stage.device, ranks_in_step()
        self._ranks = parallel_state.get_model_parallel_group()

    def indices(self, values: np.ndarray | Sequence[int] | Sequence[Sequence[int]]) -> Tensor:
        return torch.as_tensor(values, dtype=torch.int64, device=self.device)

    def shifts(self, token_ids: np.ndarray) -> np.ndarray:
        return np.zeros_like(token_ids)

    def forward_row(self, token_ids: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        self._anyone_runs(True)
        return self._run(token_ids, positions, attention)

    @torch.no_grad()
    def serve_others(self) -> None:
        """Lend this replica's experts to the others, until they too have no more passes to make in this step."""
        while self._anyone_runs(False):
            self._run(self.indices([0]), self.indices([0]), _no_attention)

    def logits(self, features: Tensor) -> Tensor:
        stage, ranks = self._stage, self._stage.division.vocabulary
        if not stage.post_process:
            return features
        own = stage.logits(features)
        if ranks is None:
            return own
        parts = joined(pad(own, (0, -(-stage.vocab_size // ranks.size()) - own.shape[1])), ranks)
        return torch.cat(parts.chunk(ranks.size()), 1)[:, : stage.vocab_size]

    def draw(self, logits: Tensor, sampling: Sampling, uniforms: Tensor) -> tuple[Tensor, Tensor]:
        """One rank draws for all. If they rounded differently, they would disagree on when a sequence ends."""
        last, message = self._ranks.size() - 1, uniforms.new_empty(2, len(uniforms))
        if self._ranks.rank() == last:
            message[0], message[1] = draw(logits, sampling, uniforms)
        if last:
            dist.broadcast(message, group=self._ranks, group_src=last)
        return message[0].long(), message[1]

    def _anyone_runs(self, this_one: bool) -> bool:
        return this_one if self._in_step is None else bool(largest(self.indices([this_one]), self._in_step))

    def _run(self, token_ids: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        stage, config, stages, count = self._stage, self._stage.config, self._stage.pp_group, len(token_ids)
        if padding := -count % stage.division.multiple:
            token_ids, positions = (pad(x, (0, padding)) for x in (token_ids, positions))
            attention = partial(_without_padding, attention, count)
        if not stage.pre_process:
            own = len(token_ids) // (stage.tp_group.size() if config.sequence_parallel else 1)
            received = token_ids.new_empty(own, 1, config.hidden_size, dtype=config.pipeline_dtype)
            dist.recv(received, group=stages, group_src=stages.rank() - 1)
            stage.set_input_tensor(received)
        hidden = stage(token_ids, positions, attention)
        if stage.post_process:
            return hidden[:count]
        dist.send(hidden.contiguous(), group=stages, group_dst=stages.rank() + 1)
        return hidden.new_empty(count, 0)


def _without_padding(
    attention: Attention, count: int, query: Tensor, key: Tensor, value: Tensor, rule: LayerRule
) -> Tensor:
    mixed = attention(query[:, :count], key[:, :count], value[:, :count], rule)
    return pad(mixed, (0, 0, 0, 0, 0, query.shape[1] - count))


def _no_attention(query: Tensor, key: Tensor, value: Tensor, rule: LayerRule) -> Tensor:
    return query.transpose(0, 1)
