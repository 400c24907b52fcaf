"""Router replay and the balancing of experts, when the routers of a pass are spread over pipeline stages.

The balancing loss is a sum over routers. Each router therefore adds its own term to the backward pass, where it is.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from torch import Tensor

from pawl.components.losses.balancing import bias_step
from pawl.components.losses.base import Loss, LossBatch, LossOutput, Mean, SummedLoss, Totals
from pawl.components.models.routers import Router, RouterOutput
from pawl.components.records import Sample
from pawl.components.trainers.megatron.row import Routing, own_choice
from pawl.components.trainers.routed_rows import Choice, RoutedRows, have_routes


def split_off_balancing(loss: Loss) -> tuple[Loss, Loss | None]:
    """Return the part of `loss` that the last stage computes, and the part that reads the routers' imbalance."""
    if not isinstance(loss, SummedLoss) or "imbalance" not in loss.outputs:
        return loss, None
    (balancing,) = (part for part in loss.parts if "imbalance" in part.outputs)
    return SummedLoss(tuple(part for part in loss.parts if part is not balancing)), balancing


@dataclass
class _Microbatch:
    """What this stage's routers did with one microbatch. Each measure is kept by the router's index."""

    replays: bool
    batch: LossBatch | None
    imbalances: dict[int, Tensor] = field(default_factory=dict)
    loads: dict[int, Tensor] = field(default_factory=dict)
    mismatches: dict[int, Tensor] = field(default_factory=dict)


class RoutedPass:
    """The routing of one stage in one pass over microbatches. It replays the routes of the samples that have them."""

    def __init__(self, stage: Any, balancing: Loss | None = None, totals: Totals | None = None) -> None:
        self._stage, self._balancing, self._totals = stage, balancing, totals or {}
        self._microbatches: list[_Microbatch] = []

    def routing_of(self, samples: Sequence[Sample], paths: Sequence[np.ndarray]) -> Routing:
        """Return the routing of the next microbatch. `paths` give the row of each token that the model reads."""
        stage, replays = self._stage, have_routes(samples)
        if not samples or not (replays or self._balancing):
            return own_choice
        token_ranks = stage.parallel_groups.context, stage.tp_group if stage.config.sequence_parallel else None
        batch = LossBatch.of(samples, stage.device) if self._balancing else None
        self._microbatches.append(microbatch := _Microbatch(replays, batch))
        # The pass does not keep the rows, whose routes would fill the device over a long update.
        return partial(self._route, microbatch, RoutedRows(samples, paths, token_ranks))

    def loss_outputs(self) -> list[LossOutput]:
        """Return the balancing loss and the metrics of all stages' routers. All stages must call this together."""
        outputs, zero = [], torch.zeros((), dtype=torch.float64, device=self._stage.device)
        for each in self._microbatches:
            if each.replays:
                mismatch = self._of_all_stages(sum(each.mismatches.values(), zero.repeat(2)))
                outputs.append(LossOutput(zero, {"router_mismatch": Mean(*mismatch)}))
            if each.batch is not None:
                imbalance = sum(each.imbalances.values(), torch.zeros_like(each.batch.weights, dtype=torch.float64))
                outputs.append(self._balancing_loss(self._of_all_stages(imbalance), each.batch))
        return outputs

    def move_biases(self, rate: float) -> None:
        """Move the bias of each of this stage's routers towards the experts that the whole update used least."""
        for index, router in self._stage.routers.items() if self._balancing else ():
            none = torch.zeros_like(router.bias, dtype=torch.float64)
            load = sum((each.loads[index] for each in self._microbatches), none)
            dist.all_reduce(load, group=self._stage.pg_collection.dp)
            router.bias.add_(bias_step(load, rate).float())

    def _route(
        self, each: _Microbatch, rows: RoutedRows, index: int, router: Router, output: RouterOutput
    ) -> tuple[Tensor, Tensor]:
        """Do the work of a `Routing`. When a layer is recomputed this runs twice, and only then has gradients."""
        own = router.chosen(output)
        used = rows.replayed(index, own) if each.replays else own
        gates = router.with_experts(output, used)[1]
        if each.replays and index not in each.mismatches:
            each.mismatches[index] = torch.stack(rows.mismatch([Choice(own, used)]))
        if each.batch is not None:
            balance = rows.balance([Choice(own, used, router.probabilities(output))])
            each.imbalances[index], each.loads[index] = balance.imbalance.detach(), balance.load[0]
            gates = MoEAuxLossAutoScaler.apply(gates, self._balancing_loss(balance.imbalance, each.batch).loss)
        return gates, used

    def _balancing_loss(self, imbalance: Tensor, batch: LossBatch) -> LossOutput:
        assert self._balancing is not None
        return self._balancing({"imbalance": imbalance}, batch, self._totals)

    def _of_all_stages(self, values: Tensor) -> Tensor:
        dist.all_reduce(values, group=self._stage.pp_group)
        return values
