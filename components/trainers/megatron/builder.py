"""The builder of the small parts that all layers have. It places each parameter in the stock model's weights."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from torch import Tensor, nn
from torch.nn.functional import layer_norm, rms_norm

from pawl.components.models.named_weights import weight_slots
from pawl.components.models.precision import float32_parameters
from pawl.components.trainers.megatron.placement import Block, Cut, ParameterPlacement, overlap, row_width, stacked
from pawl.components.trainers.megatron.stock_parts import first_of, megatron_layers

# What a rank gives to a weight that every tensor-parallel rank has: its tokens, which are all tokens unless the ranks
# divide the sequence, or its heads of all tokens, or everything.
Sees = Literal["own_tokens", "own_heads", "everything"]


class Box(NamedTuple):
    """`height` rows of a stock tensor, from `origin` on. `Block` explains the axis."""

    stock: Tensor
    origin: tuple[int, ...]
    height: int
    axis: int = 0

    @classmethod
    def of_rows(cls, stock: Tensor, rows: range) -> "Box":
        return cls(stock, (rows.start, *[0] * (stock.ndim - 1)), len(rows))


class Outputs(NamedTuple):
    """Consecutive output features of a stock linear layer or convolution."""

    layer: Any
    span: range

    @classmethod
    def of(cls, layer: Any) -> "Outputs":
        return cls(layer, range(len(layer.weight)))

    def split(self, *lengths: int) -> list["Outputs"]:
        return [Outputs(self.layer, self.span[part.start : part.stop]) for part in stacked(lengths)]

    def chunks(self, count: int) -> list["Outputs"]:
        return self.split(*[len(self.span) // count] * count)


def own_span(length: int, ranks: dist.ProcessGroup) -> range:
    """Return this rank's equal part of `length` items."""
    return range(length * ranks.rank() // ranks.size(), length * (ranks.rank() + 1) // ranks.size())


class ZeroCentredNorm(nn.Module):
    """A norm that multiplies by 1 plus its weight. It works in float32, where that sum keeps the weight's digits."""

    def __init__(self, width: int, eps: float, dtype: torch.dtype, subtracts_mean: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width, dtype=dtype))
        self.bias = nn.Parameter(torch.empty(width, dtype=dtype)) if subtracts_mean else None
        self._eps = eps

    def forward(self, hidden: Tensor) -> Tensor:
        scale = self.weight.float() + 1
        if self.bias is None:
            return rms_norm(hidden.float(), scale.shape, scale, self._eps).to(hidden.dtype)
        return layer_norm(hidden.float(), scale.shape, scale, self.bias.float(), self._eps).to(hidden.dtype)


