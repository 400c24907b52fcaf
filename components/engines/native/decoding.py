"""Pawl's continuous batching, in which finished sequences leave the batch and waiting ones join it."""

from collections import Counter, deque
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from pawl.components.config.engine import SpeculationSettings
from pawl.components.engines.base import Completion, Decode, Engine, Request, RequestState
from pawl.components.engines.native.drafting import Draft, Drafter
from pawl.components.engines.native.protocols import Decoder, NewSequence, SamplingHead
from pawl.components.engines.native.routes import RouteRecorder
from pawl.components.engines.native.token_loop import Lane, TokenLoop
from pawl.components.errors import PawlError
from pawl.components.records import extended_routes

# Reading tokens makes the host wait for a GPU. On a CPU it is free, and lets a finished sequence leave at once.
PASSES_PER_READ = {"cpu": 1, "cuda": 16}


@dataclass(frozen=True, eq=False)
class _Cache:
    """The cache that a completion passes to the request that continues it."""

    prompt_length: int  # The length of the first turn's prompt, which the episodes of a group share.
    token_ids: tuple[int, ...]
    weights: object  # Identifies the commit of weights that computed it.
    saved_kv: Any
    routes: np.ndarray | None


def _cache_of(request: Request) -> _Cache | None:
    cache, ids = request.cache, request.prompt_ids
    return cache if isinstance(cache, _Cache) and ids[: len(cache.token_ids)] == cache.token_ids else None


def later_turns(request: Request) -> tuple[int, ...]:
    """Return the tokens of the request's prompt that a decoder will get as a suffix."""
    cache = _cache_of(request)
    return request.prompt_ids[cache.prompt_length :] if cache else ()


class _Sequence(RequestState):
    def __init__(self, name: Hashable, request: Request) -> None:
        super().__init__(name, request)
        self._random, self._uniforms = np.random.default_rng(request.seed), list[float]()
        self.cache = cache = _cache_of(request)
        self.prompt = request.prompt_ids[: cache.prompt_length] if cache else request.prompt_ids
        self.route_parts = [cache.routes] if cache and cache.routes is not None else []

    @property
    def routes(self) -> np.ndarray | None:
        return np.concatenate(self.route_parts) if self.route_parts else None

    @property
    def budget(self) -> int:
        return self.request.max_new_tokens - len(self.token_ids)

    def uniforms(self, count: int, skipping: int = 0) -> list[float]:
        """Return the random numbers of the next tokens. The n-th token always gets the seed's n-th number."""
        end = len(self.token_ids) + skipping + count
        if end > len(self._uniforms):
            self._uniforms += self._random.random(end).tolist()
        return self._uniforms[end - count : end]

    def lanes(self, draft: Draft, passes: int) -> list[Lane]:
        """Return a lane for the sequence's last token, and one for each drafted token."""
        stops, sampling = self.request.stop_token_ids, self.request.sampling
        return [
            Lane(token_id, self.budget - offset, stops, sampling, self.uniforms(passes, offset))
            for offset, token_id in enumerate((self.token_ids[-1], *draft.token_ids))
        ]

    def as_new(self, weights: object) -> NewSequence:
        earlier = self.request.prompt_ids[len(self.prompt) :]
        saved_kv = self.cache.saved_kv if self.cache and self.cache.weights is weights else None
        return NewSequence(
            self.prompt, [*earlier, *self.token_ids], len(earlier) + self.request.max_new_tokens, saved_kv
        )


