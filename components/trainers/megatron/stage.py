"""One rank's part of the model: Megatron's GPT model, run on one row of tokens and stopped short of the logits."""

from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset
from torch import Tensor

from pawl.components.models.attention import Attention, LayerRule
from pawl.components.models.division import Division, Ranks
from pawl.components.trainers.megatron.layers import Norm, RowAttention, layer_spec

_FP8_TOKENS = 128  # Its kernels take whole tiles.


class Stage(GPTModel):
    """`blank` is the stock model on the meta device. If that is a classifier, the output layer gives its score."""

    def __init__(self, blank: Any, config: Any, device: torch.device, value_head: bool = False) -> None:
        stock, rotary, ranks = blank.config, blank.model.rotary_emb, config.tensor_model_parallel_size
        scale = config.kv_channels**-0.5 * rotary.attention_scaling**2  # YaRN scales queries and keys alike.
        first, gives_score = get_transformer_layer_offset(config), hasattr(blank, "score")
        specs = [
            layer_spec(config, LayerRule(scale, _window(stock, n), None), hasattr(blank.model.layers[n].mlp, "experts"))
            for n in range(first, first + get_num_layers_to_build(config))
        ]
        tokens_per_rank = -(-stock.vocab_size // ranks)
        super().__init__(
            config,
            TransformerBlockSubmodules(specs, Norm),
            tokens_per_rank * ranks,
            stock.max_position_embeddings,
            pre_process=parallel_state.is_pipeline_first_stage(),
            post_process=parallel_state.is_pipeline_last_stage(),
            share_embeddings_and_output_weights=stock.tie_word_embeddings and not gives_score,
            position_embedding_type="none",  # Megatron's rotary embedding counts along the row.
        )
        self.vocab_size, self.device = stock.vocab_size, device
        self.division = Division(
            context=_unless_alone(self.pg_collection.cp),
            vocabulary=_unless_alone(self.tp_group),
            first_token=tokens_per_rank * self.tp_group.rank(),
            multiple=(ranks if config.sequence_parallel else 1) * (_FP8_TOKENS if config.fp8 else 1),
        )
        self._frequencies, self._pad_token = rotary.inv_freq.float().to(device), blank.model.embed_tokens.padding_idx
        self._gives_score = gives_score
        self.value_head = _number_head(config) if value_head and self.post_process else None
        if self.post_process:
            self.output_layer: Any = _number_head(config) if gives_score else self.output_layer
            self.output_layer.sequence_parallel = False  # It is given chosen rows, the same on every rank.
        for name, parameter in self.named_parameters():
            if ".experts." in name:  # Megatron sets this only if the experts are dealt out, not if they are just cut.
                parameter.allreduce = False
        self.to(device)

    def forward(self, token_ids: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        """The hidden state for the next stage or, on the last, the features [tokens, width] of this rank's tokens."""
        angles = positions[:, None] * self._frequencies
        hidden = self.decoder(
            self._embed(token_ids) if self.pre_process else None,
            attention_mask=None,
            rotary_pos_emb=angles.repeat(1, 2)[:, None, None],
            packed_seq_params=RowAttention(attend=attention),
        )
        if not self.post_process:
            return hidden
        if self.config.sequence_parallel:
            hidden = gather_from_sequence_parallel_region(hidden, tensor_parallel_output_grad=False)
        return hidden[:, 0]

    def logits(self, features: Tensor) -> Tensor:
        weight = self.shared_embedding_or_output_weight() if self.share_embeddings_and_output_weights else None
        return self.output_layer(features, weight)[0][:, : self.vocab_size - self.division.first_token].float()

    def values(self, features: Tensor) -> Tensor:
        return (self.value_head or self.output_layer)(features.float())[:, 0]

    def zero_of_heads(self, features: Tensor) -> Tensor:
        """A term that reaches every head. A bucket's reduction starts only once all its weights have a gradient."""
        heads = [self.values] if self._gives_score else [self.logits, self.values][: 1 + bool(self.value_head)]
        return torch.stack([head(features[:1]).sum() for head in heads]).sum() * 0

    def _embed(self, token_ids: Tensor) -> Tensor:
        hidden = self.embedding(token_ids[None], None)
        if not hidden.requires_grad:  # Recomputed layers get no gradient unless their input wants one.
            return hidden.requires_grad_(torch.is_grad_enabled())
        if self._pad_token is None:
            return hidden
        if self.config.sequence_parallel:
            token_ids = token_ids.chunk(self.tp_group.size())[self.tp_group.rank()]
        # As in transformers, the padding token's embedding learns nothing from being read.
        return torch.where(token_ids[:, None, None] == self._pad_token, hidden.detach(), hidden)


def _number_head(config: Any) -> torch.nn.Linear:
    """In float32, because values are subtracted from each other."""
    return torch.nn.Linear(config.hidden_size, 1, bias=False, dtype=torch.float32)


def _window(stock: Any, layer: int) -> int | None:
    if stock.model_type == "llama":
        return None
    is_per_layer = stock.model_type in ("qwen2", "qwen3")
    return None if is_per_layer and stock.layer_types[layer] != "sliding_attention" else stock.sliding_window


def _unless_alone(group: dist.ProcessGroup) -> Ranks:
    return group if group.size() > 1 else None
