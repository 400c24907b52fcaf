"""Megatron's distributed optimiser, in which each data-parallel rank steps a stretch of the flattened parameters."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.optimizer import OptimizerConfig, ParamKey, get_megatron_optimizer
from torch import Tensor

from pawl.components.recipe.optimisation import OptimizerSettings
from pawl.components.records import Role
from pawl.components.trainers.megatron.placement import Placement, Reader
from pawl.components.trainers.snapshot import Piece

MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class Shard:
    """This rank's stretch of a trained parameter."""

    role: Role
    placement: Placement
    start: int
    master: Tensor  # In float32.
    state: dict[str, Tensor]  # Adam's.


class ShardedAdam:
    """With two roles, the critic is the value head and the policy is the rest."""

    def __init__(self, model: Any, placements: Sequence[Placement], roles: Sequence[Role], device: torch.device):
        config = OptimizerConfig(
            lr=0.0,
            bf16=model.config.bf16,
            params_dtype=model.config.params_dtype,
            use_distributed_optimizer=True,
            overlap_param_gather=model.ddp_config.overlap_param_gather,
        )
        # These replace Megatron's default groups, which exempt vectors from weight decay.
        groups = {ParamKey(name="*value_head*"): {"role": "critic"}}
        with torch.no_grad():  # Its views of the parameters are then leaves, which torch's optimisers insist on.
            self._megatron = get_megatron_optimizer(config, [model], groups, use_gloo_process_groups=False)
        self._device, self._groups = device, list[tuple[Role, dict[str, Any]]]()
        self._trained = [placement for placement in placements if placement.parameter.requires_grad]
        self._steps = dict.fromkeys(roles, 0)
        self.shards: list[Shard] = []
        by_parameter = {id(placement.parameter): placement for placement in placements}
        for member in self._megatron.chained_optimizers:
            if member.is_stub_optimizer:  # Only experts are trained.
                continue
            # Megatron takes the Adam of Transformer Engine or Apex where it finds one, and their state is another.
            member.optimizer = torch.optim.AdamW(
                [{"params": x["params"], "role": x.get("role")} for x in member.param_groups], fused=True
            )
            for number, group in enumerate(member.param_groups):
                role: Role = group["role"] or ("policy" if "policy" in roles else "critic")
                self._groups.append((role, group))
                parameters = member.model_fp32_groups[number] + member.model_float16_groups[number]
                for parameter, master in zip(parameters, group["params"], strict=True):
                    state = member.optimizer.state[master]
                    state.update({kind: torch.zeros_like(master) for kind in MOMENTS}, step=master.new_zeros(()))
                    start = member._get_model_param_range_map(parameter)["param"].start
                    self.shards.append(Shard(role, by_parameter[id(parameter)], start, master, state))

    @property
    def steps(self) -> Mapping[Role, int]:
        return self._steps

    def set_weights(self, read: Reader) -> None:
        for placement in self._trained:
            placement.fill(placement.parameter, read)
        for shard in self.shards:
            if shard.placement.parameter.dtype != shard.master.dtype:  # Otherwise it is a view of the parameter.
                shard.placement.fill(shard.master, read, shard.start)

    def master_pieces(self) -> Iterator[Piece]:
        """Over all ranks, these have each trained number once."""
        for shard in self.shards:
            yield from () if shard.placement.is_copy else shard.placement.pieces(shard.master, shard.start)

    def set_steps(self, role: Role, steps: int) -> None:
        self._steps[role] = steps
        for shard in self.shards:
            if shard.role == role:
                shard.state["step"].fill_(steps)

    def configure(self, settings: Mapping[Role, OptimizerSettings]) -> None:
        for role, group in self._groups:
            group.update(betas=settings[role].betas, eps=settings[role].eps, weight_decay=settings[role].weight_decay)

    def take_gradient(self, roles: Mapping[Role, float]) -> Tensor:
        """Hand the summed gradient of these parts to their master weights, and return its norm."""
        self._megatron.prepare_grads()
        squares = torch.zeros((), dtype=torch.float64, device=self._device)
        for shard in self.shards:
            if shard.role not in roles:
                shard.master.grad = None
            elif not shard.placement.is_copy:  # Megatron's own norm knows no copies among expert-parallel adapters.
                squares += torch.linalg.vector_norm(shard.master.grad).double().square()
        dist.all_reduce(squares)
        return squares.sqrt().float()

    def step(self, rates: Mapping[Role, float], norm: Tensor, limit: float | None) -> None:
        if limit is not None and norm > limit:
            torch.nn.utils.clip_grads_with_norm_([shard.master for shard in self.shards], limit, norm)
        for role, group in self._groups:
            group["lr"] = rates.get(role, 0.0)
        self._megatron.step_with_ready_grads()
        self._steps |= {role: self._steps[role] + 1 for role in rates}

    def tensors(self) -> Iterator[Tensor]:
        for shard in self.shards:
            yield from (shard.master, *(shard.state[kind] for kind in MOMENTS))
