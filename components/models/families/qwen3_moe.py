"""The mixtures of experts of the Qwen3 family."""

from typing import Any

from pawl.components.models.families.base import ModelFamily
from pawl.components.models.families.megatron_layers import MegatronLayers


def _sglang_refusal(config: Any) -> str | None:
    has_dense_layers = config.mlp_only_layers or config.decoder_sparse_step != 1
    return "SGLang takes a Qwen3-MoE's dense layers for experts. Use vllm." if has_dense_layers else None


FAMILY = ModelFamily(
    ("qwen3_moe",),
    megatron=MegatronLayers(sliding_window="every_layer"),
    refused_engines={"sglang": _sglang_refusal},
    direct_pass=True,
)
