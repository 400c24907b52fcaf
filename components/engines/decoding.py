"""Pawl's decoding loop, in which finished sequences leave the batch and waiting ones join it."""

from collections import Counter, deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from pawl.components.engines.base import Completion, Engine, Request
from pawl.components.engines.drafting import Draft, Drafter
from pawl.components.engines.stopping import Decode
from pawl.components.engines.unfinished import Unfinished
from pawl.components.recipe.engine import SpeculationSettings
from pawl.components.records import Sampling


class Joiner(NamedTuple):
    """A sequence as it asks for a row."""

    prompt: tuple[int, ...]  # Other sequences may share it.
    begun: Sequence[int]  # What follows: an episode's earlier turns, and what has been sampled so far.
    room: int  # The most tokens that will follow the prompt.
    stash: Any = None  # Of the prompt and some of `begun`, but not all.


class Decoder(Protocol):
    """The running sequences, one per row. A token's features are what predicts the token after it."""

    def reserve(self, joiners: Sequence[Joiner], max_sequences: int) -> None:
        """Make room for any `max_sequences` of these at once."""

    def join(self, joiners: Sequence[Joiner]) -> Tensor:
        """Add a row for each. Returns their last tokens' features."""

    def stash(self, row: int) -> Any:
        """A copy of the row's keys and values, for any decoder of the same weights. None if it cannot make one."""

    def advance(self, runs: Sequence[Sequence[int]]) -> Tensor:
        """Append some tokens to each row. Returns the features of them all, end to end."""

    def retract(self, counts: Sequence[int]) -> None:
        """Take so many tokens off the end of each row."""

    def keep(self, rows: Sequence[int]) -> None:
        """Drop all but these rows, which take this order."""


class Head(Protocol):
    """From features to tokens."""

    @property
    def device(self) -> torch.device: ...

    def logits(self, features: Tensor) -> Tensor: ...

    def draw(self, logits: Tensor, sampling: Sampling, uniforms: Tensor) -> tuple[Tensor, Tensor]:
        """As `distribution.draw`."""


@dataclass(frozen=True, eq=False)
class _Cache:
    """What a completion hands on to the request that continues it."""

    prompt_length: int  # Of the first turn, which the episodes of a group share.
    token_ids: tuple[int, ...]
    weights: object
    stash: Any


class _Sequence(Unfinished):
    def __init__(self, name: Hashable, request: Request) -> None:
        super().__init__(name, request)
        self.random = np.random.default_rng(request.seed)
        cache, ids = request.cache, request.prompt_ids
        self.cache = cache if isinstance(cache, _Cache) and ids[: len(cache.token_ids)] == cache.token_ids else None
        self.prompt = ids[: self.cache.prompt_length] if self.cache else ids

    def joiner(self, weights: object) -> Joiner:
        earlier = self.request.prompt_ids[len(self.prompt) :]
        stash = self.cache.stash if self.cache and self.cache.weights is weights else None
        return Joiner(self.prompt, [*earlier, *self.token_ids], len(earlier) + self.request.max_new_tokens, stash)


