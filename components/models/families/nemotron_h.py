"""The Nemotron-H family, whose layers are Mamba, attention, an MLP or experts."""

from pawl.components.models.families.base import ModelFamily
from pawl.components.models.families.megatron_layers import MegatronLayers, Path, in_sequence

FAMILY = ModelFamily(
    ("nemotron_h",),
    megatron=MegatronLayers(in_sequence(Path("norm", "mixer")), final_norm="norm_f"),
    tensor_plan={
        "mixer.in_proj": "colwise_gather_output",
        "mixer.out_proj": "rowwise_split_input",
        "mixer.up_proj": "colwise",
        "mixer.down_proj": "rowwise",
        "shared_experts.up_proj": "colwise",
        "shared_experts.down_proj": "rowwise",
    },
)
