"""The optimiser of one part of a model, with its state as named tensors."""

import importlib
import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn import Parameter

from pawl.components.errors import InputError, brief
from pawl.components.models.shards import fill
from pawl.components.recipe.optimisation import OptimizerSettings
from pawl.components.trainers.snapshot import StoredSnapshot

_REST = "rest"  # The state that is not tensors, as the bytes of JSON.


class Optimizer:
    """Muon takes the parameters named in `hidden` that are matrices, and leaves the others to AdamW."""

    def __init__(self, parameters: Mapping[str, Parameter], settings: OptimizerSettings, hidden: Collection[str]):
        self.parameters = dict(parameters)
        self._matrices = {name for name, x in parameters.items() if name in hidden and x.ndim == 2}
        self._settings, self._members = settings, self._build(settings)

    def configure(self, settings: OptimizerSettings) -> None:
        if settings != self._settings:
            before, self._members, self._settings = self._members, self._build(settings), settings
            for old, new in zip(before, self._members, strict=True):
                new.state = old.state

    def step(self, lr: float) -> None:
        for group in self._groups():
            group["lr"] = lr
        for member in self._members:
            member.step()

    def state(self) -> Iterator[tuple[str, Tensor]]:
        scalars: dict[str, Any] = {}
        for name, state, _ in self._states():
            for kind, value in sorted(state.items()):
                if isinstance(value, Tensor):
                    yield f"{name}/{kind}", value
                else:
                    scalars[f"{name}/{kind}"] = value
        # Some optimisers keep running estimates beside their constants.
        groups = [{key: x for key, x in member.param_groups[0].items() if key != "params"} for member in self._members]
        rest = json.dumps({"settings": asdict(self._settings), "groups": groups, "scalars": scalars})
        yield _REST, torch.frombuffer(bytearray(rest.encode()), dtype=torch.uint8)

    def load(self, stored: StoredSnapshot, prefix: str) -> None:
        """What `state` gave, with `prefix` before each name. The settings become those of that time."""
        rest = json.loads(stored.read(prefix + _REST).numpy().tobytes())
        self._settings = OptimizerSettings(**rest["settings"] | {"betas": tuple(rest["settings"]["betas"])})
        self._members = self._build(self._settings)
        for member, constants in zip(self._members, rest["groups"], strict=True):
            for group in member.param_groups:
                group.update(constants)
        states = {name: state for name, state, _ in self._states()}
        tensors = {key.removeprefix(prefix) for key in stored.shapes if key.startswith(prefix)} - {_REST}
        for key in [*rest["scalars"], *sorted(tensors)]:
            name, _, kind = key.rpartition("/")
            is_tensor, parameter = key in tensors, self.parameters[name]
            states[name][kind] = _read_state(stored, prefix + key, parameter) if is_tensor else rest["scalars"][key]
        self.follow_parameters()

    def follow_parameters(self) -> None:
        """Bring the state to the parameters' device. As in torch, a step count stays behind unless it is fused."""
        for name, state, group in self._states():
            for kind, value in state.items():
                if isinstance(value, Tensor) and (kind != "step" or group.get("fused") or group.get("capturable")):
                    state[kind] = value.to(self.parameters[name].device)

    def _groups(self) -> list[dict[str, Any]]:
        return [group for member in self._members for group in member.param_groups]

    def _states(self) -> Iterator[tuple[str, dict[str, Any], dict[str, Any]]]:
        names = {id(parameter): name for name, parameter in self.parameters.items()}
        for member in self._members:
            for group in member.param_groups:
                yield from ((names[id(parameter)], member.state[parameter], group) for parameter in group["params"])

    def _build(self, settings: OptimizerSettings) -> list[torch.optim.Optimizer]:
        if settings.name not in ("adamw", "muon"):
            module, _, name = settings.name.rpartition(".")
            kind = getattr(importlib.import_module(module), name)
            return [kind(_by_mesh(self.parameters.values()), lr=settings.lr, **settings.options)]
        for_muon = self._matrices if settings.name == "muon" else set()
        matrices, others = ([x for n, x in self.parameters.items() if (n in for_muon) == side] for side in (1, 0))
        common: dict[str, Any] = {"lr": settings.lr, "weight_decay": settings.weight_decay}
        members: list[torch.optim.Optimizer] = []
        if others:
            members.append(
                torch.optim.AdamW(_by_mesh(others), betas=settings.betas, eps=settings.eps, fused=True, **common)
            )
        if matrices:  # Scaled so that one learning rate serves both.
            options: dict[str, Any] = {"adjust_lr_fn": "match_rms_adamw"} | settings.options
            members.append(torch.optim.Muon(_by_mesh(matrices), **common, **options))
        return members


def _by_mesh(parameters: Iterable[Parameter]) -> list[dict[str, Any]]:
    """Parameter groups. One kernel for many tensors needs them all on the same mesh."""
    groups: dict[Any, list[Parameter]] = {}
    for parameter in parameters:
        groups.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
    return [{"params": group} for group in groups.values()]


def _read_state(stored: StoredSnapshot, key: str, parameter: Tensor) -> Tensor:
    """Sharded like the parameter if it has its shape, and otherwise whole on every rank."""
    if not isinstance(parameter, DTensor) or not stored.shapes[key]:
        return stored.read(key)
    if stored.shapes[key] != parameter.shape:
        return DTensor.from_local(stored.read(key), parameter.device_mesh)
    state = torch.empty_like(parameter)
    fill(state, partial(stored.read, key))
    return state


def check_optimizer(settings: OptimizerSettings, key: str, matrix: Tensor | None = None) -> None:
    """Take a step with it on one small matrix, which may be sharded, so that a fault shows before any work is done."""
    weight = Parameter(torch.ones(2, 2) if matrix is None else matrix)
    weight.grad, where = torch.ones_like(weight), "" if matrix is None else " on sharded weights"
    try:
        optimizer = Optimizer({"weight": weight}, settings, ["weight"])
        optimizer.step(settings.lr)
    except Exception as error:
        raise InputError(f"{key}: {settings.name} cannot be built or take a step{where} ({brief(error)})") from None
    try:
        list(optimizer.state())
    except TypeError as error:
        raise InputError(f"{key}: the state of {settings.name} cannot be saved ({error})") from None
