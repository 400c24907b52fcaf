"""What the layers need to know about the row of tokens that they are given."""

from collections.abc import Callable
from dataclasses import dataclass

from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor

from pawl.components.kernels.attention_hook import Attention
from pawl.components.kernels.recurrence import Recurrence
from pawl.components.models.routers import Router, RouterOutput

# Takes a router's index among all the model's, the router and its output. Returns the gate weights and the experts.
Routing = Callable[[int, Router, RouterOutput], tuple[Tensor, Tensor]]


def own_choice(index: int, router: Router, output: RouterOutput) -> tuple[Tensor, Tensor]:
    """Follow the router. The gate weights are computed as in replay, so that the same experts get the same bits."""
    chosen = router.chosen(output)
    return router.with_experts(output, chosen)[1], chosen


@dataclass(kw_only=True)
class Row(PackedSeqParams):
    """The row's positions, and how its tokens mix. Megatron passes it to every layer, also when it recomputes one."""

    positions: Tensor
    attention: Attention
    recurrence: Recurrence | None = None
    routing: Routing = own_choice
