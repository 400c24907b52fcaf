"""The maths of a recurrent layer's scan over chunks of tokens, and of its gradient, in float32.

`recurrence.py` has the rule for one token. Within a chunk the scan is a kind of attention to what each token writes,
so only the state between chunks is ever formed, and only the work on that state goes from chunk to chunk.

Every tensor starts with the axes [chunks, runs, key heads]. Heads that share a key head lie side by side in a state,
[key width, heads * value width], so that one product serves them all and no query or key is repeated.
"""

from typing import NamedTuple

import torch
from torch import Tensor

_LEAST_LOG_DECAY = -30.0  # Smaller factors change no sum, and lead to subnormal numbers, which slow a CPU down.


class Chunks(NamedTuple):
    """A scan's inputs, or their gradients."""

    query: Tensor  # [tokens, key width]
    key: Tensor
    value: Tensor  # [heads, tokens, value width]
    log_decay: Tensor  # [heads, tokens, 1]
    strength: Tensor


class ChunkScan:
    """One scan from `state`, which lacks the axis of chunks. Making it finds each chunk's first state and writes."""

    def __init__(self, chunks: Chunks, state: Tensor, is_delta: bool) -> None:
        self._chunks, self._is_delta, self._heads = chunks, is_delta, chunks.value.shape[-3]
        query, key, value, log_decay, strength = chunks
        # Differences of float32 sums would lose the digits of a slow decay that follows a fast one.
        total = log_decay.double().cumsum(-2)
        spans = total, total[..., -1:, :] - total, total - total.mT
        self._since_start, self._until_end, between = (x.float().clamp_(_LEAST_LOG_DECAY, 0).exp_() for x in spans)
        self._between = between.tril_()  # [heads, later token, earlier token]
        self._attention = (query @ key.mT)[..., None, :, :] * between
        if is_delta:  # What a token writes depends on what the tokens before it in its chunk wrote.
            self._overlaps, identity = (key @ key.mT)[..., None, :, :], torch.eye(key.shape[-2], device=key.device)
            system = self._overlaps * strength
            self._inverse = between * torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True)

        self._starts = state.new_empty(len(key), *state.shape)
        self._starts[0] = state
        self._written = torch.empty_like(value) if is_delta else strength * value
        self._predicted = torch.empty_like(value) if is_delta else None  # What the chunk's first state has at each key.
        for at, start in enumerate(self._starts):
            if self._predicted is not None:
                torch.mul(self._since_start[at], self._by_head(key[at] @ start), out=self._predicted[at])
                errors = (value[at] - self._predicted[at]).mul_(strength[at])
                torch.matmul(self._inverse[at], errors, out=self._written[at])
            if at + 1 < len(key):
                self._starts[at + 1] = self._state_after(at)

    def outputs(self) -> tuple[Tensor, Tensor]:
        """Return the output, shaped like the values, and the final state."""
        recalled = self._by_head(self._chunks.query @ self._starts)
        return (self._attention @ self._written).addcmul_(self._since_start, recalled), self._state_after(-1)

    def gradients(self, of_output: Tensor, of_state: Tensor) -> tuple[Chunks, Tensor]:
        """Return the gradients of the inputs and of the first state, given those of what `outputs` returns."""
        query, key, value, _, strength = self._chunks
        of_recalled = of_output * self._since_start
        of_writes, of_ends, of_handed_on, of_state = self._back_through_states(of_output, of_recalled, of_state)
        of_value, of_strength = strength * of_writes, _dot(of_writes, value)

        handed_on, of_attention = self._until_end * self._written, of_output @ self._written.mT
        of_scores = (of_attention * self._between).sum(-3)
        of_query = (of_scores @ key).add_(side_by_side(of_recalled) @ self._starts.mT)
        of_key = (of_scores.mT @ query).add_(side_by_side(handed_on) @ of_ends.mT)
        # These are the gradients of the logarithms of the decays.
        of_between = of_attention.mul_(self._attention).tril_(-1)
        of_since_start, of_until_end = (
            _dot(of_recalled, self._by_head(query @ self._starts)),
            _dot(handed_on, of_handed_on),
        )
        if self._predicted is not None:
            of_predicted = _dot(of_writes, self._predicted)
            of_system = (of_writes @ self._written.mT).mul_(self._between).tril_(-1).neg_()
            of_overlaps, of_terms = (of_system * strength).sum(-3), of_system.mul_(self._overlaps)
            of_key += (of_overlaps + of_overlaps.mT) @ key
            of_key -= side_by_side(self._since_start * of_value) @ self._starts.mT
            of_strength += of_terms.sum(-1, keepdim=True) - of_predicted
            of_between.addcmul_(of_terms, strength)
            of_since_start -= strength * of_predicted

        # A token's decay is part of every span that begins before the token and does not end before it.
        of_whole = self._by_head(self._starts * of_ends).sum((-2, -1), keepdim=True) * self._since_start[..., -1:, :]
        of_total = of_since_start + (of_between.sum(-1) - of_between.sum(-2))[..., None]
        of_decay = of_total.flip(-2).cumsum(-2).flip(-2) + of_whole
        of_decay[..., 1:, :] += of_until_end[..., :-1, :].cumsum(-2)
        return Chunks(of_query, of_key, of_value, of_decay, of_strength), of_state

    def _back_through_states(
        self, of_output: Tensor, of_recalled: Tensor, of_state: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the gradients of the writes before the chunk's own correction, of each chunk's last state, of the
        writes as that state holds them, and of the first state.
        """
        query, key, _, _, strength = self._chunks
        of_writes, of_starts = self._attention.mT @ of_output, query.mT @ side_by_side(of_recalled)
        of_ends, of_handed_on = torch.empty_like(self._starts), torch.empty_like(of_writes)
        for at in reversed(range(len(key))):
            of_ends[at], of_handed_on[at] = of_state, self._by_head(key[at] @ of_state)
            of_writes[at].addcmul_(self._until_end[at], of_handed_on[at])
            of_state = self._add_decayed(of_starts[at], of_state, at)
            if self._is_delta:
                of_writes[at] = self._inverse[at].mT @ of_writes[at]
                of_state -= key[at].mT @ side_by_side(of_writes[at] * (strength[at] * self._since_start[at]))
        return of_writes, of_ends, of_handed_on, of_state

    def _state_after(self, at: int) -> Tensor:
        added = self._chunks.key[at].mT @ side_by_side(self._until_end[at] * self._written[at])
        return self._add_decayed(added, self._starts[at], at)

    def _add_decayed(self, total: Tensor, state: Tensor, at: int) -> Tensor:
        """Add to `total`, in place, what is left of `state` after the whole of one chunk."""
        self._by_head(total).addcmul_(self._by_head(state), self._since_start[at, ..., -1:, :])
        return total

    def _by_head(self, values: Tensor) -> Tensor:
        return by_head(values, self._heads)


def side_by_side(values: Tensor) -> Tensor:
    """Turn [heads, rows, width] into [rows, heads * width]."""
    return values.transpose(-3, -2).flatten(-2)


def by_head(values: Tensor, heads: int) -> Tensor:
    """Undo `side_by_side`, as a view."""
    return values.unflatten(-1, (heads, -1)).transpose(-3, -2)


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(-1, keepdim=True)