class DecodingEngine(Engine):
    """The base of engines that use Pawl's decoding loop. When idle, it holds no state that could change a result."""

    _waiting: deque[_Sequence]
    _running: list[_Sequence]

    def __init__(
        self,
        decoder: Decoder,
        head: SamplingHead,
        decode: Decode,
        max_sequences: int,
        speculation: SpeculationSettings | None,
    ) -> None:
        self._decoder, self._device, self._decode, self._max_sequences = decoder, head.device, decode, max_sequences
        self._loop, self._speculation = TokenLoop(decoder, head), speculation
        # Drafts are made on the host, from each sequence's latest tokens.
        self._passes = PASSES_PER_READ[head.device.type] if decoder.can_rewind and not speculation else 1
        self._version, self._weights = 0, object()  # Each commit makes a new object, which expires old caches.
        self._counts: Counter[str] = Counter()
        self._recorder: RouteRecorder | None = None
        self._reset()

    @property
    def is_busy(self) -> bool:
        return self._has_requests

    def submit(self, requests: Mapping[Hashable, Request]) -> None:
        if self._recorder is None and any(request.records_routes for request in requests.values()):
            self._recorder = self._route_recorder()
            self._expire_caches()  # They were made without routes.
        # Equal prompts queue side by side, so that a prompt is still cached when its last sample joins.
        for name, request in sorted(requests.items(), key=lambda item: item[1].prompt_ids):
            self._waiting.append(_Sequence(name, request))
        self._is_reserved = False

    @torch.no_grad()
    def step(self) -> dict[Hashable, Completion]:
        try:
            finished = self._step() if self._has_requests else {}
        except BaseException:
            self._reset()  # The cache may be half written.
            raise
        if not self._has_requests:
            self._reset()
        return finished

    def sampled(self, name: Hashable) -> list[int]:
        """Return the tokens that an unfinished request has so far."""
        return next(list(x.token_ids) for x in (*self._running, *self._waiting) if x.name == name)

    def cancel(self, name: Hashable) -> None:
        """Drop a request, if it is unfinished."""
        self._waiting = deque(sequence for sequence in self._waiting if sequence.name != name)
        rows = [row for row, sequence in enumerate(self._running) if sequence.name != name]
        if not rows and not self._waiting:
            self._reset()
        elif len(rows) < len(self._running):
            with torch.inference_mode():  # The cache was made in that mode.
                self._decoder.keep(rows)
            self._running = [self._running[row] for row in rows]

    def take_counts(self) -> Counter[str]:
        counts, self._counts = self._counts, Counter()
        return counts

    def commit_weights(self, version: int) -> None:
        self._version = version
        self._expire_caches()

    def close(self) -> None:
        self._reset()

    def _route_recorder(self) -> RouteRecorder:
        """Return a recorder of the model's routers. From the first request that asks for routes, every pass uses it."""
        raise PawlError("This engine cannot tell which experts it chose.")

    def _expire_caches(self) -> None:
        self._weights = object()
        self._waiting.extendleft(reversed(self._running))  # They rejoin with the tokens that they already have.
        self._running, self._is_reserved = [], False
        self._decoder.clear()

    @property
    def _has_requests(self) -> bool:
        return bool(self._waiting or self._running)

    def _media(self, with_running: bool) -> set[str]:
        sequences = (*self._waiting, *self._running) if with_running else self._waiting
        return {sha256 for sequence in sequences for sha256 in sequence.request.media}

    def _reset(self) -> None:
        self._waiting, self._running = deque(), []
        self._decoder.clear()
        self._drafter = Drafter(self._speculation, self._device) if self._speculation else None
        self._is_reserved = False

    def _step(self) -> dict[Hashable, Completion]:
        decoder, running, waiting = self._decoder, self._running, self._waiting
        if not self._is_reserved:
            decoder.reserve([x.as_new(self._weights) for x in (*running, *waiting)], self._max_sequences)
            self._is_reserved = True
        if running:
            self._advance()
        if joining := [waiting.popleft() for _ in range(min(len(waiting), self._max_sequences - len(running)))]:
            self._join(joining)
        finished = {x.name: self._completion(x, row) for row, x in enumerate(running) if x.finish_reason}
        if finished:
            rows = [row for row, sequence in enumerate(running) if sequence.finish_reason is None]
            decoder.keep(rows)
            self._running = [running[row] for row in rows]
        return finished

    def _advance(self) -> None:
        """Sample as if there were no drafts. Where a sampled token equals the drafted one, the next lane is valid."""
        running, drafts = self._running, [self._draft(sequence) for sequence in self._running]
        passes, counts = min(self._passes, max(x.budget for x in running)), [1 + len(x.token_ids) for x in drafts]
        lanes = [lane for x, draft in zip(running, drafts, strict=True) for lane in x.lanes(draft, passes)]
        drawn, gains = self._loop.run(lanes, self._decoder.locate(counts, passes), self._recorder), []
        for sequence, draft, first in zip(running, drafts, accumulate(counts, initial=0), strict=False):
            before = len(sequence.token_ids)
            for offset, lane in enumerate(range(first, first + 1 + len(draft.token_ids))):
                sequence.extend(drawn.token_ids[lane], drawn.logprobs[lane], self._version, self._decode)
                if not _is_accepted(draft, offset, sequence):
                    break
                self._counts["accepted_tokens"] += 1
                if sequence.finish_reason:
                    break
            gains.append(len(sequence.token_ids) - before)
            if drawn.routes is not None:  # A sequence has either several lanes or several passes.
                sequence.route_parts.append(np.concatenate(drawn.routes[first : lane + 1])[: gains[-1]])
            if self._drafter:
                self._drafter.learn(sequence.request.prompt_ids, sequence.token_ids, gains[-1], draft)
        self._decoder.extend(gains)

    def _join(self, joining: list[_Sequence]) -> None:
        """Prefill new sequences, and sample the first token of each."""
        features, routes = self._decoder.join([x.as_new(self._weights) for x in joining], self._recorder)
        for sequence, own in zip(joining, routes, strict=False):
            sequence.route_parts = [extended_routes(sequence.routes, own, len(own))]
        samplings, uniforms = [x.request.sampling for x in joining], [x.uniforms(1)[0] for x in joining]
        drawn = self._loop.draw_after(features, samplings, uniforms)
        self._running += joining
        if self._drafter:
            self._drafter.follow(sequence.request.prompt_ids for sequence in self._running)
        for sequence, token_ids, logprobs in zip(joining, drawn.token_ids, drawn.logprobs, strict=True):
            sequence.extend(token_ids, logprobs, self._version, self._decode)
            if self._drafter:
                self._drafter.learn(sequence.request.prompt_ids, sequence.token_ids, 1, Draft())

    def _completion(self, sequence: _Sequence, row: int) -> Completion:
        request, routes, cache = sequence.request, sequence.routes, None
        if request.may_continue:
            token_ids = (*request.prompt_ids, *sequence.token_ids)
            cache = _Cache(len(sequence.prompt), token_ids, self._weights, self._decoder.save_kv(row), routes)
        return sequence.completion(cache, routes if request.records_routes else None)

    def _draft(self, sequence: _Sequence) -> Draft:
        if self._drafter is None:
            return Draft()
        room = sequence.budget - 1
        draft = self._drafter.draft(sequence.request.prompt_ids, sequence.token_ids, room, len(self._running))
        self._counts["drafted_tokens"] += len(draft.token_ids)
        return draft


def _is_accepted(draft: Draft, offset: int, sequence: _Sequence) -> bool:
    return offset < len(draft.token_ids) and draft.token_ids[offset] == sequence.token_ids[-1]
