"""A recurrent layer's scan in plain operators, which serves CPUs and is what the tuned kernels are checked against.

The state is float32. The backward pass computes the chunks again, so only the inputs are kept.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from pawl.components.kernels.blocked_attention import products_for
from pawl.components.kernels.recurrence import RecurrentLayer, RecurrentShape
from pawl.components.kernels.scan_chunks import Chunks, ChunkScan, by_head, side_by_side
from pawl.components.kernels.short_convolution import convolve
from pawl.components.packing.forest import chunk_size

_CHUNKS_AT_ONCE = 16  # This bounds the memory that a long run needs in the backward pass.
_NORM_EPSILON = 1e-6


class ScanInputs(NamedTuple):
    """The convolved tokens of some runs. A token whose time step and strength are 0 leaves the state as it is."""

    query: Tensor  # [runs, tokens, key heads, key width]
    key: Tensor
    value: Tensor  # [runs, tokens, heads, value width]
    time_step: Tensor  # [runs, tokens, heads]
    strength: Tensor


def chunked_scan(layer: RecurrentLayer, inputs: ScanInputs, state: Tensor) -> tuple[Tensor, Tensor]:
    """Scan each run from its row of `state`. Return the output, shaped like the values, and the final states."""
    (query, key, value, time_step, strength), shape = inputs, layer.shape
    size, per_token = chunk_size(value.shape[1]), (query, key, value, layer.decay_rate * time_step, strength)
    state, outputs = side_by_side(state.unflatten(1, (shape.key_heads, -1))), []
    for part in zip(*(x.split(size * _CHUNKS_AT_ONCE, 1) for x in per_token), strict=True):
        output, state = _Scan.apply(shape, size, state, *part)
        outputs.append(output)
    output = outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)
    return with_skip(layer, output, value), by_head(state, shape.heads // shape.key_heads).flatten(1, 2)


def with_skip(layer: RecurrentLayer, output: Tensor, value: Tensor) -> Tensor:
    return output if layer.skip is None else output.addcmul(value, layer.skip.to(value.dtype)[:, None])


def scaled(shape: RecurrentShape, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
    """Return the float32 query and key at the lengths that the layer's rule gives them."""
    if not shape.is_delta:
        return query, key
    of_query, of_key = _inverse_length(query), _inverse_length(key)
    return query * (of_query * shape.key_width**-0.5), key * of_key


class ScanKernels(NamedTuple):
    """The functions that read a batch of runs."""

    convolve: Callable[[Tensor, Tensor, Tensor | None], Tensor] = convolve
    scan: Callable[[RecurrentLayer, ScanInputs, Tensor], tuple[Tensor, Tensor]] = chunked_scan


PLAIN = ScanKernels()


class _Scan(torch.autograd.Function):
    """A scan of per-token tensors in the order of `Chunks`, from a state whose heads lie side by side."""

    @staticmethod
    def forward(ctx: Any, shape: RecurrentShape, size: int, state: Tensor, *per_token: Tensor) -> tuple[Tensor, Tensor]:
        ctx.shape, ctx.size, value = shape, size, per_token[2]
        ctx.save_for_backward(state, *per_token)
        with products_for(value):
            output, state = _begin(shape, _as_chunks(shape, size, per_token), state).outputs()
        return _as_tokens(output, value), state

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (state, *per_token), shape = ctx.saved_tensors, ctx.shape
        chunks, of_output = _as_chunks(shape, ctx.size, per_token), _in_chunks(shape, ctx.size, gradients[0])
        with products_for(per_token[2]):
            (of_query, of_key, *others), of_state = _begin(shape, chunks, state).gradients(of_output, gradients[1])
        if shape.is_delta:
            of_query = _through_length(of_query.mul_(shape.key_width**-0.5), chunks.query)
            of_key = _through_length(of_key, chunks.key)
        return None, None, of_state, *map(_as_tokens, (of_query.unsqueeze(3), of_key.unsqueeze(3), *others), per_token)


def _begin(shape: RecurrentShape, chunks: Chunks, state: Tensor) -> ChunkScan:
    return ChunkScan(Chunks(*scaled(shape, chunks.query, chunks.key), *chunks[2:]), state, shape.is_delta)


def _as_chunks(shape: RecurrentShape, size: int, per_token: Sequence[Tensor]) -> Chunks:
    query, key, *others = (_in_chunks(shape, size, x) for x in per_token)
    return Chunks(query.squeeze(3), key.squeeze(3), *others)


def _in_chunks(shape: RecurrentShape, size: int, values: Tensor) -> Tensor:
    """Turn [runs, tokens, heads, width or nothing] into [chunks, runs, key heads, heads of each, size, width or 1]."""
    values = values if values.ndim == 4 else values[..., None]
    if spare := -values.shape[1] % size:
        values = pad(values, (0, 0, 0, 0, 0, spare))
    values = values.unflatten(2, (shape.key_heads, -1)).unflatten(1, (-1, size)).permute(1, 0, 3, 4, 2, 5)
    return values.to(torch.float32, memory_format=torch.contiguous_format, copy=True)


def _as_tokens(values: Tensor, like: Tensor) -> Tensor:
    """Undo `_in_chunks`."""
    values = values.permute(1, 0, 4, 2, 3, 5).to(like.dtype, memory_format=torch.contiguous_format, copy=True)
    return values.view(len(like), -1, *like.shape[2:])[:, : like.shape[1]]


def _inverse_length(vectors: Tensor) -> Tensor:
    return (torch.linalg.vector_norm(vectors, dim=-1, keepdim=True).square() + _NORM_EPSILON).rsqrt()


def _through_length(gradient: Tensor, vectors: Tensor) -> Tensor:
    """Turn, in place, the gradient of the vectors at unit length into that of the vectors themselves."""
    inverse = _inverse_length(vectors)
    along = (gradient * vectors).sum(-1, keepdim=True) * inverse.square()
    return gradient.addcmul_(vectors, along, value=-1).mul_(inverse)
