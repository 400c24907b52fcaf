"""The recipe's keys for how ranks divide the training, and those of the torch back end."""

import math
from dataclasses import dataclass, fields
from typing import Literal

from pawl.components.recipe.section import Section, key


@dataclass(frozen=True, kw_only=True)
class ParallelSettings(Section):
    workers: int | None = key(None, "Ranks, a device each. Unset: as many as fit.", ge=1)
    tensor_parallel: int = key(1, "Ranks that divide each layer's heads and features, and the vocabulary.", ge=1)
    sequence_parallel: bool = key(False, "Between those parts, the same ranks divide the tokens.")
    context_parallel: int = key(1, "Ranks that divide each microbatch's tokens, in attention too.", ge=1)
    expert_parallel: int = key(1, "Ranks that divide each layer's experts. They are among the others.", ge=1)

    @property
    def ranks_per_share(self) -> int:
        """The ranks that work on the same samples."""
        return self.tensor_parallel * self.context_parallel

    @property
    def rank_multiple(self) -> int:
        """The number of ranks must be a multiple of this."""
        return math.lcm(self.ranks_per_share, self.expert_parallel)

    @property
    def degrees(self) -> dict[str, int]:
        """The keys that divide the ranks, where they are above 1."""
        names = (field.name for field in fields(self) if field.name.endswith(("_parallel", "replicas")))
        return {name: getattr(self, name) for name in names if getattr(self, name) > 1}


@dataclass(frozen=True, kw_only=True)
class TensorPlan(Section):
    colwise: tuple[str, ...] = key((), "Linear layers whose outputs are divided, such as `layers.*.mlp.up_proj`.")
    rowwise: tuple[str, ...] = key((), "Linear layers that read divided features, and whose outputs are summed.")
    colwise_gather_output: tuple[str, ...] = key((), "As `colwise`, but every rank gets the whole output.")
    rowwise_split_input: tuple[str, ...] = key((), "As `rowwise`, but every rank has the whole input.")
    replicated_with_grad_allreduce: tuple[str, ...] = key((), "Layers that see only a rank's own heads.")


@dataclass(frozen=True, kw_only=True)
class TorchSettings(ParallelSettings):
    type: Literal["torch"] = key("torch", "PyTorch, with FSDP2 where there are several ranks.")
    replicas: int = key(1, "Hybrid sharding: copies of the model, each sharded over its own ranks.", ge=1)
    cpu_offload: bool = key(False, "Keep weights, gradients and the optimiser in host memory.")
    plan: TensorPlan | None = key(None, "In place of the plan that transformers has for `tensor_parallel`.")
    fp8: Literal["tensorwise", "rowwise"] | None = key(None, "Multiply in FP8 within the layers, scaled this way.")
    compile: bool = key(False, "Run the layers through `torch.compile`.")

    @property
    def rank_multiple(self) -> int:
        return super().rank_multiple * self.replicas
