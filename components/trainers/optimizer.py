"""The optimiser of one role of a model, with its float32 master weights, and its state as named tensors."""

import importlib
import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn import Parameter

from pawl.components.config.optimisation import OptimizerSettings
from pawl.components.errors import InputError, brief
from pawl.components.models.offline_import import import_bitsandbytes
from pawl.components.models.precision import Unrounded
from pawl.components.models.shards import fill
from pawl.components.trainers.snapshot import StoredSnapshot

REST = "rest"  # The name under which a checkpoint holds the state that is not tensors, as the bytes of JSON.
_STORED_SETTINGS = ("name", "lr", "betas", "eps", "weight_decay", "options")  # These keys are a stored format.
_IS_UNDECAYED = "is_undecayed"
_UNDECAYED: dict[str, Any] = {"weight_decay": 0.0, _IS_UNDECAYED: True}


class Optimizer:
    """One or two torch optimisers. Muon takes the matrices that `hidden` names, and leaves the rest to AdamW.

    A bfloat16 parameter gets a float32 master copy, which takes the steps and is then rounded into the parameter. Its
    gradient is summed in float32. Any other parameter serves as its own master.
    """

    def __init__(
        self,
        parameters: Mapping[str, Parameter],
        settings: OptimizerSettings,
        hidden: Collection[str],
        unrounded: Unrounded | None = None,
    ) -> None:
        self.parameters = dict(parameters)
        self.masters = {name: _master_of(x, unrounded or {}) for name, x in parameters.items()}
        self._rounded = [(x, self.masters[name]) for name, x in parameters.items() if x is not self.masters[name]]
        self._matrices = {name for name, x in parameters.items() if name in hidden and x.ndim == 2}
        self._settings, self._members = settings, self._build(settings)

    def configure(self, settings: OptimizerSettings) -> None:
        if settings != self._settings:
            before, self._members, self._settings = self._members, self._build(settings), settings
            for old, new in zip(before, self._members, strict=True):
                new.state = old.state

    def step(self, lr: float) -> None:
        for parameter, master in self._rounded:
            master.grad = parameter.grad
        for member in self._members:
            for group in member.param_groups:
                group["lr"] = lr
            member.step()
        for _, master in self._rounded:
            master.grad = None
        self.publish()

    @torch.no_grad()
    def publish(self) -> None:
        """Round the masters into the model's parameters, in place."""
        if self._rounded:
            torch._foreach_copy_([x for x, _ in self._rounded], [master for _, master in self._rounded])

    def tensors(self) -> list[Tensor]:
        """Return the master weights and every state tensor that is not a scalar."""
        state = (x for _, each, _ in self._states() for x in each.values() if isinstance(x, Tensor) and x.ndim)
        return [*self.masters.values(), *state]

    def state(self) -> Iterator[tuple[str, Tensor]]:
        scalars: dict[str, Any] = {}
        for name, state, _ in self._states():
            for kind, value in sorted(state.items()):
                if isinstance(value, Tensor):
                    yield f"{name}/{kind}", value
                else:
                    scalars[f"{name}/{kind}"] = value
        # Some optimisers keep running estimates beside their constants.
        first = (member.param_groups[0] for member in self._members)
        groups = [{key: x for key, x in group.items() if key not in ("params", _IS_UNDECAYED)} for group in first]
        yield REST, encode_rest(self._settings, groups, scalars)

    def load(self, stored: StoredSnapshot, prefix: str) -> None:
        """Load what `state` yielded, stored with `prefix` before each name. The stored settings replace the current."""
        rest = read_rest(stored, prefix)
        settings = {name: rest["settings"][name] for name in _STORED_SETTINGS}
        settings["betas"] = tuple(settings["betas"])
        self._settings = replace(self._settings, **settings)
        self._members = self._build(self._settings)
        for member, constants in zip(self._members, rest["groups"], strict=True):
            for group in member.param_groups:
                group.update(constants | _UNDECAYED if group.get(_IS_UNDECAYED) else constants)
        states = {name: state for name, state, _ in self._states()}
        tensors = {key.removeprefix(prefix) for key in stored.shapes if key.startswith(prefix)} - {REST}
        for key in [*rest["scalars"], *sorted(tensors)]:
            name, _, kind = key.rpartition("/")
            if name not in self.masters:  # A checkpoint may hold the state of towers that no token passed through.
                continue
            is_tensor, parameter = key in tensors, self.masters[name]
            states[name][kind] = _read_state(stored, prefix + key, parameter) if is_tensor else rest["scalars"][key]
        # The state moves to the masters' device. As in torch, a step count stays behind unless it is fused.
        for name, state, group in self._states():
            for kind, value in state.items():
                if isinstance(value, Tensor) and (kind != "step" or group.get("fused") or group.get("capturable")):
                    state[kind] = value.to(self.masters[name].device)

    def _states(self) -> Iterator[tuple[str, dict[str, Any], dict[str, Any]]]:
        names = {id(parameter): name for name, parameter in self.masters.items()}
        for member in self._members:
            for group in member.param_groups:
                yield from ((names[id(parameter)], member.state[parameter], group) for parameter in group["params"])

    def _build(self, settings: OptimizerSettings) -> list[torch.optim.Optimizer]:
        if settings.name not in ("adamw", "muon"):
            module, _, name = settings.name.rpartition(".")
            if module.startswith("bitsandbytes."):
                import_bitsandbytes()
            kind = getattr(importlib.import_module(module), name)
            return [kind(_groups(self.masters.values(), settings), lr=settings.lr, **settings.options)]
        for_muon = self._matrices if settings.name == "muon" else set()
        matrices = [x for name, x in self.masters.items() if name in for_muon]
        others = [x for name, x in self.masters.items() if name not in for_muon]
        common: dict[str, Any] = {"lr": settings.lr, "weight_decay": settings.weight_decay}
        members: list[torch.optim.Optimizer] = []
        if others:
            adam = torch.optim.AdamW(
                _groups(others, settings), betas=settings.betas, eps=settings.eps, fused=True, **common
            )
            members.append(adam)
        if matrices:  # Muon's steps are scaled so that one learning rate serves both optimisers.
            options: dict[str, Any] = {"adjust_lr_fn": "match_rms_adamw"} | settings.options
            members.append(torch.optim.Muon(_groups(matrices, settings), **common, **options))
        return members