class DecodingEngine(Engine):
    """All of an engine but the keeping of its weights. When idle it holds nothing that could change a result."""

    _waiting: deque[_Sequence]
    _running: list[_Sequence]
    _decoder: Decoder | None

    def __init__(
        self,
        new_decoder: Callable[[], Decoder],
        head: Head,
        decode: Decode,
        max_sequences: int,
        speculation: SpeculationSettings | None,
    ) -> None:
        self._new_decoder, self._head, self._decode, self._max_sequences = new_decoder, head, decode, max_sequences
        self._speculation = speculation
        self._version, self._weights = 0, object()  # The latter is new with each commit.
        self._counts: Counter[str] = Counter()
        self._forget()

    @property
    def is_busy(self) -> bool:
        return self._has_requests

    def submit(self, requests: Mapping[Hashable, Request]) -> None:
        # Equal prompts queue side by side, so that a prompt is still cached when its last sample joins.
        for name, request in sorted(requests.items(), key=lambda item: item[1].prompt_ids):
            self._waiting.append(_Sequence(name, request))
        self._has_room = False

    @torch.no_grad()
    def step(self) -> dict[Hashable, Completion]:
        try:
            finished = self._step() if self._has_requests else {}
        except BaseException:
            self._forget()  # The cache may be half written.
            raise
        if not self._has_requests:
            self._forget()
        return finished

    def take_counts(self) -> Counter[str]:
        counts, self._counts = self._counts, Counter()
        return counts

    def commit_weights(self, version: int) -> None:
        self._version, self._weights = version, object()
        self._waiting.extendleft(reversed(self._running))  # They join again, with the tokens that they have.
        self._running, self._decoder, self._has_room = [], None, False

    def close(self) -> None:
        self._forget()

    @property
    def _has_requests(self) -> bool:
        return bool(self._waiting or self._running)

    def _media(self, with_running: bool) -> set[str]:
        sequences = (*self._waiting, *self._running) if with_running else self._waiting
        return {sha256 for sequence in sequences for sha256 in sequence.request.media}

    def _forget(self) -> None:
        self._waiting, self._running, self._decoder = deque(), [], None
        self._drafter = Drafter(self._speculation, self._head.device) if self._speculation else None
        self._has_room = False

    def _step(self) -> dict[Hashable, Completion]:
        decoder = self._decoder = self._decoder or self._new_decoder()
        running, waiting = self._running, self._waiting
        if not self._has_room:
            decoder.reserve([x.joiner(self._weights) for x in (*running, *waiting)], self._max_sequences)
            self._has_room = True
        drafts = [self._draft(sequence) for sequence in running]
        runs = [(x.token_ids[-1], *draft.token_ids) for x, draft in zip(running, drafts, strict=True)]
        features = [decoder.advance(runs)] if running else []
        joining = [waiting.popleft() for _ in range(min(len(waiting), self._max_sequences - len(running)))]
        if joining:
            features.append(decoder.join([sequence.joiner(self._weights) for sequence in joining]))
            running += joining
            drafts += [Draft()] * len(joining)
            if self._drafter:
                self._drafter.follow(sequence.request.prompt_ids for sequence in running)
        gains = self._sample(running, drafts, self._head.logits(torch.cat(features)))
        if self._drafter:
            decoder.retract([len(draft.token_ids) + 1 - gain for draft, gain in zip(drafts, gains, strict=True)])
            for sequence, draft, gain in zip(running, drafts, gains, strict=True):
                self._drafter.learn(sequence.request.prompt_ids, sequence.token_ids, gain, draft)
        finished = {x.name: x.completion(self._cache_of(x, row)) for row, x in enumerate(running) if x.finish_reason}
        if finished:
            rows = _fill_gaps([sequence.finish_reason is None for sequence in running])
            decoder.keep(rows)
            self._running = [running[row] for row in rows]
        return finished

    def _cache_of(self, sequence: _Sequence, row: int) -> _Cache | None:
        if not sequence.request.may_continue:
            return None
        assert self._decoder is not None
        token_ids = (*sequence.request.prompt_ids, *sequence.token_ids)
        return _Cache(len(sequence.prompt), token_ids, self._weights, self._decoder.stash(row))

    def _draft(self, sequence: _Sequence) -> Draft:
        if self._drafter is None:
            return Draft()
        room = sequence.request.max_new_tokens - len(sequence.token_ids) - 1
        draft = self._drafter.draft(sequence.request.prompt_ids, sequence.token_ids, room, len(self._running))
        self._counts["drafted_tokens"] += len(draft.token_ids)
        return draft

    def _sample(self, sequences: list[_Sequence], drafts: list[Draft], logits: Tensor) -> list[int]:
        """Returns how many tokens each gained. Its logits are one row, and one more for each drafted token.

        Every token is drawn as it would be with no draft. Where it is the drafted one, the next row is ready to use.
        """
        firsts = list(accumulate((len(draft.token_ids) + 1 for draft in drafts), initial=0))
        gains, going = [0] * len(sequences), list(range(len(sequences)))
        while going:
            rows = [firsts[index] + gains[index] for index in going]
            self._extend([sequences[index] for index in going], logits if len(rows) == len(logits) else logits[rows])
            accepted = [index for index in going if _is_accepted(drafts[index], gains[index], sequences[index])]
            if accepted:
                self._counts["accepted_tokens"] += len(accepted)
            for index in going:
                gains[index] += 1
            going = [index for index in accepted if not sequences[index].finish_reason]
        return gains

    def _extend(self, sequences: list[_Sequence], logits: Tensor) -> None:
        """Give each a token, drawn from its row of the logits with its own next random number."""
        for sampling in dict.fromkeys(sequence.request.sampling for sequence in sequences):
            rows = [row for row, sequence in enumerate(sequences) if sequence.request.sampling == sampling]
            uniforms = logits.new_tensor([sequences[row].random.random() for row in rows], dtype=torch.float64)
            tokens, logprobs = self._head.draw(logits if len(rows) == len(logits) else logits[rows], sampling, uniforms)
            for row, token, logprob in zip(rows, tokens.tolist(), logprobs.tolist(), strict=True):
                sequences[row].extend(token, logprob, self._version, self._decode)


def _is_accepted(draft: Draft, place: int, sequence: _Sequence) -> bool:
    return place < len(draft.token_ids) and draft.token_ids[place] == sequence.token_ids[-1]


def _fill_gaps(alive: list[bool]) -> list[int]:
    """The living rows, ordered so that as few as possible move: the last ones take the places of the dead."""
    count = sum(alive)
    movers = (row for row in range(count, len(alive)) if alive[row])
    return [row if alive[row] else next(movers) for row in range(count)]
