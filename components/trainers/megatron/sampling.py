"""An engine that samples from the Megatron trainer's own weights, in the trainer's processes."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor
from torch.nn.functional import pad

from pawl.components.config.engine import EngineSettings
from pawl.components.engines.base import Completion, Decode, Engine, Request
from pawl.components.engines.native.decoding import DecodingEngine
from pawl.components.engines.native.paged_attention import PlainPagedAttention, choose_attention
from pawl.components.engines.native.recurrent_layers import choose_recurrence
from pawl.components.engines.native.routes import RouteRecorder
from pawl.components.engines.native.shared_decoder import SharedDecoder
from pawl.components.errors import PawlError
from pawl.components.kernels.attention_hook import Attention, LayerRule
from pawl.components.kernels.distribution import draw
from pawl.components.kernels.parallel_groups import joined, largest, rank_in, size_of
from pawl.components.kernels.recurrence import Recurrence, RecurrentInputs, RecurrentLayer
from pawl.components.models.routers import Router, RouterOutput
from pawl.components.records import Sampling
from pawl.components.trainers.base import Trainer
from pawl.components.trainers.megatron.passes import ranks_in_step
from pawl.components.trainers.megatron.row import Row, own_choice
from pawl.components.trainers.megatron.stage import Stage
from pawl.components.trainers.megatron.trainer import MegatronTrainer


class ModelReplica:
    """The tensor-parallel ranks and stages that hold one copy of the policy, as a model for the decoding loop.

    All its ranks make the same calls. Before the last stage, features and logits have no columns.
    """

    def __init__(self, stage: Stage) -> None:
        self._stage, self.device, self._in_step = stage, stage.device, ranks_in_step()
        self._ranks = parallel_state.get_model_parallel_group()
        self._recorded: list[Tensor] | None = None

    def indices(self, values: np.ndarray | Sequence[int] | Sequence[Sequence[int]]) -> Tensor:
        return torch.as_tensor(values, dtype=torch.int64, device=self.device)

    def shifts(self, token_ids: np.ndarray) -> np.ndarray:
        return np.zeros_like(token_ids)

    def forward_row(
        self, token_ids: Tensor, positions: Tensor, attention: Attention, recurrence: Recurrence | None = None
    ) -> Tensor:
        self._anyone_runs(True)
        row = Row(positions=positions, attention=attention, recurrence=recurrence)
        if self._recorded is None:
            return self._run(token_ids, row)
        stage, ranks = self._stage, self._stage.tp_group
        routers, top_k = stage.route_shape
        routes = token_ids.new_zeros(routers, ranks.size(), self._padded(len(token_ids)) // ranks.size(), top_k)

        def record(index: int, router: Router, output: RouterOutput) -> tuple[Tensor, Tensor]:
            gates, chosen = own_choice(index, router, output)
            routes[index, ranks.rank()] = chosen  # The tensor-parallel ranks of a mixture divide the tokens.
            return gates, chosen

        features = self._run(token_ids, replace(row, routing=record))
        dist.all_reduce(routes, group=self._ranks)
        self._recorded += routes.flatten(1, 2)[:, : len(token_ids)].unbind()
        return features

    @contextmanager
    def recording_routes(self) -> Iterator[list[Tensor]]:
        """Within this context, a pass appends the experts [tokens, top_k] that each router of the whole model chose."""
        self._recorded = []
        try:
            yield self._recorded
        finally:
            self._recorded = None

    @torch.no_grad()
    def serve_others(self) -> None:
        """Run this replica's experts for the other replicas, until those too have finished this step's passes."""
        while self._anyone_runs(False):
            self._run(self.indices([0]), Row(positions=self.indices([0]), attention=_no_attention, recurrence=_no_scan))

    def logits(self, features: Tensor) -> Tensor:
        stage, ranks = self._stage, self._stage.parallel_groups.vocabulary
        if not stage.post_process:
            return features
        local = stage.logits(features)
        if ranks is None:
            return local
        parts = joined(pad(local, (0, -(-stage.vocab_size // ranks.size()) - local.shape[1])), ranks)
        return torch.cat(parts.chunk(ranks.size()), 1)[:, : stage.vocab_size]

    def draw(self, logits: Tensor, sampling: Sampling, uniforms: Tensor) -> tuple[Tensor, Tensor]:
        """Draw on one rank and broadcast. Ranks that rounded differently would disagree on when a sequence ends."""
        last, message = self._ranks.size() - 1, uniforms.new_empty(2, len(uniforms))
        if self._ranks.rank() == last:
            message[0], message[1] = draw(logits, sampling, uniforms)
        if last:
            dist.broadcast(message, group=self._ranks, group_src=last)
        return message[0].long(), message[1]

    def _anyone_runs(self, this_one: bool) -> bool:
        return this_one if self._in_step is None else bool(largest(self.indices([this_one]), self._in_step))

    def _padded(self, count: int) -> int:
        return count + -count % self._stage.parallel_groups.multiple

    def _run(self, token_ids: Tensor, row: Row) -> Tensor:
        stage, config, stages, count = self._stage, self._stage.config, self._stage.pp_group, len(token_ids)
        if padding := self._padded(count) - count:
            token_ids, row = pad(token_ids, (0, padding)), _with_padding(row, padding)
        if not stage.pre_process:
            local = len(token_ids) // (stage.tp_group.size() if config.sequence_parallel else 1)
            received = token_ids.new_empty(local, 1, config.hidden_size, dtype=config.pipeline_dtype)
            dist.recv(received, group=stages, group_src=stages.rank() - 1)
            stage.set_input_tensor(received)
        hidden = stage(token_ids, row)
        if stage.post_process:
            return hidden[:count]
        dist.send(hidden.contiguous(), group=stages, group_dst=stages.rank() + 1)
        return hidden.new_empty(count, 0)


def _with_padding(row: Row, padding: int) -> Row:
    """Return the row with more tokens at its end, which the caches never see."""

    def attention(query: Tensor, key: Tensor, value: Tensor, rule: LayerRule) -> Tensor:
        mixed = row.attention(query[:, :-padding], key[:, :-padding], value[:, :-padding], rule)
        return pad(mixed, (0, 0, 0, 0, 0, padding))

    def recurrence(layer: RecurrentLayer, inputs: RecurrentInputs) -> Tensor:
        assert row.recurrence is not None
        return pad(row.recurrence(layer, RecurrentInputs(*(x[:-padding] for x in inputs))), (0, 0, 0, 0, 0, padding))

    return replace(row, positions=pad(row.positions, (0, padding)), attention=attention, recurrence=recurrence)


def _no_attention(query: Tensor, key: Tensor, value: Tensor, rule: LayerRule) -> Tensor:
    return value.new_zeros(query.shape[1], len(query), value.shape[-1])


def _no_scan(layer: RecurrentLayer, inputs: RecurrentInputs) -> Tensor:
    return layer.shape.split(inputs.channels)[2]


class MegatronEngine(DecodingEngine):
    """An engine whose ranks each call `submit` once, with their shard's requests if any, then `step` while busy.

    Context-parallel ranks each have all the weights, so they divide the requests and not the tokens of each. All ranks
    of a data-parallel shard get all of its completions and counts.
    """

    def __init__(self, trainer: MegatronTrainer, decode: Decode, settings: EngineSettings) -> None:
        stage = trainer.current_stage()
        self._trainer, self._replica, self._context = trainer, ModelReplica(stage), stage.parallel_groups.context
        self._ending_together = ranks_in_step() or self._context
        self._anyone_is_busy = False
        self._shard_counts: Counter[str] = Counter()
        shapes = stage.attention_shapes  # A hybrid's stage may have none.
        attention = choose_attention(stage.kernels, shapes, stage.device) if shapes else PlainPagedAttention()
        recurrence = choose_recurrence(stage.kernels, stage.recurrent_shapes, stage.device, settings.speculation)
        decoder = SharedDecoder(self._replica, self._replica.forward_row, attention, recurrence)
        super().__init__(decoder, self._replica, decode, settings.max_sequences, settings.speculation)

    @property
    def is_busy(self) -> bool:
        return self._anyone_is_busy

    def submit(self, requests: Mapping[Hashable, Request]) -> None:
        self._trainer.current_stage()  # This gathers the weights now, since not every shard may join a forward pass.
        ordered = sorted(requests.items(), key=lambda item: item[1].prompt_ids)
        start, end = (len(ordered) * (rank_in(self._context) + n) // size_of(self._context) for n in (0, 1))
        super().submit(dict(ordered[start:end]))
        self._agree_on_busy()

    def step(self) -> dict[Hashable, Completion]:
        if not self._anyone_is_busy:
            return {}
        self._anyone_is_busy = False  # It must stay false if the step fails.
        local = super().step(), super().take_counts()
        self._replica.serve_others()
        self._agree_on_busy()
        parts: list[Any] = [local] * size_of(self._context)
        if self._context is not None:
            dist.all_gather_object(parts, local, self._context)
        finished: dict[Hashable, Completion] = {}
        for completions, counts in parts:
            finished |= completions
            self._shard_counts.update(counts)
        return finished

    def take_counts(self) -> Counter[str]:
        counts, self._shard_counts = self._shard_counts, Counter()
        return counts

    def load_weights(self, bucket: Mapping[str, Tensor]) -> None:
        raise PawlError("The Megatron engine samples from the trainer's weights, and takes no others.")

    def sleep(self) -> None:
        """Do nothing, because an idle engine holds no device memory apart from the trainer's."""

    wake = sleep

    def _route_recorder(self) -> RouteRecorder:
        return self._replica.recording_routes

    def _agree_on_busy(self) -> None:
        self._anyone_is_busy = bool(largest(self._replica.indices([self._has_requests]), self._ending_together))


def build_megatron_engine(trainer: Trainer, decode: Decode, settings: EngineSettings) -> Engine:
    """Build the engine on an awake Megatron trainer. All ranks must call this together."""
    assert isinstance(trainer, MegatronTrainer)
    return MegatronEngine(trainer, decode, settings)
