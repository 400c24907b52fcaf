"""The parts that Megatron builds a layer from."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe.experts import SequentialMLP
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules
from torch import Tensor

from pawl.components.models.attention import Attention, LayerRule

vars(moe_utils).setdefault("te_general_gemm", None)  # The router reads it, but only Transformer Engine defines it.


@dataclass(kw_only=True)
class RowAttention(PackedSeqParams):
    """Megatron hands this down to every layer, also when it runs one again in the backward pass."""

    attend: Attention


class _CoreAttention(torch.nn.Module):
    def __init__(self, rule: LayerRule, **_: Any) -> None:
        super().__init__()
        self._rule = rule

    def forward(self, query: Tensor, key: Tensor, value: Tensor, mask: None, **options: Any) -> Tensor:
        """From [tokens, 1, heads, dim] to [tokens, 1, heads * dim]."""
        query, key, value = (x[:, 0].transpose(0, 1) for x in (query, key, value))
        return options["packed_seq_params"].attend(query, key, value, self._rule).flatten(1)[:, None]


class Norm(torch.nn.RMSNorm):
    """Megatron's own wrapper of this class refuses sequence parallelism."""

    def __init__(self, config: Any, hidden_size: int, eps: float) -> None:
        super().__init__(hidden_size, eps, dtype=config.params_dtype)
        vars(self.weight)["sequence_parallel"] = config.sequence_parallel  # Its gradient is then summed over ranks.


def layer_spec(config: Any, rule: LayerRule, has_experts: bool) -> ModuleSpec:
    column, row = ColumnParallelLinear, RowParallelLinear
    if config.fp8:
        from megatron.core.extensions.transformer_engine import TEColumnParallelLinear, TERowParallelLinear

        column, row = TEColumnParallelLinear, TERowParallelLinear
    head_norm = Norm if config.qk_layernorm else None
    attention = SelfAttentionSubmodules(
        linear_qkv=column,
        core_attention=partial(_CoreAttention, rule),
        linear_proj=row,
        q_layernorm=head_norm,
        k_layernorm=head_norm,
    )
    linears = MLPSubmodules(linear_fc1=column, linear_fc2=row)
    experts = MoESubmodules(experts=ModuleSpec(SequentialMLP, submodules=linears))
    parts = TransformerLayerSubmodules(
        input_layernorm=Norm,
        self_attention=ModuleSpec(SelfAttention, {"attn_mask_type": AttnMaskType.causal}, attention),
        self_attn_bda=get_bias_dropout_add,
        pre_mlp_layernorm=Norm,
        mlp=ModuleSpec(MoELayer, submodules=experts) if has_experts else ModuleSpec(MLP, submodules=linears),
        mlp_bda=get_bias_dropout_add,
    )
    return ModuleSpec(TransformerLayer, submodules=parts)
