"""The recipe's keys for the Megatron Core back end."""

import math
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
    bucket_size: int | None = key(None, "Weights in each overlapped exchange. Unset: Megatron's 40 million.", ge=1)
    fp8: Literal["tensorwise", "blockwise"] | None = key(None, "Multiply in FP8, with Transformer Engine.")

    @property
    def ranks_per_share(self) -> int:
        return super().ranks_per_share * self.pipeline_parallel

    @property
    def rank_multiple(self) -> int:
        for_experts = self.expert_parallel * self.expert_tensor_parallel * self.pipeline_parallel
        return math.lcm(self.ranks_per_share, for_experts)

    def layers_by_stage(self, layers: int) -> list[int] | None:
        """None if the stages of no stated size cannot share the rest equally."""
        first, last = ([count] if count else [] for count in (self.first_stage_layers, self.last_stage_layers))
        others = self.pipeline_parallel - len(first + last)
        counts = first + [(layers - sum(first + last)) // max(others, 1)] * others + last
        return counts if sum(counts) == layers and min(counts) > 0 else None
