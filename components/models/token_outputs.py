"""What a model says about the trained tokens of some samples, without holding all their logits at once."""

from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

from pawl.components.losses.base import LogitReader, ModelOutput
from pawl.components.models.distribution import log_distribution, logprobs_at, tempered
from pawl.components.models.division import Division, rank_in, size_of, summed
from pawl.components.records import Sample, Sampling

LOGITS_PER_CHUNK = {"cpu": 1 << 25, "cuda": 1 << 28}
_READER_COPIES = 4  # A reader holds about so many times more rows of logits than a plain loss does.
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
    reader: LogitReader | None = None,
) -> Outputs:
    """Each wanted output at the samples' trained tokens, end to end. `paths` give the features' row for each token.

    All ranks of a division get the whole result. Those of a context each compute some of it, so the gradients of
    their heads and features are to be summed.
    """
    if any(sample.loss_mask[0] for sample in samples):
        raise ValueError("a sample's first token cannot be trained: nothing predicts it")
    predictors = predicting_rows(paths, samples)
    targets = np.concatenate([sample.token_ids[sample.loss_mask] for sample in samples]).astype(np.int64)
    if reader is not None:
        return _in_blocks(head, features, predictors, targets, sampling, sorted(wanted), reader)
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


def predicting_rows(paths: Sequence[np.ndarray], samples: Sequence[Sample]) -> np.ndarray:
    """The features' row before each trained token."""
    return np.concatenate([path[np.flatnonzero(x.loss_mask) - 1] for path, x in zip(paths, samples, strict=True)])


def rows_per_block(width: int, device: torch.device) -> int:
    return max(1, LOGITS_PER_CHUNK[device.type] // (width * _READER_COPIES))


def _in_blocks(
    head: Head,
    features: Tensor,
    predictors: np.ndarray,
    targets: np.ndarray,
    sampling: Sampling,
    wanted: Sequence[ModelOutput],
    reader: LogitReader,
) -> Outputs:
    """Ranks that divide the vocabulary put each block's logits together, and all read them alike."""
    division, context = head.division, head.division.context

    def read(block: Tensor, tokens: slice) -> Outputs:
        logits, rows = head.logits(block), torch.arange(len(block), device=block.device)
        own = _read_logits(division, logits, rows, _indices(targets[tokens], block), sampling, wanted)
        outputs = {name: summed(own[name], division.vocabulary) for name in wanted}
        if division.vocabulary is not None:
            after = head.vocab_size - division.first_token - logits.shape[-1]
            logits = summed(pad(logits, (division.first_token, after)), division.vocabulary)
        with torch.autocast(block.device.type, enabled=False):
            terms = reader(logits, tokens) if len(block) else logits.new_zeros(0, reader.terms)
        return outputs | {"terms": terms.double()}

    most = rows_per_block(max(head.vocab_size, reader.widest_row), features.device)
    edges = _block_edges(reader.may_begin, min(most, -(-len(targets) // size_of(context))))
    first, last = ((len(edges) - 1) * rank // size_of(context) for rank in (rank_in(context), rank_in(context) + 1))
    spans = [slice(*pair) for pair in pairwise(edges[first : last + 1])] or [slice(edges[first], edges[first])]
    start, end = spans[0].start, spans[-1].stop
    blocks = features.index_select(0, _indices(predictors[start:end], features)).split(
        [x.stop - x.start for x in spans]
    )
    parts = [
        checkpoint(read, block, span, use_reentrant=False)
        if torch.is_grad_enabled() and span is not spans[-1]
        else read(block, span)
        for block, span in zip(blocks, spans, strict=True)
    ]
    own = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    if context is None:
        return own
    return {
        name: summed(pad(x, (0, 0) * (x.ndim - 1) + (start, len(targets) - end)), context) for name, x in own.items()
    }


def _block_edges(may_begin: np.ndarray, rows: int) -> list[int]:
    """A block has more than `rows` only if it cannot end sooner."""
    allowed, edges = np.append(np.flatnonzero(may_begin), len(may_begin)), [0]
    while edges[-1] < len(may_begin):
        after, within = np.searchsorted(allowed, [edges[-1], edges[-1] + rows], side="right")
        edges.append(int(allowed[max(after, within - 1)]))
    return edges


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
    return _read_logits(head.division, head.logits(features), rows, targets, sampling, wanted)


def _read_logits(
    division: Division,
    logits: Tensor,
    rows: Tensor,
    targets: Tensor,
    sampling: Sampling,
    wanted: Collection[ModelOutput],
) -> Outputs:
    """This rank's part. The outputs are the sums over the ranks that divide the vocabulary."""
    ranks, columns = division.vocabulary, targets - division.first_token
    own = columns.clamp(0, logits.shape[-1] - 1)

    if ranks is None and not sampling.filters and "entropy" not in wanted:
        chosen = logprobs_at(tempered(logits, sampling), rows, targets)
        return {"logprobs": chosen, "unfiltered_logprobs": chosen}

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
