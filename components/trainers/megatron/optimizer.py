"""Megatron's distributed optimiser, in which each data-parallel rank steps a slice of the flattened parameters.

Its state is saved under the torch back end's names, so that either back end can resume from it. Each rank saves its
slices as they are. Megatron's reshardable format would first gather the state from all data-parallel ranks.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.optimizer import OptimizerConfig, ParamKey, get_megatron_optimizer
from torch import Tensor

from pawl.components.config.optimisation import OptimizerSettings
from pawl.components.errors import InputError
from pawl.components.models.offload import readable
from pawl.components.records import Role
from pawl.components.trainers.megatron.placement import ParameterPlacement, Reader
from pawl.components.trainers.optimizer import REST, encode_rest, read_rest
from pawl.components.trainers.snapshot import WEIGHTS, StoredSnapshot, TensorShard

_MOMENTS = ("exp_avg", "exp_avg_sq")
Names = Mapping[Role, Collection[str]]  # The names of each role's trained tensors, on whichever rank they are.


@dataclass(frozen=True)
class ParameterSlice:
    """This rank's slice of a flattened trained parameter, from element `start` on."""

    role: Role
    placement: ParameterPlacement
    start: int
    master: Tensor  # In float32.
    state: dict[str, Tensor]  # Adam's moments and step count.

    @property
    def kind(self) -> tuple[Role, bool]:
        """The role, and whether the parameter is a vector, which may be exempt from weight decay."""
        return self.role, self.placement.parameter.ndim == 1


