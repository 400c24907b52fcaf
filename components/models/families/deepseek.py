"""DeepSeek V3, and GLM 4.7 Flash, which uses its architecture."""

from pawl.components.models.families.base import ModelFamily
from pawl.components.models.families.megatron_layers import MegatronLayers

FAMILY = ModelFamily(
    ("deepseek_v3", "glm4_moe_lite"),
    megatron=MegatronLayers(rotates_neighbours=True),
    tensor_plan={
        "self_attn.q_proj": "colwise",
        "shared_experts.gate_proj": "colwise",
        "shared_experts.up_proj": "colwise",
        "shared_experts.down_proj": "rowwise",
    },
)
