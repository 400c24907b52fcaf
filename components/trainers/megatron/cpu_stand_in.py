"""The patches that let Megatron, which assumes CUDA, run on a CPU over gloo. A GPU run never imports this.

Megatron's modules get a private `torch` in which CUDA means the CPU, so other code sees no change.
"""

import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor


class _Amended:
    """A module with some of its names replaced."""

    def __init__(self, module: ModuleType, **replacements: Any) -> None:
        vars(self).update(replacements, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


class _Finished:
    """A stream or an event. On a CPU all work is done when its call returns."""

    def wait_stream(self, other: "_Finished") -> None: ...

    def synchronize(self) -> None: ...

    def record_event(self) -> "_Finished":
        return self


def _on_cpu(factory: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *args, **options: factory(*args, **options | {"device": "cpu"})


def _gather_uneven(outputs: list[Tensor], local: Tensor, group: dist.ProcessGroup) -> None:
    """Gather tensors of different sizes, which gloo cannot do itself."""
    outputs[group.rank()].copy_(local)
    for source, output in enumerate(outputs):
        dist.broadcast(output, group=group, group_src=source)


def _scatter_uneven(output: Tensor, parts: list[Tensor], group: dist.ProcessGroup) -> None:
    total = torch.cat(parts)
    dist.all_reduce(total, group=group)
    output.copy_(total.split([len(part) for part in parts])[group.rank()])


_NO_STATE = torch.empty(0, dtype=torch.uint8)  # With dropout off, nothing draws from the device's generator.
_CUDA = _Amended(
    torch.cuda,
    current_device=lambda: torch.device("cpu"),
    synchronize=lambda: None,
    Stream=_Finished,
    current_stream=_Finished,
    stream=nullcontext,
    is_current_stream_capturing=lambda: False,
    manual_seed=lambda seed: None,
    get_rng_state=lambda: _NO_STATE,
)
_TORCH = _Amended(
    torch,
    cuda=_CUDA,
    distributed=_Amended(dist, all_gather=_gather_uneven, reduce_scatter=_scatter_uneven),
    zeros=_on_cpu(torch.zeros),
    tensor=_on_cpu(torch.tensor),
)
_REPLACED = {
    "tensor_parallel.random._get_cuda_rng_state": lambda **_: _NO_STATE,
    "tensor_parallel.random._set_cuda_rng_state": lambda state, **_: None,
    "transformer.moe.token_dispatcher.maybe_move_tensor_to_cpu": (
        lambda x, as_numpy=False, **_: x.numpy() if as_numpy and x is not None else x
    ),
}


@contextmanager
def standing_in() -> Iterator[None]:
    """Patch Megatron while a trainer is built. Its modules stay patched afterwards, but `Tensor` is restored."""
    with patch.object(torch, "compile", lambda function: function):  # Megatron's fused functions need a compiler.
        for part in ("models.gpt", "optimizer", "pipeline_parallel"):
            importlib.import_module(f"megatron.core.{part}")
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.core.") and vars(module).get("torch") is torch:
            vars(module)["torch"] = _TORCH
    for path, replacement in _REPLACED.items():
        owner, _, name = path.rpartition(".")
        setattr(sys.modules[f"megatron.core.{owner}"], name, replacement)

    # Megatron warns once about a CUDA setting, so mark that warning as already given.
    sys.modules["megatron.core.tensor_parallel.layers"].linear_with_grad_accumulation_and_async_allreduce.warned = True

    def type_on_cuda(tensor: Tensor, *args: Any) -> Any:
        kind = torch._C.TensorBase.type(tensor, *args)
        return kind if args else kind.replace("torch.", "torch.cuda.")

    with patch.object(Tensor, "cuda", lambda tensor: tensor), patch.object(Tensor, "type", type_on_cuda):
        yield
