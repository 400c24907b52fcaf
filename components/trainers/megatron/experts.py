"""A mixture of experts: the stock router, Megatron's exchange of tokens, and grouped products over a rank's experts.

Megatron's router lacks some families' rules, and its grouped experts need Transformer Engine or another GPU package.
"""

import copy
from dataclasses import replace
from typing import Any

import torch
from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher
from torch import Tensor, nn
from torch.nn.functional import grouped_mm, pad
from torch.nn.utils.parametrize import register_parametrization

from pawl.components.core.hardware import to_device
from pawl.components.models.named_weights import weight_slots
from pawl.components.models.routers import Router
from pawl.components.trainers.megatron.builder import Box, Builder, own_span
from pawl.components.trainers.megatron.mlp import DenseMlp
from pawl.components.trainers.megatron.placement import Cut
from pawl.components.trainers.megatron.row import Row
from pawl.components.trainers.megatron.stock_parts import expert_width, routed_experts, shared_expert

_ALIGNMENT = 16  # A grouped product takes rows that are a multiple of this many bytes long.


def grouped_product(inputs: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """Multiply each expert's rows of `inputs` by its one of `matrices` [experts, in, out]. Its rows stop at `ends`."""
    if not len(inputs):  # No kernel is launched for no rows, but the weights still get a gradient.
        return inputs @ matrices[0]
    width, (more_in, more_out) = matrices.shape[2], (-n % (_ALIGNMENT // inputs.itemsize) for n in matrices.shape[1:])
    if not (more_in or more_out):
        return grouped_mm(inputs, matrices, offs=ends)
    return grouped_mm(pad(inputs, (0, more_in)), pad(matrices, (0, more_out, 0, more_in)), offs=ends)[:, :width]


class GroupedLinear(nn.Module):
    """One linear layer of each of this rank's experts, in the stock layout. The rank has these `spans` of features."""

    def __init__(self, builder: Builder, stock: Tensor, is_transposed: bool, cut: Cut, spans: list[range]) -> None:
        super().__init__()
        self.is_transposed, experts = is_transposed, own_span(len(stock), builder.groups.ep)
        if (cut == "outputs") != is_transposed:  # The features are the stock matrices' rows.
            self.weight = builder.parameter(len(experts), sum(map(len, spans)), stock.shape[2])
            boxes = [Box(stock, (expert, span.start, 0), len(span), 1) for expert in experts for span in spans]
        else:
            (span,) = spans
            self.weight = builder.parameter(len(experts), stock.shape[1], len(span))
            boxes = [Box(stock, (expert, 0, span.start), stock.shape[1], 1) for expert in experts]
        builder.place_experts(self.weight, boxes, cut)

    def forward(self, inputs: Tensor, ends: Tensor) -> Tensor:
        return grouped_product(inputs, self.weight if self.is_transposed else self.weight.mT, ends)


class _GroupedExperts(nn.Module):
    """This rank's experts, or its features of them. Its outputs still need summing over the ranks that divide those."""

    def __init__(self, builder: Builder, stock: Any) -> None:
        super().__init__()
        width, ranks = expert_width(stock), builder.groups.expt_tp
        first, own = stock.gate_up_proj if stock.has_gate else stock.up_proj, own_span(width, ranks)
        if stock.has_gate and stock.is_concatenated:
            spans = [own, range(width + own.start, width + own.stop)]
        else:  # There are no gates, or they alternate with the other features.
            spans = [own_span(width * (1 + stock.has_gate), ranks)]
        self.up = GroupedLinear(builder, first, stock.is_transposed, "outputs", spans)
        self.down = GroupedLinear(builder, stock.down_proj, stock.is_transposed, "inputs", [own])
        self._activation = stock._apply_gate if stock.has_gate else stock.act_fn
        self.up_bias = self.down_bias = None
        if stock.has_bias:  # Each rank adds some features of the last bias, so that the sum has all of them once.
            outputs = stock.down_proj_bias.shape[1]
            added = own_span(outputs, ranks)
            self.up_bias = _own_bias(builder, stock.gate_up_proj_bias, *spans)
            self.down_bias = _own_bias(builder, stock.down_proj_bias, added)
            self._others = added.start, outputs - added.stop

    def forward(self, inputs: Tensor, counts: Tensor, gates: Tensor) -> Tensor:
        """Return the weighted outputs for `inputs`, which are sorted by expert. `counts` are on the host."""
        ends, gates = to_device(counts.cumsum(0).numpy(), inputs.device, torch.int32), gates[:, None]
        if self.up_bias is None or self.down_bias is None:
            return self.down((self._activation(self.up(inputs, ends)) * gates).to(inputs.dtype), ends)
        # A product with this matrix looks biases up, and unlike indexing it sums their gradients in float32.
        rows = torch.arange(len(inputs), device=inputs.device)[:, None]
        is_of_expert = ((rows < ends) & (rows >= pad(ends[:-1], (1, 0)))).to(inputs.dtype)
        hidden = self._activation(self.up(inputs, ends) + is_of_expert @ self.up_bias)
        bias = (is_of_expert * gates).to(inputs.dtype) @ pad(self.down_bias, self._others)
        return self.down((hidden * gates).to(inputs.dtype), ends) + bias


def _own_bias(builder: Builder, stock: Tensor, span: range) -> nn.Parameter:
    experts = own_span(len(stock), builder.groups.ep)
    bias = builder.parameter(len(experts), len(span))
    builder.place_experts(bias, [Box(stock, (experts.start, span.start), len(experts))])
    return bias


class _InFloat32(nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return weight.float()


def _copied_router(builder: Builder, stock: nn.Module) -> nn.Module:
    """Return a copy of the stock router that computes in float32, so that rounding changes fewer of its choices."""
    router = copy.deepcopy(stock, {id(x): x for x in [getattr(stock, "config", None)]})
    for slot, original in zip(weight_slots(router).values(), weight_slots(stock).values(), strict=True):
        values = torch.empty_like(original.tensor, dtype=builder.dtype_of(original.tensor), device=builder.device)
        is_learned = isinstance(original.tensor, nn.Parameter)
        setattr(slot.owner, slot.attribute, nn.Parameter(values) if is_learned else values)
        builder.place_copy(slot.tensor, original.tensor)
        if is_learned:
            register_parametrization(slot.owner, slot.attribute, _InFloat32(), unsafe=True)
    return router


class Mixture(nn.Module):
    """A layer's experts, after the stock mixer. `router` is the stock one, and has that `index` among the model's."""

    def __init__(self, builder: Builder, stock: Any, router: Router, index: int) -> None:
        super().__init__()
        experts, shared = routed_experts(stock), shared_expert(stock)
        self.router_module = _copied_router(builder, router.module)
        self.router, self.index = replace(router, module=self.router_module), index
        self.narrowing = builder.copied_linear(getattr(stock, "fc1_latent_proj", None))
        self.experts = _GroupedExperts(builder, experts)
        self.widening = builder.copied_linear(getattr(stock, "fc2_latent_proj", None))
        self.shared = DenseMlp(builder, shared) if shared else None
        is_gated = hasattr(stock, "shared_expert_gate")
        self.shared_gate = builder.copied_linear(stock.shared_expert_gate) if is_gated else None
        self._count, own = experts.num_experts, own_span(experts.num_experts, builder.groups.ep)
        config = builder.config_with(moe_router_topk=router.top_k)
        self._dispatcher = MoEAlltoAllTokenDispatcher(len(own), list(own), config, builder.groups)

    def forward(self, hidden: Tensor, row: Row, routed_by: Tensor | None = None) -> Tensor:
        """Return the experts' weighted sum. The router reads `routed_by`, or else `hidden`."""
        scored = self.router_module((hidden if routed_by is None else routed_by)[:, 0].float())
        output = self.widening(self._exchanged(self.narrowing(hidden), *row.routing(self.index, self.router, scored)))
        if self.shared is None:
            return output
        shared = self.shared(hidden, row)
        return output + (shared * self.shared_gate(hidden).sigmoid() if self.shared_gate else shared)

    def _exchanged(self, hidden: Tensor, gates: Tensor, chosen: Tensor) -> Tensor:
        """Send each token to the ranks of its `chosen` experts, and add up what comes back."""
        dispatcher, nothing = self._dispatcher, gates.new_zeros(len(gates), self._count)
        is_chosen = torch.zeros_like(nothing, dtype=torch.bool).scatter_(1, chosen, True)
        sent = dispatcher.dispatch_preprocess(hidden, is_chosen, nothing.scatter(1, chosen, gates))
        output = self.experts(*dispatcher.dispatch_postprocess(*dispatcher.token_dispatch(*sent)))
        return dispatcher.combine_postprocess(dispatcher.token_combine(dispatcher.combine_preprocess(output)))
