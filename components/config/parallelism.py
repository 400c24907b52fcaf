"""The recipe's keys for parallel training, and for the torch and Megatron Core back ends."""

import math
from dataclasses import dataclass, fields
from typing import Literal

from pawl.components.config.section import Section, key


@dataclass(frozen=True, kw_only=True)
class ParallelSettings(Section):
    workers: int | None = key(None, "Trainer ranks, with one device each. Unset: as many as fit.", ge=1)
    tensor_parallel: int = key(1, "Ranks that divide each layer's heads and features, and the vocabulary.", ge=1)
    sequence_parallel: bool = key(False, "Those ranks also divide the tokens between the divided parts.")
    context_parallel: int = key(1, "Ranks that divide each microbatch's tokens, in attention too.", ge=1)
    expert_parallel: int = key(1, "Ranks that divide each layer's experts. They need no more devices.", ge=1)

    @property
    def ranks_per_dp_shard(self) -> int:
        """The number of ranks that work on the same samples."""
        return self.tensor_parallel * self.context_parallel

    @property
    def rank_multiple(self) -> int:
        """The number that must divide the number of ranks."""
        return math.lcm(self.ranks_per_dp_shard, self.expert_parallel)

    @property
    def degrees(self) -> dict[str, int]:
        """The degrees of parallelism that are above 1, by key."""
        names = (field.name for field in fields(self) if field.name.endswith(("_parallel", "replicas")))
        return {name: getattr(self, name) for name in names if getattr(self, name) > 1}


@dataclass(frozen=True, kw_only=True)
class TensorPlan(Section):
    colwise: tuple[str, ...] = key((), "Linear layers whose outputs are divided, such as `layers.*.mlp.up_proj`.")
    rowwise: tuple[str, ...] = key((), "Linear layers that read divided features, and whose outputs are summed.")
    colwise_gather_output: tuple[str, ...] = key((), "Like `colwise`, but every rank gets the whole output.")
    rowwise_split_input: tuple[str, ...] = key((), "Like `rowwise`, but every rank has the whole input.")
    replicated_with_grad_allreduce: tuple[str, ...] = key((), "Layers that see only their rank's heads.")


@dataclass(frozen=True, kw_only=True)
class TorchSettings(ParallelSettings):
    type: Literal["torch"] = key("torch", "Train with PyTorch, and FSDP2 on several ranks.")
    replicas: int = key(1, "Copies of the model, each sharded over its own ranks (hybrid sharding).", ge=1)
    cpu_offload: bool = key(False, "Keep weights, gradients and the optimiser in host memory.")
    plan: TensorPlan | None = key(None, "A custom plan for `tensor_parallel`. Unset: that of transformers.")
    fp8: Literal["tensorwise", "rowwise"] | None = key(None, "Multiply in FP8 within the layers, with this scaling.")
    compile: bool = key(False, "Run the layers through `torch.compile`.")

    @property
    def rank_multiple(self) -> int:
        return super().rank_multiple * self.replicas


@dataclass(frozen=True, kw_only=True)
class MegatronSettings(ParallelSettings):
    type: Literal["megatron"] = key("megatron", "Train with Megatron Core.")
    pipeline_parallel: int = key(1, "Pipeline stages, which divide the layers.", ge=1)
    first_stage_layers: int | None = key(None, "The first stage's layers. Unset: an equal part.", ge=1)
    last_stage_layers: int | None = key(None, "The last stage's layers. Unset: an equal part.", ge=1)
    expert_tensor_parallel: int = key(1, "Ranks that divide each expert's features.", ge=1)
    overlap: bool = key(False, "Reduce gradients and gather weights while the layers compute.")
    bucket_size: int | None = key(None, "Weights per overlapped exchange. Unset: 40 million.", ge=1)
    fp8: Literal["tensorwise", "blockwise"] | None = key(None, "Multiply in FP8, with Transformer Engine.")

    @property
    def ranks_per_dp_shard(self) -> int:
        return super().ranks_per_dp_shard * self.pipeline_parallel

    @property
    def rank_multiple(self) -> int:
        for_experts = self.expert_parallel * self.expert_tensor_parallel * self.pipeline_parallel
        return math.lcm(self.ranks_per_dp_shard, for_experts)

    def layers_by_stage(self, layers: int) -> list[int] | None:
        """Return each stage's number of layers, or None if the stages without a set size cannot be equal."""
        first, last = ([count] if count else [] for count in (self.first_stage_layers, self.last_stage_layers))
        others = self.pipeline_parallel - len(first + last)
        counts = first + [(layers - sum(first + last)) // max(others, 1)] * others + last
        return counts if sum(counts) == layers and min(counts) > 0 else None
