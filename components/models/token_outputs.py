"""A model's logprobs, entropies and values at the trained tokens, computed without holding all logits at once."""

from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

from pawl.components.core.hardware import to_device
from pawl.components.kernels.distribution import finish_logits, log_distribution
from pawl.components.kernels.fused_head import LogitRule, logprobs_and_entropy
from pawl.components.kernels.parallel_groups import ModelParallelGroups, rank_in, size_of, summed
from pawl.components.losses.base import LogitReader, ModelOutput
from pawl.components.records import Sample, Sampling

if TYPE_CHECKING:  # The driver imports this module, and needs no model.
    from pawl.components.kernels.admission import PassKernels

LOGITS_PER_CHUNK = {"cpu": 1 << 25, "cuda": 1 << 28}
FUSED_CHUNKS = 4  # The fused head makes no float32 copies, so it takes this many chunks at once.
_READER_COPIES = 4  # A `LogitReader` holds about this many times the logits that a plain loss does.
Outputs = dict[ModelOutput, Tensor]


class Head(Protocol):
    """The output end of a model, which takes features [rows, width]."""

    parallel_groups: ModelParallelGroups
    pass_kernels: "PassKernels"

    @property
    def vocab_size(self) -> int: ...

    @property
    def logit_scale_and_cap(self) -> tuple[float, float | None]: ...

    def raw_logits(self, features: Tensor) -> Tensor:
        """Return the logits of this rank's shard of the vocabulary, without padding, before their scale and cap."""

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
    """Return each wanted output at the samples' trained tokens, concatenated. `paths` give each token's features row.

    Every model-parallel rank gets the whole result. Context-parallel ranks each compute a part of it, so the caller
    must sum the gradients of their heads and features.
    """
    if any(sample.loss_mask[0] for sample in samples):
        raise ValueError("a sample's first token cannot be trained: nothing predicts it")
    predictors = predicting_rows(paths, samples)
    targets = np.concatenate([sample.token_ids[sample.loss_mask] for sample in samples]).astype(np.int64)
    if reader is not None:
        return _in_blocks(head, features, predictors, targets, sampling, sorted(wanted), reader)
    context = head.parallel_groups.context
    start, end = (len(targets) * rank // size_of(context) for rank in (rank_in(context), rank_in(context) + 1))

    outputs: Outputs = {}
    if "values" in wanted:
        outputs["values"] = head.values(features.index_select(0, _indices(predictors[start:end], features)))
    if of_logits := sorted(name for name in wanted if name != "values"):  # All ranks need the same order.
        outputs |= _in_chunks(head, features, predictors[start:end], targets[start:end], sampling, of_logits)
    if context is None:
        return outputs
    together = summed(pad(torch.stack(list(outputs.values())), (start, len(targets) - end)), context)
    return dict(zip(outputs, together, strict=True))


def predicting_rows(paths: Sequence[np.ndarray], samples: Sequence[Sample]) -> np.ndarray:
    """Return the row of the features that predicts each trained token, which is the row of the token before it."""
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
    """Pass the logits to `reader` in blocks of rows. Ranks that shard the vocabulary first join each block's logits."""
    parallel_groups, context = head.parallel_groups, head.parallel_groups.context

    def read(block: Tensor, tokens: slice) -> Outputs:
        logits, rows = _logits(head, block), torch.arange(len(block), device=block.device)
        local = _read_logits(parallel_groups, logits, rows, _indices(targets[tokens], block), sampling, wanted)
        outputs = {name: summed(local[name], parallel_groups.vocabulary) for name in wanted}
        if parallel_groups.vocabulary is not None:
            after = head.vocab_size - parallel_groups.first_token - logits.shape[-1]
            logits = summed(pad(logits, (parallel_groups.first_token, after)), parallel_groups.vocabulary)
        terms = reader(logits, tokens) if len(block) else logits.new_zeros(0, reader.terms)
        return outputs | {"terms": terms.double()}

    most = rows_per_block(max(head.vocab_size, reader.widest_row), features.device)
    edges = _block_edges(reader.may_begin, min(most, -(-len(targets) // size_of(context))))
    first, last = ((len(edges) - 1) * rank // size_of(context) for rank in (rank_in(context), rank_in(context) + 1))
    spans = [slice(*pair) for pair in pairwise(edges[first : last + 1])] or [slice(edges[first], edges[first])]
    start, end = spans[0].start, spans[-1].stop
    selected = features.index_select(0, _indices(predictors[start:end], features))
    blocks = selected.split([span.stop - span.start for span in spans])
    parts = [
        checkpoint(read, block, span, use_reentrant=False)
        if torch.is_grad_enabled() and span is not spans[-1]
        else read(block, span)
        for block, span in zip(blocks, spans, strict=True)
    ]
    local = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    if context is None:
        return local
    margins = start, len(targets) - end
    return {name: summed(pad(x, (0, 0) * (x.ndim - 1) + margins), context) for name, x in local.items()}


def _block_edges(may_begin: np.ndarray, rows: int) -> list[int]:
    """Return the boundaries of blocks of at most `rows` rows. A block is longer only if `may_begin` forces that."""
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
    # Where samples branch, one row of logits serves several targets, and samples that are equal share their cells.
    nodes, rows = np.unique(predictors, return_inverse=True)
    cells, restore = np.unique(rows * head.vocab_size + targets, return_inverse=True)
    rows, targets = np.divmod(cells, head.vocab_size)
    ranks = head.parallel_groups.vocabulary
    is_fused = ranks is None and not sampling.filters
    budget = LOGITS_PER_CHUNK[features.device.type] * (FUSED_CHUNKS if is_fused else size_of(ranks))
    # The last chunk's logits are the first that the backward pass needs. It alone is not recomputed, so it is full.
    edges = [0, *reversed(range(len(nodes), 0, -max(1, budget // head.vocab_size)))] if len(nodes) else [0, 0]
    chunks = features.index_select(0, _indices(nodes, features)).split(np.diff(edges).tolist())

    parts, read = [], _read_fused if is_fused else _read
    for chunk, (start, end) in zip(chunks, pairwise(edges), strict=True):
        local = slice(*np.searchsorted(rows, [start, end]))
        arguments = head, chunk, _indices(rows[local] - start, chunk), _indices(targets[local], chunk), sampling, wanted
        recompute = torch.is_grad_enabled() and end < len(nodes)
        parts.append(checkpoint(read, *arguments, use_reentrant=False) if recompute else read(*arguments))
    order = _indices(restore, features)
    return {name: summed(torch.cat([x[name] for x in parts]).index_select(0, order), ranks) for name in wanted}


def _read_fused(
    head: Head, features: Tensor, rows: Tensor, targets: Tensor, sampling: Sampling, wanted: Collection[ModelOutput]
) -> Outputs:
    rule, kernels = LogitRule(*head.logit_scale_and_cap, sampling.temperature or 1.0), head.pass_kernels.head
    raw = head.raw_logits(features)
    if raw._base is not None:  # On the slow path all chunks are views of one tensor, which must not be overwritten.
        raw = raw.clone(memory_format=torch.contiguous_format)
    logprobs, entropy = logprobs_and_entropy(raw, rows, targets, rule, "entropy" in wanted, kernels)
    return {"logprobs": logprobs, "unfiltered_logprobs": logprobs, "entropy": entropy.index_select(0, rows)}


def _read(
    head: Head, features: Tensor, rows: Tensor, targets: Tensor, sampling: Sampling, wanted: Collection[ModelOutput]
) -> Outputs:
    return _read_logits(head.parallel_groups, _logits(head, features), rows, targets, sampling, wanted)


def _logits(head: Head, features: Tensor) -> Tensor:
    return finish_logits(head.raw_logits(features), *head.logit_scale_and_cap)


def _read_logits(
    parallel_groups: ModelParallelGroups,
    logits: Tensor,
    rows: Tensor,
    targets: Tensor,
    sampling: Sampling,
    wanted: Collection[ModelOutput],
) -> Outputs:
    """Return this rank's term of each output. The caller sums the terms over the ranks that shard the vocabulary."""
    ranks, columns = parallel_groups.vocabulary, targets - parallel_groups.first_token
    local = columns.clamp(0, logits.shape[-1] - 1)

    def at_targets(logprobs: Tensor) -> Tensor:
        return logprobs.flatten().index_select(0, rows * logits.shape[-1] + local).masked_fill(local != columns, 0)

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
    return to_device(values, like.device, torch.int64)
