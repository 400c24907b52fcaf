"""One rank's part of the model: Megatron's GPT model, run on one row of tokens and stopped short of the logits."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset
from torch import Tensor

from pawl.components.kernels.admission import Kernels, choose_pass_kernels, choose_scan_kernels
from pawl.components.kernels.distribution import finish_logits
from pawl.components.kernels.parallel_groups import ModelParallelGroups, Ranks
from pawl.components.models.routers import find_routers
from pawl.components.trainers.megatron.attention import CoreAttention
from pawl.components.trainers.megatron.builder import Box, Builder
from pawl.components.trainers.megatron.experts import Mixture
from pawl.components.trainers.megatron.layers import Layer
from pawl.components.trainers.megatron.placement import Block, ParameterPlacement
from pawl.components.trainers.megatron.recurrent import RecurrentMixer
from pawl.components.trainers.megatron.row import Row
from pawl.components.trainers.megatron.weights import VALUE_HEAD

_FP8_TOKENS = 128  # Transformer Engine's FP8 kernels take whole tiles of this many tokens.


class Stage(GPTModel):
    """A pipeline stage, shaped after the untouched `stock` model. For a classifier, the output layer gives the score.

    `placements` say where its weights are in the stock ones, under the names that `trained_as` gives those.
    """

    def __init__(
        self, stock: Any, config: Any, device: torch.device, trained_as: Callable[[str], str], value_head: bool = False
    ) -> None:
        builder, ranks = Builder(stock, config, device, trained_as), config.tensor_model_parallel_size
        text, embeddings = builder.decoder.config, stock.get_input_embeddings()
        routers = find_routers(stock) if config.num_moe_experts else []
        common, first = {"builder": builder, "routers": routers}, get_transformer_layer_offset(config)
        specs = [ModuleSpec(Layer, common | {"index": first + n}) for n in range(get_num_layers_to_build(config))]
        tokens_per_rank, gives_score = -(-text.vocab_size // ranks), hasattr(stock, "score")
        super().__init__(
            config,
            TransformerBlockSubmodules(specs),
            tokens_per_rank * ranks,
            text.max_position_embeddings,
            pre_process=parallel_state.is_pipeline_first_stage(),
            post_process=parallel_state.is_pipeline_last_stage(),
            share_embeddings_and_output_weights=not gives_score and stock.lm_head.weight is embeddings.weight,
            position_embedding_type="none",  # Each attention layer rotates by the row's own positions.
        )
        self.vocab_size, self.device, self.placements = text.vocab_size, device, builder.placements
        self.route_shape = len(routers), routers[0].top_k if routers else 0  # Of one token in the whole model.
        self.logit_scale_and_cap = 1.0, getattr(text, "final_logit_softcapping", None)
        self.parallel_groups = ModelParallelGroups(
            context=_unless_alone(self.pg_collection.cp),
            vocabulary=_unless_alone(self.tp_group),
            first_token=tokens_per_rank * self.tp_group.rank(),
            multiple=(ranks if config.sequence_parallel else 1) * (_FP8_TOKENS if config.fp8 else 1),
        )
        self._pad_token, self._gives_score = embeddings.padding_idx, gives_score
        scale = getattr(embeddings, "embed_scale", None)
        self._embedding_scale = None if scale is None else scale.to(config.params_dtype).item()  # Gemma rounds it too.
        self.value_head = _number_head(config) if value_head and self.post_process else None
        if self.pre_process:
            self._place_vocabulary(builder, self.embedding.word_embeddings.weight, embeddings.weight)
        if self.post_process:
            self._build_end(builder)
        self.to(device)
        self._survey_layers()

    def forward(self, token_ids: Tensor, row: Row) -> Tensor:
        """Return the hidden state for the next stage or, on the last, this rank's features [tokens, width]."""
        hidden = self._embed(token_ids) if self.pre_process else None
        hidden = self.decoder(hidden, attention_mask=None, packed_seq_params=row)
        if not self.post_process:
            return hidden
        if self.config.sequence_parallel:
            hidden = gather_from_sequence_parallel_region(hidden, tensor_parallel_output_grad=False)
        return hidden[:, 0]

    def raw_logits(self, features: Tensor) -> Tensor:
        weight = self.shared_embedding_or_output_weight() if self.share_embeddings_and_output_weights else None
        return self.output_layer(features, weight)[0][:, : self.vocab_size - self.parallel_groups.first_token]

    def logits(self, features: Tensor) -> Tensor:
        return finish_logits(self.raw_logits(features), *self.logit_scale_and_cap)

    def values(self, features: Tensor) -> Tensor:
        return (self.value_head or self.output_layer)(features.float())[:, 0]

    def zero_of_heads(self, features: Tensor) -> Tensor:
        """Return a zero that depends on every head. A bucket is reduced only once all its weights have a gradient."""
        heads = [] if self._gives_score else [self.logits]
        heads += [self.values] if self._gives_score or self.value_head else []
        return torch.stack([head(features[:1]).sum() for head in heads]).sum() * 0

    def _build_end(self, builder: Builder) -> None:
        """Add the final norm, and place the heads."""
        self.decoder.final_layernorm = builder.norm(getattr(builder.decoder, builder.layers.final_norm))
        if self._gives_score:
            self.output_layer: Any = _number_head(self.config)
            builder.place_copy(self.output_layer.weight, builder.stock.score.weight, "everything")
        elif self.output_layer.weight is not None:  # It has none if it shares this stage's embeddings.
            is_copy = self.share_embeddings_and_output_weights
            self._place_vocabulary(builder, self.output_layer.weight, builder.stock.lm_head.weight, is_copy)
        self.output_layer.sequence_parallel = False  # It is given chosen rows, the same on every rank.
        if self.value_head:
            weight, groups = self.value_head.weight, builder.groups
            block = Block(range(1), range(weight.shape[1]), VALUE_HEAD, tuple(weight.shape), (0, 0))
            self.placements.append(ParameterPlacement(weight, [block], groups.tp.rank() > 0, groups.dp_cp.rank()))

    def _place_vocabulary(self, builder: Builder, parameter: Tensor, stock: Tensor, is_copy: bool = False) -> None:
        tokens = range(self.vocab_size)[self.parallel_groups.first_token :][: len(parameter)]
        builder.place(parameter, [Box.of_rows(stock, tokens)], is_copy=is_copy)

    def _survey_layers(self) -> None:
        """List this stage's routers and the shapes of its mixers, and choose the kernels for those shapes."""
        self.routers = {x.index: x.router for x in self.modules() if isinstance(x, Mixture)}
        self.attention_shapes = [x.shape for x in self.modules() if isinstance(x, CoreAttention)]
        self.recurrent_shapes = []
        for index, mixer in enumerate(x for x in self.modules() if isinstance(x, RecurrentMixer)):
            mixer.index = index
            self.recurrent_shapes.append(mixer.shape)
        self.kernels, head = Kernels(self.config.params_dtype), (self.vocab_size, *self.logit_scale_and_cap)
        self.pass_kernels = choose_pass_kernels(self.kernels, self.attention_shapes, *head, self.device)
        self.scan_kernels = choose_scan_kernels(self.kernels, self.recurrent_shapes, self.device)

    def _embed(self, token_ids: Tensor) -> Tensor:
        hidden = self.embedding(token_ids[None], None)
        if self._embedding_scale is not None:
            hidden = hidden * self._embedding_scale
        if not hidden.requires_grad:  # Recomputed layers get no gradient unless their input wants one.
            return hidden.requires_grad_(torch.is_grad_enabled())
        if self._pad_token is None:
            return hidden
        if self.config.sequence_parallel:
            token_ids = token_ids.chunk(self.tp_group.size())[self.tp_group.rank()]
        # As in transformers, the padding token's embedding gets no gradient from the lookup.
        return torch.where(token_ids[:, None, None] == self._pad_token, hidden.detach(), hidden)


def _number_head(config: Any) -> torch.nn.Linear:
    """Return a head with one output. It is in float32, because values are subtracted from each other."""
    return torch.nn.Linear(config.hidden_size, 1, bias=False, dtype=torch.float32)


def _unless_alone(group: dist.ProcessGroup) -> Ranks:
    return group if group.size() > 1 else None
