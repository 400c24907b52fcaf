"""What a model says about the trained tokens of some samples, without holding all their logits at once."""

from collections.abc import Collection, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

from pawl.components.losses.base import ModelOutput
from pawl.components.models.distribution import log_distribution
from pawl.components.models.division import Division, rank_in, size_of, summed
from pawl.components.records import Sample, Sampling

LOGITS_PER_CHUNK = {"cpu": 1 << 25, "cuda": 1 << 28}
Outputs = dict[ModelOutput, Tensor]


class Head(Protocol):
    """The end of a model. It is given features [rows, width]."""

    @property
    def vocab_size(self) -> int: ...

    @property
    def division(self) -> Division: ...

    def logits(self, features: Tensor) -> Tensor:
        """In float32, for this rank's part of the vocabulary, with no padding."""

    def values(self, features: Tensor) -> Tensor: ...


def token_outputs(
    head: Head,
    features: Tensor,
    paths: Sequence[np.ndarray],
    samples: Sequence[Sample],
    sampling: Sampling,
    wanted: Collection[ModelOutput],
) -> Outputs:
    """Each wanted output at the samples' trained tokens, end to end. `paths` give the features' row for each token.

    All ranks of a division get the whole result. Those of a context each compute some of it, so the gradients of
    their heads and features are to be summed.
    """
    if any(sample.loss_mask[0] for sample in samples):
        raise ValueError("a sample's first token cannot be trained: nothing predicts it")
    predictors = np.concatenate(
        [path[np.flatnonzero(sample.loss_mask) - 1] for path, sample in zip(paths, samples, strict=True)]
    )
    targets = np.concatenate([sample.token_ids[sample.loss_mask] for sample in samples]).astype(np.int64)
    context = head.division.context
    start, end = (len(targets) * rank // size_of(context) for rank in (rank_in(context), rank_in(context) + 1))

    outputs: Outputs = {}
    if "values" in wanted:
        outputs["values"] = head.values(features.index_select(0, _indices(predictors[start:end], features)))
    if of_logits := sorted(name for name in wanted if name != "values"):  # Sorted, as all ranks must go alike.
        outputs |= _in_chunks(head, features, predictors[start:end], targets[start:end], sampling, of_logits)
    if context is None:
        return outputs
    together = summed(pad(torch.stack(list(outputs.values())), (start, len(targets) - end)), context)
    return dict(zip(outputs, together, strict=True))


def _in_chunks(
    head: Head,
    features: Tensor,
    predictors: np.ndarray,
    targets: np.ndarray,
    sampling: Sampling,
    wanted: Sequence[ModelOutput],
) -> Outputs:
    # Where samples branch, one row of logits serves several targets.
    nodes, rows = np.unique(predictors, return_inverse=True)
    budget = LOGITS_PER_CHUNK[features.device.type] * size_of(head.division.vocabulary)
    chunk_rows = max(1, budget // head.vocab_size)
    chunks = features.index_select(0, _indices(nodes, features)).split(chunk_rows)

    parts, order = [], []
    for number, chunk in enumerate(chunks):
        served = np.flatnonzero(rows // chunk_rows == number)
        cells = _indices(rows[served] % chunk_rows, features), _indices(targets[served], features)
        arguments = (head, chunk, *cells, sampling, wanted)
        # The last chunk's logits are the first that the backward pass needs, so recomputing them saves nothing.
        recompute = torch.is_grad_enabled() and number < len(chunks) - 1
        parts.append(checkpoint(_read, *arguments, use_reentrant=False) if recompute else _read(*arguments))
        order.append(served)
    restore = _indices(np.argsort(np.concatenate(order)), features)
    ranks = head.division.vocabulary
    return {name: summed(torch.cat([x[name] for x in parts]).index_select(0, restore), ranks) for name in wanted}


def _read(
    head: Head, features: Tensor, rows: Tensor, targets: Tensor, sampling: Sampling, wanted: Collection[ModelOutput]
) -> Outputs:
    """This rank's terms. The outputs are their sums over the ranks that divide the vocabulary."""
    logits, ranks, columns = head.logits(features), head.division.vocabulary, targets - head.division.first_token
    own = columns.clamp(0, logits.shape[-1] - 1)

    def at_targets(logprobs: Tensor) -> Tensor:
        return logprobs.flatten().index_select(0, rows * logits.shape[-1] + own).masked_fill(own != columns, 0)

    logprobs = log_distribution(logits, sampling, ranks)
    outputs: Outputs = {"logprobs": at_targets(logprobs)}
    outputs["unfiltered_logprobs"] = outputs["logprobs"]
    if sampling.filters and not {"unfiltered_logprobs", "entropy"}.isdisjoint(wanted):
        logprobs = log_distribution(logits, Sampling(sampling.temperature), ranks)
        outputs["unfiltered_logprobs"] = at_targets(logprobs)
    if "entropy" in wanted:
        outputs["entropy"] = -(logprobs.exp() * logprobs).sum(-1).index_select(0, rows)
    return outputs


def _indices(values: np.ndarray, like: Tensor) -> Tensor:
    return torch.as_tensor(values, dtype=torch.int64, device=like.device)
