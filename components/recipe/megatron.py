"""The recipe's keys for the Megatron Core back end."""

from dataclasses import dataclass
from typing import Literal

from pawl.components.recipe.parallelism import ParallelSettings
from pawl.components.recipe.section import key


@dataclass(frozen=True, kw_only=True)
class MegatronSettings(ParallelSettings):
    type: Literal["megatron"] = key("megatron", "Megatron Core.")
    pipeline_parallel: int = key(1, "Stages, each with some of the layers.", ge=1)
    first_stage_layers: int | None = key(None, "Unset: as many as the other stages.", ge=1)
    last_stage_layers: int | None = key(None, "Unset: as many as the other stages.", ge=1)
    expert_tensor_parallel: int = key(1, "Ranks that divide each expert's features.", ge=1)
    overlap: bool = key(False, "Reduce gradients and gather weights while the layers compute.")
    fp8: Literal["tensorwise", "blockwise"] | None = key(None, "Multiply in FP8, with Transformer Engine.")

    @property
    def ranks_per_share(self) -> int:
        return super().ranks_per_share * self.pipeline_parallel

    @property
    def ranks_for_experts(self) -> int:
        return self.expert_parallel * self.expert_tensor_parallel * self.pipeline_parallel
