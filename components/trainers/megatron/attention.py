"""Attention layers. Megatron projects the heads, and the row's own attention mixes the tokens."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from torch import Tensor, nn

from pawl.components.kernels.attention_hook import AttentionShape, LayerRule
from pawl.components.trainers.megatron.builder import Builder, Outputs, with_bias
from pawl.components.trainers.megatron.row import Row
from pawl.components.trainers.megatron.stock_parts import head_counts


@dataclass(frozen=True)
class _Rotation:
    """The rotary embedding of a head's first features. Megatron's would count along the row, and not down the tree."""

    frequencies: Tensor
    magnitude: float  # YaRN scales the rotated features.
    of_neighbours: bool

    @classmethod
    def of(cls, builder: Builder, stock: Any) -> "_Rotation | None":
        rotary = getattr(builder.decoder, "rotary_emb", None)
        if rotary is None or not getattr(stock, "use_rope", True):
            return None
        kind = "" if hasattr(rotary, "inv_freq") else f"{stock.layer_type}_"
        frequencies = getattr(rotary, f"{kind}inv_freq").float().to(builder.device)
        of_neighbours = getattr(builder.decoder.config, "rope_interleave", builder.layers.rotates_neighbours)
        return cls(frequencies, getattr(rotary, f"{kind}attention_scaling"), of_neighbours)

    def __call__(self, positions: Tensor, *heads: Tensor) -> list[Tensor]:
        """Rotate tensors [tokens, 1, heads, dim]. The features may change places, but do so alike in all."""
        angles, width = (positions[:, None] * self.frequencies)[:, None, None], 2 * len(self.frequencies)
        cos, sin = ((x * self.magnitude).to(heads[0].dtype) for x in (angles.cos(), angles.sin()))
        rotated = []
        for each in heads:
            turning, rest = each.split([width, each.shape[-1] - width], -1)
            x, y = turning.unflatten(-1, (-1, 2)).unbind(-1) if self.of_neighbours else turning.chunk(2, -1)
            rotated.append(torch.cat([x * cos - y * sin, y * cos + x * sin, rest], -1))
        return rotated


class CoreAttention(nn.Module):
    """The mixing of tokens in one layer. `heads` and `widths` are those of this rank's queries and values."""

    def __init__(self, builder: Builder, stock: Any, heads: tuple[int, int], widths: tuple[int, int]) -> None:
        super().__init__()
        rotation, scale = _Rotation.of(builder, stock), stock.scaling
        if rotation and 2 * len(rotation.frequencies) == widths[0]:  # Scaling the scores spares a rounding.
            rotation, scale = replace(rotation, magnitude=1.0), scale * rotation.magnitude**2
        self._rotation = rotation
        self.sinks = builder.own_entries(stock.sinks) if hasattr(stock, "sinks") else None
        rule = LayerRule(scale, builder.layers.window(builder.decoder.config, stock.layer_idx), None)
        self.shape = AttentionShape(*heads, *widths, rule, has_sinks=self.sinks is not None)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *_: Any, packed_seq_params: Row, **__: Any) -> Tensor:
        """Map [tokens, 1, heads, dim] inputs to a [tokens, 1, heads * dim] output."""
        row, rule = packed_seq_params, replace(self.shape.rule, sinks=self.sinks)
        if self._rotation:
            query, key = self._rotation(row.positions, query, key)
        query, key, value = (x[:, 0].transpose(0, 1) for x in (query, key, value))
        return row.attention(query, key, value, rule).flatten(1)[:, None]


