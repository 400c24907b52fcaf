"""Tensor and sequence parallelism with torch's styles. Between the sharded layers, tensors are plain and local."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard, distribute_module
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from pawl.components.models.structure import layers_of
from pawl.components.trainers.sharding.plan import Plan

_PER_TOKEN_INPUT = "per_layer_input"  # Gemma 4 gives each layer an embedding of the tokens beside the hidden states.


def divide_tensors(module: Any, plan: Plan, mesh: DeviceMesh, divides_tokens: bool) -> list[nn.Module]:
    """Apply the plan. Return the modules whose parameters get only a part of their gradient on each rank."""
    between: Placement = Shard(-2) if divides_tokens else Replicate()
    see_all_tokens = {part for name in plan.gathering for part in module.get_submodule(name).modules()}
    partial: list[nn.Module] = []
    for name, style in plan.styles.items():
        layer = module.get_submodule(name)
        if style == "replicated_with_grad_allreduce":
            partial += layer.modules()
        else:
            _divide_linear(layer, style, mesh, Replicate() if layer in see_all_tokens else between)
    for attention in map(module.get_submodule, plan.divided_heads):
        if hasattr(attention, "kv_a_proj_with_mqa"):
            _share_rotary_key(attention, mesh)
        if hasattr(attention, "sinks"):
            _divide_sinks(attention, mesh)
            partial.append(attention)
    for name in plan.blocks:
        # The input stays a DTensor, so that the layers that read it add up their gradients before a single reduction.
        _on_input(module.get_submodule(name), lambda x: _moved(x, mesh, between, Replicate()))
        if name.endswith("feed_forward.shared_expert"):  # Llama 4 adds to this output in place, which DTensor forbids.
            _on_output(module.get_submodule(name), torch.clone)
    if plan.divides_vocabulary:
        _divide_vocabulary(module, mesh)
    if divides_tokens:
        _divide_tokens(module, plan, mesh)
        partial += [part for layer in layers_of(module) for part in layer.modules() if part not in see_all_tokens]
    return [part for part in partial if not any(isinstance(x, DTensor) for x in part.parameters(recurse=False))]


def _divide_tokens(module: Any, plan: Plan, mesh: DeviceMesh) -> None:
    def split(values: Tensor) -> Tensor:
        return _moved(values, mesh, Replicate(), Shard(-2)).to_local()

    def gather(values: Tensor) -> Tensor:
        return _moved(values, mesh, Shard(-2), Replicate()).to_local()

    layers = layers_of(module)
    _on_input(layers[0], split)
    _on_output(layers[-1], gather)
    for layer in layers:
        if _PER_TOKEN_INPUT in (names := list(inspect.signature(layer.forward).parameters)):
            _on_input(layer, split, names.index(_PER_TOKEN_INPUT), _PER_TOKEN_INPUT)
    for part in map(module.get_submodule, plan.gathering):
        _on_input(part, gather)
        _on_output(part, split)


def _share_rotary_key(attention: Any, mesh: DeviceMesh) -> None:
    """Sum the gradient of latent attention's rotary key, which every head reads with no sharded layer in between."""

    def change(compressed: Tensor) -> Tensor:
        latent, rotary = compressed.split([attention.kv_lora_rank, attention.qk_rope_head_dim], -1)
        return torch.cat([latent, DTensor.from_local(rotary, mesh).to_local(grad_placements=[Partial()])], -1)

    _on_output(attention.kv_a_proj_with_mqa, change)


def _divide_sinks(attention: Any, mesh: DeviceMesh) -> None:
    """Hide the parameter behind this rank's part of it while the layer runs."""

    def hide(*_: Any) -> None:
        vars(attention)["sinks"] = attention.sinks.chunk(mesh.size())[mesh.get_local_rank()]

    def reveal(*_: Any) -> None:
        vars(attention).pop("sinks", None)

    attention.register_forward_pre_hook(hide)
    attention.register_forward_hook(reveal, always_call=True)  # A recomputation ends early, with an exception.


def _divide_linear(layer: Any, style: str, mesh: DeviceMesh, between: Placement) -> None:
    """Shard a linear layer. Of its adapter's two matrices, only the one on the sharded side is sharded with it."""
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


def _on_input(
    module: nn.Module, change: Callable[[Tensor], Tensor], place: int = 0, name: str = "hidden_states"
) -> None:
    """Change the argument that is at `place`, or else has the keyword `name`, unless it is None."""

    def hook(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if (given := args[place] if place < len(args) else kwargs.get(name)) is None:
            return args, kwargs
        if place < len(args):
            return (*args[:place], change(given), *args[place + 1 :]), kwargs
        return args, kwargs | {name: change(given)}

    module.register_forward_pre_hook(hook, with_kwargs=True)


def _on_output(module: nn.Module, change: Callable[[Tensor], Tensor]) -> None:
    module.register_forward_hook(lambda _, __, x: (change(x[0]), *x[1:]) if isinstance(x, tuple) else change(x))