def encode_rest(settings: OptimizerSettings, groups: list[dict[str, Any]], scalars: dict[str, Any]) -> Tensor:
    """Return the settings, the parameter groups' constants and the scalar state as a tensor of JSON bytes."""
    stored = {name: getattr(settings, name) for name in _STORED_SETTINGS}
    rest = json.dumps({"settings": stored, "groups": groups, "scalars": scalars})
    return torch.frombuffer(bytearray(rest.encode()), dtype=torch.uint8)


def read_rest(stored: StoredSnapshot, prefix: str) -> dict[str, Any]:
    return json.loads(stored.read(prefix + REST).numpy().tobytes())


def _master_of(parameter: Parameter, unrounded: Unrounded) -> Parameter:
    if parameter.dtype != torch.bfloat16:
        return parameter
    parameter.grad_dtype = torch.float32
    return Parameter(unrounded.get(parameter, parameter.detach()).to(parameter.device, torch.float32))


def _groups(parameters: Iterable[Parameter], settings: OptimizerSettings) -> list[dict[str, Any]]:
    """Return a parameter group for each device mesh, because a fused kernel needs all its tensors on one mesh.

    Vectors that are exempt from weight decay get groups of their own, which come last.
    """
    groups: dict[tuple[bool, Any], list[Parameter]] = {}
    for x in parameters:
        groups.setdefault((x.ndim < 2 and not settings.decay_vectors, getattr(x, "device_mesh", None)), []).append(x)
    in_order = sorted(groups, key=lambda key: key[0])
    return [{"params": groups[key]} | (_UNDECAYED if key[0] else {}) for key in in_order]


def _read_state(stored: StoredSnapshot, key: str, parameter: Tensor) -> Tensor:
    """Read a state tensor: sharded like the parameter if it has the parameter's shape, and otherwise replicated."""
    if not isinstance(parameter, DTensor) or not stored.shapes[key]:
        return stored.read(key)
    if stored.shapes[key] != parameter.shape:
        return DTensor.from_local(stored.read(key), parameter.device_mesh)
    state = torch.empty_like(parameter)
    fill(state, partial(stored.read, key))
    return state


def check_optimizer(settings: OptimizerSettings, key: str, matrix: Tensor | None = None) -> None:
    """Take a step on one small matrix, which may be sharded, so that a bad optimiser fails before any work is done."""
    weight = Parameter(torch.ones(2, 2) if matrix is None else matrix)
    weight.grad, where = torch.ones_like(weight), "" if matrix is None else " on sharded weights"
    try:
        optimizer = Optimizer({"weight": weight}, settings, ["weight"])
        optimizer.step(settings.lr)
    except Exception as error:
        raise InputError(f"{settings.name} cannot be built or take a step{where} ({brief(error)})", key=key) from None
    try:
        list(optimizer.state())
    except TypeError as error:
        raise InputError(f"the state of {settings.name} cannot be saved ({error})", key=key) from None
