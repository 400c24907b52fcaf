"""Tensor and sequence parallelism, with torch's styles. Between the divided layers, tensors are plain and local."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_module
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from pawl.components.models.structure import layers_of
from pawl.components.trainers.sharding.plan import Plan


def divide_tensors(module: Any, plan: Plan, mesh: DeviceMesh, divides_tokens: bool) -> list[nn.Module]:
    """Returns the modules whose own weights get only a part of their gradient on each rank."""
    between: Placement = Shard(-2) if divides_tokens else Replicate()
    partial: list[nn.Module] = []
    for name, style in plan.styles.items():
        layer = module.get_submodule(name)
        if style == "replicated_with_grad_allreduce":
            partial += layer.modules()
        else:
            _divide_linear(layer, style, mesh, between)
    for name in plan.blocks:
        # A DTensor, so that the layers that read it add up their gradients before the one reduction.
        _on_input(module.get_submodule(name), lambda x: _moved(x, mesh, between, Replicate()))
    if plan.divides_vocabulary:
        _divide_vocabulary(module, mesh)
    if divides_tokens:
        layers = layers_of(module)
        _on_input(layers[0], lambda x: _moved(x, mesh, Replicate(), between).to_local())
        _on_output(layers[-1], lambda x: _moved(x, mesh, between, Replicate()).to_local())
        partial = [part for layer in layers for part in layer.modules()]
    return [part for part in partial if not any(isinstance(x, DTensor) for x in part.parameters(recurse=False))]


def _divide_linear(layer: Any, style: str, mesh: DeviceMesh, between: Placement) -> None:
    """Of an adapter's two matrices, the one at the divided side is divided with it, and the other is whole."""
    base, downs, ups = layer, [], []
    if hasattr(layer, "lora_A"):
        base, downs, ups = layer.base_layer, list(layer.lora_A.values()), list(layer.lora_B.values())
    if style.startswith("colwise"):
        for linear in (base, *ups):
            output = Shard(-1) if style == "colwise" else Replicate()
            parallelize_module(linear, mesh, ColwiseParallel(output_layouts=output), src_data_rank=None)
        for linear in downs:
            distribute_module(linear, mesh)
            _on_input(linear, lambda x: x if isinstance(x, DTensor) else DTensor.from_local(x, mesh))
    else:
        for linear in (base, *downs):
            given = Shard(-1) if style == "rowwise" else Replicate()
            rowwise = RowwiseParallel(input_layouts=given, output_layouts=between)
            parallelize_module(linear, mesh, rowwise, src_data_rank=None)


def _divide_vocabulary(module: Any, mesh: DeviceMesh) -> None:
    table, head = module.get_input_embeddings(), module.get_output_embeddings()
    is_tied = head is not None and head.weight is table.weight
    buffers = dict(table.named_buffers())  # Such as Gemma's scale, which may stay a plain number.
    table._buffers.clear()
    parallelize_module(table, mesh, RowwiseParallel(input_layouts=Replicate()), src_data_rank=None)
    table._buffers.update(buffers)
    if head is not None:
        parallelize_module(head, mesh, ColwiseParallel(), src_data_rank=None)
    if is_tied:
        head.weight = table.weight


def _moved(values: Tensor, mesh: DeviceMesh, before: Placement, after: Placement) -> DTensor:
    return DTensor.from_local(values, mesh, [before]).redistribute(placements=[after])


def _on_input(module: nn.Module, change: Callable[[Tensor], Tensor]) -> None:
    def hook(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if args:
            return (change(args[0]), *args[1:]), kwargs
        return args, kwargs | {"hidden_states": change(kwargs["hidden_states"])}

    module.register_forward_pre_hook(hook, with_kwargs=True)


def _on_output(module: nn.Module, change: Callable[[Tensor], Tensor]) -> None:
    module.register_forward_hook(lambda _, __, x: (change(x[0]), *x[1:]) if isinstance(x, tuple) else change(x))