class Builder:
    """Builds the parts of one stage after the untouched `stock` model, and collects their `placements`.

    `trained_as` gives the name under which a stock weight is trained.
    """

    def __init__(self, stock: Any, config: Any, device: torch.device, trained_as: Callable[[str], str]) -> None:
        self.stock, self.decoder, self.config, self.device = stock, stock.get_decoder(), config, device
        self.layers = megatron_layers(self.decoder.config)
        self.groups: Any = ProcessGroupCollection.use_mpu_process_groups()
        self.placements: list[ParameterPlacement] = []
        self.column_class, self.row_class = _linear_classes(bool(config.fp8))
        self._names = {slot.tensor: trained_as(name) for name, slot in weight_slots(stock).items()}
        self._wide = float32_parameters(stock)

    def config_with(self, **changes: Any) -> Any:
        """Return Megatron's configuration for one part, since layers may differ in their sizes."""
        config = copy.copy(self.config)
        vars(config).update(changes)
        return config

    def dtype_of(self, stock: Tensor) -> torch.dtype:
        is_rounded = isinstance(stock, nn.Parameter) and stock not in self._wide
        return self.config.params_dtype if is_rounded else torch.float32

    def parameter(self, *shape: int) -> nn.Parameter:
        return nn.Parameter(torch.empty(shape, dtype=self.config.params_dtype, device=self.device))

    def own(self, outputs: Outputs) -> Outputs:
        """Return this tensor-parallel rank's part."""
        return outputs.chunks(self.groups.tp.size())[self.groups.tp.rank()]

    def own_of_all(self, outputs: Sequence[Outputs]) -> list[Outputs]:
        """Return this tensor-parallel rank's part of the concatenated `outputs`."""
        lengths = [len(part.span) for part in outputs]
        own, parts = own_span(sum(lengths), self.groups.tp), []
        for part, place in zip(outputs, stacked(lengths), strict=True):
            if held := overlap(own, place):
                parts.append(Outputs(part.layer, part.span[held.start - place.start : held.stop - place.start]))
        return parts

    def place(self, parameter: Tensor, boxes: Sequence[Box], cut: Cut = None, is_copy: bool = False) -> None:
        """Note that `parameter` is these boxes, one below the other."""
        blocks, replica = self._blocks(parameter, boxes), self.groups.dp_cp.rank()
        self.placements.append(ParameterPlacement(parameter, blocks, is_copy, replica, cut))

    def place_experts(self, parameter: Tensor, boxes: Sequence[Box], cut: Cut = None) -> None:
        vars(parameter)["allreduce"] = False  # Megatron then sums its gradient over the ranks with the same experts.
        blocks, replica = self._blocks(parameter, boxes), self.groups.expt_dp.rank()
        self.placements.append(ParameterPlacement(parameter, blocks, False, replica, cut))

    def place_copy(self, parameter: Tensor, stock: Tensor, sees: Sees = "own_tokens") -> None:
        """Note that every tensor-parallel rank has all of `stock`."""
        ranks, blocks = self.groups.tp, self._blocks(parameter, [Box.of_rows(stock, range(len(stock)))])
        # Megatron adds up the ranks' gradients of a parameter with this mark.
        vars(parameter)["sequence_parallel"] = sees == "own_tokens" and self.config.sequence_parallel
        partial = ranks if sees == "own_heads" and ranks.size() > 1 else None
        placement = ParameterPlacement(parameter, blocks, ranks.rank() > 0, self.groups.dp_cp.rank(), None, partial)
        self.placements.append(placement)

    def place_outputs(self, layer: Any, outputs: Sequence[Outputs]) -> None:
        """Note that `layer` computes these features of stock layers."""
        self.place(layer.weight, [Box.of_rows(part.layer.weight, part.span) for part in outputs], "outputs")
        if outputs[0].layer.bias is not None:
            self.place(layer.bias, [Box.of_rows(part.layer.bias, part.span) for part in outputs])

    def place_inputs(self, layer: Any, stock: Any) -> None:
        """Note that `layer` is the part of a stock linear layer that reads this rank's features."""
        first = own_span(stock.in_features, self.groups.tp).start
        self.place(layer.weight, [Box(stock.weight, (0, first), stock.out_features)], "inputs")
        if stock.bias is not None:
            self.place_copy(layer.bias, stock.bias)

    def own_entries(self, stock: Tensor) -> nn.Parameter:
        """Return this tensor-parallel rank's part of a vector."""
        span = own_span(len(stock), self.groups.tp)
        self.place(parameter := self.parameter(len(span)), [Box.of_rows(stock, span)])
        return parameter

    def column_linear(self, outputs: Sequence[Outputs]) -> nn.Module:
        """Return the linear layer that gathers the tokens, and computes these features on this rank."""
        stock, width = outputs[0].layer, sum(len(part.span) for part in outputs) * self.groups.tp.size()
        layer = self.column_class(stock.in_features, width, gather_output=False, **self._linear_options(stock))
        self.place_outputs(layer, outputs)
        return layer

    def row_linear(self, stock: Any) -> nn.Module:
        """Return the linear layer that reads this rank's features, and sums its outputs over the ranks."""
        options = self._linear_options(stock)
        layer = self.row_class(stock.in_features, stock.out_features, input_is_parallel=True, **options)
        self.place_inputs(layer, stock)
        return layer

    def copied_linear(self, stock: Any) -> nn.Module:
        """Return a narrow linear layer that is not divided, or the identity if `stock` is no linear layer."""
        if not isinstance(stock, nn.Linear):
            return nn.Identity()
        sizes = stock.in_features, stock.out_features, stock.bias is not None
        layer = nn.utils.skip_init(nn.Linear, *sizes, device=self.device, dtype=self.config.params_dtype)
        return self._placed_as(layer, stock, "own_tokens")

    def norm(self, stock: Any, sees: Sees = "own_tokens") -> nn.Module:
        """Return a norm like `stock`, or the identity for None. Megatron's own refuse sequence parallelism."""
        if stock is None:
            return nn.Identity()
        if not hasattr(stock, "weight"):
            return stock
        sizes, dtype = (len(stock.weight), first_of(stock, "variance_epsilon", "eps")), self.config.params_dtype
        if self.layers.norm_kind == "rms":
            return self._placed_as(nn.RMSNorm(*sizes, dtype=dtype), stock, sees)
        subtracts_mean = self.layers.norm_kind == "zero_centred_layer"
        return self._placed_as(ZeroCentredNorm(*sizes, dtype, subtracts_mean), stock, sees)

    def _placed_as(self, module: nn.Module, stock: nn.Module, sees: Sees) -> nn.Module:
        for name, parameter in module.named_parameters():
            self.place_copy(parameter, stock.get_parameter(name), sees)
        return module

    def _linear_options(self, stock: Any) -> dict[str, Any]:
        fixed = {"config": self.config, "init_method": self.config.init_method, "tp_group": self.groups.tp}
        return fixed | {"bias": stock.bias is not None, "skip_bias_add": False, "is_expert": False}

    def _blocks(self, parameter: Tensor, boxes: Sequence[Box]) -> list[Block]:
        columns = range(row_width(parameter))
        return [
            Block(rows, columns, self._names[box.stock], tuple(box.stock.shape), box.origin, box.axis)
            for box, rows in zip(boxes, stacked(box.height for box in boxes), strict=True)
        ]


def with_bias(output: Tensor, bias: Tensor | None) -> Tensor:
    """Finish what a part of Megatron returns, which may leave its bias for the caller to add."""
    return output if bias is None else output + bias


def _linear_classes(in_fp8: bool) -> tuple[Any, Any]:
    if not in_fp8:
        return ColumnParallelLinear, RowParallelLinear
    from megatron.core.extensions.transformer_engine import TEColumnParallelLinear, TERowParallelLinear

    return TEColumnParallelLinear, TERowParallelLinear
