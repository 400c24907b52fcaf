"""Router replay and the use of experts in one forward pass, for either back end."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pawl.components.core.hardware import to_device
from pawl.components.kernels.parallel_groups import Ranks, rank_in, size_of, summed
from pawl.components.losses.balancing import imbalance
from pawl.components.losses.base import Mean
from pawl.components.models.token_outputs import predicting_rows
from pawl.components.records import NO_EXPERT, Role, Sample, contexts_of
from pawl.components.trainers.base import Microbatches, ModelRole


class Choice(NamedTuple):
    """What one router did with this rank's rows."""

    own: Tensor  # [rows, top_k]: the experts that it chose.
    used: Tensor  # [rows, top_k]: the experts that the rows went through.
    probabilities: Tensor | None = None  # [rows, experts], if the loss needs them.


class Balance(NamedTuple):
    imbalance: Tensor  # [samples], summed over the routers, with gradients to their probabilities.
    load: Tensor  # [routers, experts]: how many tokens each expert took, with each weighted as its sample is.


class RoutedRows:
    """The link between a microbatch's samples and the rows that its routers see on this rank.

    `paths` give the row of each token that the model reads, for each of the samples' contexts. A negative row is in a
    prefix that another pass computed. The groups in `token_ranks` divide the rows equally, the outermost group first,
    and their ranks must call `balance` and `mismatch` together.
    """

    def __init__(
        self, samples: Sequence[Sample], paths: Sequence[np.ndarray], token_ranks: Sequence[Ranks] = ()
    ) -> None:
        self._samples, self._contexts, self._paths = samples, contexts_of(samples), paths
        self._token_ranks, self._part = token_ranks, 0
        for ranks in token_ranks:
            self._part = self._part * size_of(ranks) + rank_in(ranks)
        self._routes: Tensor | None = None
        self._membership: Tensor | None = None

    def replayed(self, router: int, own: Tensor) -> Tensor:
        """Return the sampler's experts for the router with this index. Rows that have none, as padding, keep `own`."""
        if self._routes is None:
            self._routes = to_device(self._table(len(own)), own.device)
        recorded = self._routes[:, router].long()
        return torch.where(recorded == NO_EXPERT, own, recorded)

    def balance(self, choices: Sequence[Choice]) -> Balance:
        """Measure how evenly each sample uses the experts of these routers. No prefix may have been split off."""
        sums = []
        for _, used, probabilities in choices:
            assert probabilities is not None
            members, taken = self._members(probabilities), torch.zeros_like(probabilities).scatter_(1, used, 1.0)
            sums.append(torch.stack([members @ taken, members @ probabilities]))
        counts, scores = self._summed(torch.stack(sums, 1).double())
        weights = to_device([sample.weight for sample in self._samples], counts.device, torch.float64)
        return Balance(imbalance(counts.detach(), scores).sum(0), weights @ counts.detach())

    def mismatch(self, choices: Sequence[Choice]) -> Mean:
        """Return the share of these routers' choices that replay overruled, in the rows that predict trained tokens."""
        rows, device = len(choices[0].own), choices[0].own.device
        of_tokens = np.repeat([x.weight for x in self._samples], [x.num_trained for x in self._samples])
        is_here, local = self._locally(predicting_rows(self._paths, self._contexts), rows)
        weights = to_device(np.bincount(local, of_tokens[is_here], rows), device, torch.float64)
        own, used = (torch.stack(x).sort().values for x in ([c.own for c in choices], [c.used for c in choices]))
        totals = torch.stack([((own != used).any(-1) * weights).sum(), len(choices) * weights.sum()])
        return Mean(*self._summed(totals))

    def _table(self, rows: int) -> np.ndarray:
        """Return the routes of this rank's rows. A row that several contexts share gets the first one's."""
        recorded = [
            (x.routes, path) for x, path in zip(self._contexts, self._paths, strict=True) if x.routes is not None
        ]
        table = np.full((rows, *recorded[0][0].shape[1:]), NO_EXPERT, dtype=np.int16)
        for routes, path in reversed(recorded):
            is_here, local = self._locally(path, rows)
            table[local] = routes[: len(path)][is_here]
        return table

    def _members(self, like: Tensor) -> Tensor:
        """Return how often each sample reads each of this rank's rows, as [samples, rows]."""
        if self._membership is None:
            members = np.zeros((len(self._samples), len(like)), dtype=np.float32)
            owners = (index for index, x in enumerate(self._samples) for _ in range(len(x.context_starts) + 1))
            for owner, path in zip(owners, self._paths, strict=True):
                members[owner, self._locally(path, len(like))[1]] += 1
            self._membership = to_device(members, like.device, like.dtype)
        return self._membership

    def _locally(self, path: np.ndarray, rows: int) -> tuple[np.ndarray, np.ndarray]:
        """Return which rows of `path` are on this rank, and their indices here."""
        is_here = path // rows == self._part
        return is_here, path[is_here] % rows

    def _summed(self, values: Tensor) -> Tensor:
        for ranks in self._token_ranks:
            values = summed(values, ranks)
        return values


def have_routes(samples: Sequence[Sample]) -> bool:
    return any(sample.routes is not None for sample in samples)


def as_given_to(model: ModelRole, trained: Collection[Role], microbatches: Microbatches) -> Microbatches:
    """Leave out the sampler's routes unless the model is the policy, which may have the critic as a head."""
    if model != "reference" and "policy" in trained:
        return microbatches
    return [[x if x.routes is None else replace(x, routes=None) for x in samples] for samples in microbatches]
