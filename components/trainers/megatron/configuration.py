"""A transformers configuration and a recipe's layout, in Megatron's terms."""

from typing import Any

import torch
from megatron.core.transformer.transformer_config import TransformerConfig

from pawl.components.recipe.megatron import MegatronSettings


def megatron_config(model: Any, settings: MegatronSettings, dtype: torch.dtype) -> TransformerConfig:
    """`model` is transformers' configuration."""
    return TransformerConfig(
        num_layers=model.num_hidden_layers,
        hidden_size=model.hidden_size,
        ffn_hidden_size=model.intermediate_size,
        num_attention_heads=model.num_attention_heads,
        num_query_groups=model.num_key_value_heads,
        kv_channels=getattr(model, "head_dim", None),
        normalization="RMSNorm",
        layernorm_epsilon=model.rms_norm_eps,
        qk_layernorm=model.model_type.startswith("qwen3"),
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        add_qkv_bias=model.model_type == "qwen2",
        hidden_dropout=0.0,
        attention_dropout=0.0,
        perform_initialization=False,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        tensor_model_parallel_size=settings.tensor_parallel,
        sequence_parallel=settings.sequence_parallel,
        context_parallel_size=settings.context_parallel,
        pipeline_model_parallel_size=settings.pipeline_parallel,
        num_layers_in_first_pipeline_stage=settings.first_stage_layers,
        num_layers_in_last_pipeline_stage=settings.last_stage_layers,
        variable_seq_lengths=True,
        calculate_per_token_loss=True,  # So that gradients are summed. A loss has its own divisors.
        recompute_method="uniform",
        recompute_num_layers=1,
        moe_token_dispatcher_type="alltoall",
        **_experts(model, settings),
        **({"fp8": "hybrid", "fp8_recipe": settings.fp8} if settings.fp8 else {}),
    )


def _experts(model: Any, settings: MegatronSettings) -> dict[str, Any]:
    if not getattr(model, "num_local_experts", 0):
        return {}
    return {
        "num_moe_experts": model.num_local_experts,
        "moe_ffn_hidden_size": getattr(model, "moe_intermediate_size", model.intermediate_size),
        "moe_router_topk": model.num_experts_per_tok,
        # A softmax over the chosen experts alone is the same as one over all that is normalised again.
        "moe_router_pre_softmax": not getattr(model, "norm_topk_prob", True),
        "moe_router_dtype": "fp32",
        "moe_router_load_balancing_type": "none",
        "expert_model_parallel_size": settings.expert_parallel,
        "expert_tensor_parallel_size": settings.expert_tensor_parallel,
    }