class ShardedAdam:
    """AdamW over this rank's slices. With two roles, the critic is the value head and the policy is the rest."""

    def __init__(self, model: Any, placements: Sequence[ParameterPlacement], names: Names, device: torch.device):
        config = OptimizerConfig(
            lr=0.0,
            bf16=model.config.bf16,
            params_dtype=model.config.params_dtype,
            use_distributed_optimizer=True,
            overlap_param_gather=model.ddp_config.overlap_param_gather,
        )
        # These replace Megatron's default groups, which always exempt vectors from weight decay.
        groups = {ParamKey(name="*value_head*"): {"role": "critic"}}
        with torch.no_grad():  # Megatron's views of the parameters are then leaves, which torch's optimisers insist on.
            self._megatron = get_megatron_optimizer(config, [model], groups, use_gloo_process_groups=False)
        self._device, self._groups = device, list[tuple[Role, bool, dict[str, Any]]]()
        self._trained = [placement for placement in placements if placement.parameter.requires_grad]
        self._names, self._steps = names, dict.fromkeys(names, 0)
        self._slices: list[ParameterSlice] = []
        by_parameter = {id(placement.parameter): placement for placement in placements}
        for member in self._megatron.chained_optimizers:
            if member.is_stub_optimizer:  # Only experts are trained.
                continue
            slices = list(_slices_of(member, by_parameter, "policy" if "policy" in names else "critic"))
            kinds = [(role, is_vector) for role in names for is_vector in (False, True)]
            # Megatron takes the Adam of Transformer Engine or Apex if it finds one, whose state differs.
            member.optimizer = torch.optim.AdamW(
                [{"params": [x.master for x in slices if x.kind == kind]} for kind in kinds], fused=True
            )
            member.optimizer.state.update({part.master: part.state for part in slices})
            self._groups += [(*kind, group) for kind, group in zip(kinds, member.param_groups, strict=True)]
            self._slices += slices

    def set_weights(self, read: Reader) -> None:
        for placement in self._trained:
            placement.fill(placement.parameter, read)
        for part in self._slices:
            if part.placement.parameter.dtype != part.master.dtype:  # Otherwise it is a view of the parameter.
                part.placement.fill(part.master, read, part.start)

    def master_shards(self) -> Iterator[TensorShard]:
        """Yield this rank's master weights. Over all ranks, the shards hold each trained number exactly once."""
        for part in self._slices:
            yield from () if part.placement.is_copy else part.placement.shards(part.master, part.start)

    def state_shards(self) -> Iterator[TensorShard]:
        """Yield what this rank saves: its master weights and moments and, on rank 0, the step counts and settings."""
        for part in self._slices:
            if not part.placement.is_copy:
                moments = {f"{part.role}/{{}}/{kind}": part.state[kind] for kind in _MOMENTS}
                for pattern, values in ({f"{WEIGHTS}/{{}}": part.master} | moments).items():
                    for shard in part.placement.shards(readable(values), part.start):
                        yield replace(shard, name=pattern.format(shard.name))
        if dist.get_rank() == 0:
            for role, steps in self._steps.items():
                for name in self._names[role]:
                    yield TensorShard.whole(f"{role}/{name}/step", torch.tensor(float(steps)))
                yield TensorShard.whole(f"{role}/{REST}", encode_rest(self._settings[role], [{}], {}))

    def load(self, stored: StoredSnapshot, with_moments: bool) -> None:
        if with_moments:
            self._steps = {role: _stored_steps(stored, role, min(names)) for role, names in self._names.items()}
            for part in self._slices:
                part.state["step"].fill_(self._steps[part.role])
                for kind in _MOMENTS:
                    part.state[kind].zero_()
                    if self._steps[part.role]:
                        part.placement.fill(part.state[kind], _reader(stored, f"{part.role}/{{}}/{kind}"), part.start)
        self.set_weights(_reader(stored, f"{WEIGHTS}/{{}}"))

    def configure(self, settings: Mapping[Role, OptimizerSettings]) -> None:
        self._settings = settings
        for role, is_vector, group in self._groups:
            decay = settings[role].weight_decay if settings[role].decay_vectors or not is_vector else 0.0
            group.update(betas=settings[role].betas, eps=settings[role].eps, weight_decay=decay)

    def take_gradient(self, roles: Mapping[Role, float]) -> Tensor:
        """Hand the summed gradient of these roles to their master weights, and return its norm."""
        for placement in self._trained:
            if placement.gradient_ranks is not None:
                dist.all_reduce(vars(placement.parameter)["main_grad"], group=placement.gradient_ranks)
        self._megatron.prepare_grads()
        squares = torch.zeros((), dtype=torch.float64, device=self._device)
        for part in self._slices:
            if part.role not in roles:
                part.master.grad = None
            elif not part.placement.is_copy:  # Megatron's norm would count copies of experts' adapters again.
                squares += torch.linalg.vector_norm(part.master.grad).double().square()
        dist.all_reduce(squares)
        return squares.sqrt().float()

    def step(self, rates: Mapping[Role, float], norm: Tensor, limit: float | None) -> None:
        if limit is not None and norm > limit:
            torch.nn.utils.clip_grads_with_norm_([part.master for part in self._slices], limit, norm)
        for role, _, group in self._groups:
            group["lr"] = rates.get(role, 0.0)
        self._megatron.step_with_ready_grads()
        self._steps |= {role: self._steps[role] + 1 for role in rates}

    def tensors(self) -> Iterator[Tensor]:
        for part in self._slices:
            yield from (part.master, *(part.state[kind] for kind in _MOMENTS))


def _slices_of(member: Any, placements: Mapping[int, ParameterPlacement], usual: Role) -> Iterator[ParameterSlice]:
    """Yield the slices that one of Megatron's optimisers has made. `placements` are keyed by their parameter's id."""
    for number, group in enumerate(member.param_groups):
        parameters = member.model_fp32_groups[number] + member.model_float16_groups[number]
        for parameter, master in zip(parameters, group["params"], strict=True):
            state = {kind: torch.zeros_like(master) for kind in _MOMENTS} | {"step": master.new_zeros(())}
            start = member._get_model_param_range_map(parameter)["param"].start
            yield ParameterSlice(group.get("role") or usual, placements[id(parameter)], start, master, state)


def _stored_steps(stored: StoredSnapshot, role: Role, name: str) -> int:
    """Return how many updates the role's tensor `name` has had. Refuse the state of another optimiser."""
    if (kind := read_rest(stored, f"{role}/")["settings"]["name"]) != "adamw":
        hint = "Set train.backend.type=torch."
        raise InputError(f"The checkpoint has the state of {kind}, and Megatron has only adamw", hint=hint)
    key = f"{role}/{name}/step"  # The torch back end has no state before a role's first update.
    return int(stored.read(key)) if key in stored.shapes else 0


def _reader(stored: StoredSnapshot, pattern: str) -> Reader:
    return lambda name, offset, size: stored.read(pattern.format(name), offset, size)