class GroupedQueryAttention(SelfAttention):
    """Megatron's attention, whose first linear layer gives each group's queries, gates, key and value in turn."""

    def __init__(self, builder: Builder, stock: Any) -> None:
        (heads, groups), width, ranks = head_counts(stock), stock.head_dim, builder.groups.tp.size()
        outputs = _by_group(stock)
        config = builder.config_with(
            num_attention_heads=heads,
            num_query_groups=groups,
            kv_channels=width,
            attention_output_gate=stock.q_proj.out_features > heads * width,
            add_bias_linear=stock.o_proj.bias is not None,
        )
        own_heads = heads // ranks, max(groups // ranks, 1)
        parts = SelfAttentionSubmodules(
            linear_qkv=lambda *_, **__: builder.column_linear(builder.own_of_all(outputs)),
            core_attention=lambda **_: CoreAttention(builder, stock, own_heads, (width, width)),
            linear_proj=builder.row_class,
        )
        super().__init__(config, parts, stock.layer_idx + 1, AttnMaskType.causal, pg_collection=builder.groups)
        builder.place_inputs(self.linear_proj, stock.o_proj)
        self.q_layernorm, self.k_layernorm, self.v_layernorm = (
            builder.norm(getattr(stock, f"{letter}_norm", None), "own_heads") for letter in "qkv"
        )
        self._heads_per_group = heads // groups
        self._has_values = stock.v_proj is not None

    def forward(self, hidden: Tensor, row: Row) -> Tensor:
        return with_bias(*super().forward(hidden, None, packed_seq_params=row))

    def get_query_key_value_tensors(self, hidden: Tensor, *_: Any, **__: Any) -> tuple[Tensor, ...]:
        """Replace Megatron's, which has no keys that serve as values, and leaves gates whole if ranks share a group."""
        mixed, is_gated = self.linear_qkv(hidden)[0], self.config.attention_output_gate
        groups, rank = self.config.num_query_groups, self.tp_group.rank()
        sharing = max(self.world_size // groups, 1)
        if sharing > 1:
            mixed = tensor_parallel.all_gather_last_dim_from_tensor_parallel_region(mixed)
            mixed = mixed.chunk(groups, -1)[rank // sharing]
        by_head = mixed.unflatten(-1, (self.num_query_groups_per_partition, -1, self.config.kv_channels))
        parts = by_head.split([self._heads_per_group] * (1 + is_gated) + [1] * (1 + self._has_values), 3)
        query, *gate = (x.flatten(2, 3).chunk(sharing, 2)[rank % sharing] for x in parts[: 1 + is_gated])
        key, value = parts[1 + is_gated].squeeze(3), parts[-1].squeeze(3)
        return self.q_layernorm(query), self.k_layernorm(key), self.v_layernorm(value), *gate


def _by_group(stock: Any) -> list[Outputs]:
    """Return the stock projections' features in Megatron's order."""
    (heads, groups), outputs = head_counts(stock), []
    shared = [Outputs.of(layer).chunks(groups) for layer in (stock.k_proj, stock.v_proj) if layer is not None]
    for queries, *key_and_value in zip(Outputs.of(stock.q_proj).chunks(groups), *shared, strict=True):
        if stock.q_proj.out_features > heads * stock.head_dim:  # Each head's query is followed by its gate.
            halves = queries.chunks(2 * heads // groups)
            outputs += [*halves[::2], *halves[1::2], *key_and_value]
        else:
            outputs += [queries, *key_and_value]
    return outputs


class LatentAttention(nn.Module):
    """DeepSeek's attention, in which every rank compresses the tokens and expands only its own heads.

    Megatron's class takes no positions. Without Transformer Engine it also divides the compression, and then does not
    add up the ranks' gradients of the rotated key, which all heads share.
    """

    def __init__(self, builder: Builder, stock: Any) -> None:
        super().__init__()
        heads = stock.num_heads // builder.groups.tp.size()
        self.query_down, self.query_norm = builder.copied_linear(stock.q_a_proj), builder.norm(stock.q_a_layernorm)
        self.query_up = builder.column_linear([builder.own(Outputs.of(stock.q_b_proj or stock.q_proj))])
        self.down, self.norm = builder.copied_linear(stock.kv_a_proj_with_mqa), builder.norm(stock.kv_a_layernorm)
        self.up = builder.column_linear([builder.own(Outputs.of(stock.kv_b_proj))])
        self.core_attention = CoreAttention(builder, stock, (heads, heads), (stock.qk_head_dim, stock.v_head_dim))
        self.linear_proj = builder.row_linear(stock.o_proj)
        self._heads, self._still, self._turning = heads, stock.qk_nope_head_dim, stock.qk_rope_head_dim
        self._for_own_heads = tensor_parallel.copy_to_tensor_model_parallel_region
        if builder.config.sequence_parallel:
            self._for_own_heads = tensor_parallel.gather_from_sequence_parallel_region

    def forward(self, hidden: Tensor, row: Row) -> Tensor:
        query = self.query_up(self.query_norm(self.query_down(hidden)))[0].unflatten(-1, (self._heads, -1))
        latent, shared = self.down(hidden).tensor_split([-self._turning], -1)
        key, value = self.up(self.norm(latent))[0].unflatten(-1, (self._heads, -1)).tensor_split([self._still], -1)
        shared = self._for_own_heads(shared.contiguous())[:, :, None].expand(-1, -1, self._heads, -1)
        query, key = query.roll(self._turning, -1), torch.cat([shared, key], -1)  # The rotated features go first.
        return self.linear_proj(self.core_attention(query, key, value, packed_seq_params=row))[0]
