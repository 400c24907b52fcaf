"""The torch trainer's hooks on the policy's routers: they replay routes, and watch how the experts are used."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pawl.components.errors import PawlError
from pawl.components.kernels.parallel_groups import Ranks
from pawl.components.losses.balancing import bias_step
from pawl.components.losses.base import Mean
from pawl.components.models.routers import Router, RouterOutput, find_routers
from pawl.components.models.token_outputs import Outputs
from pawl.components.records import Sample, contexts_of
from pawl.components.trainers.base import Microbatches
from pawl.components.trainers.rank_group import RankGroup
from pawl.components.trainers.routed_rows import Choice, RoutedRows, have_routes


class RoutedPass:
    """One microbatch on its way through the routers. Call `locate` before the forward pass, and the rest after it."""

    def __init__(
        self, samples: Sequence[Sample], routers: Sequence[Router], token_ranks: Sequence[Ranks], balances: bool
    ) -> None:
        self._samples, self._routers, self._token_ranks = samples, routers, token_ranks
        self._replays, self._balances = have_routes(samples), balances
        self._seen: dict[int, tuple[Choice, RouterOutput]] = {}
        self.load: Tensor | None = None  # Set by `outputs`.

    def locate(self, paths: list[np.ndarray]) -> None:
        self._rows = RoutedRows(self._samples, paths, self._token_ranks)

    def route(self, index: int, output: RouterOutput) -> RouterOutput:
        """Return what a router's output becomes. Activation checkpointing calls this again in the backward pass."""
        router = self._routers[index]
        own = router.chosen(output)
        used = self._rows.replayed(index, own) if self._replays else own
        self._seen.setdefault(index, (Choice(own, used), output if self._balances else ()))
        return router.with_experts(output, used) if self._replays else output

    def outputs(self) -> Outputs:
        pairs = zip(self._routers, self._in_order(), strict=True)
        if not self._balances:
            return {}
        balance = self._rows.balance([x._replace(probabilities=r.probabilities(output)) for r, (x, output) in pairs])
        self.load = balance.load
        return {"imbalance": balance.imbalance}

    def means(self) -> dict[str, Mean]:
        return {"router_mismatch": self._rows.mismatch([x for x, _ in self._in_order()])} if self._replays else {}

    def _in_order(self) -> list[tuple[Choice, RouterOutput]]:
        if len(self._seen) != len(self._routers):
            raise PawlError(f"Only {len(self._seen)} of the model's {len(self._routers)} routers ran in a pass.")
        return [self._seen[index] for index in range(len(self._routers))]


class RouterControl:
    """The routers of a trainer's model. They get their hooks when first needed, so other runs pay nothing."""

    def __init__(self, module: Any, rank_group: RankGroup) -> None:
        self._module, self._rank_group = module, rank_group
        self._pass: RoutedPass | None = None
        self.loads: list[Tensor] = []  # The experts' load in each pass of the current update.

    @cached_property
    def routers(self) -> list[Router]:
        routers = find_routers(self._module)
        for index, router in enumerate(routers):
            router.module.register_forward_hook(partial(self._hook, index))
        return routers

    @contextmanager
    def following(self, samples: Sequence[Sample], balances: bool = False) -> Iterator[RoutedPass | None]:
        """Replay the samples' routes within this context, which must cover the backward pass too.

        Yield None if they have no routes, unless the loss `balances` the experts.
        """
        if samples and (balances or have_routes(samples)):
            self._pass = RoutedPass(samples, self.routers, self._rank_group.token_ranks, balances)
        try:
            yield self._pass
            if self._pass and self._pass.load is not None:
                self.loads.append(self._pass.load)
        finally:
            self._pass = None

    @contextmanager
    def following_prefix(self, microbatches: Microbatches, length: int) -> Iterator[None]:
        """Replay the routes of the first `length` tokens, which all the microbatches share."""
        with self.following(contexts_of(microbatches[0])[:1] if length else []) as routed:
            if routed:
                routed.locate([np.arange(length)])
            yield

    def biases(self) -> list[Tensor]:
        return [router.bias for router in self.routers if router.bias is not None]

    def move_biases(self, rate: float) -> None:
        """Move each router's bias towards its idle experts. All ranks must call this together."""
        biases = self.biases()
        load = self._rank_group.total(sum(self.loads, torch.zeros_like(torch.stack(biases), dtype=torch.float64)))
        for bias, step in zip(biases, bias_step(load, rate), strict=True):
            bias.add_(step.to(bias.dtype))

    @torch.compiler.disable
    def _hook(self, index: int, router: Any, inputs: Any, output: RouterOutput) -> RouterOutput:
        return output if self._pass is None else self._pass.route(index, output)
