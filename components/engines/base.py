"""The protocol that every engine implements, with its requests, their state while running, and completions."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Protocol

import numpy as np

from pawl.components.errors import PawlError
from pawl.components.records import FinishReason, Sampling

if TYPE_CHECKING:
    from torch import Tensor

Decode = Callable[[list[int]], str]  # Turns token ids into text, special tokens included.


@dataclass(frozen=True)
class Request:
    prompt_ids: tuple[int, ...]
    seed: int
    max_new_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    stop_token_ids: frozenset[int] = frozenset()
    stop_strings: tuple[str, ...] = ()
    may_continue: bool = False  # Whether a later prompt may begin with this prompt and its completion.
    cache: object = field(default=None, compare=False)  # `Completion.cache` of the turn that this prompt continues.
    media: tuple[str, ...] = ()  # The hashes of the prompt's images, in order.
    records_routes: bool = False  # Whether the completion must have `routes`.

    def ending_on(self, token_id: int) -> "Request":
        return replace(self, stop_token_ids=self.stop_token_ids | {token_id})


@dataclass(frozen=True, eq=False)
class Completion:
    """The sampled token ids, including any stop token, with a logprob and a weight version for each."""

    token_ids: np.ndarray
    logprobs: np.ndarray  # Under the distribution really sampled from: after temperature, top-k and top-p.
    weight_versions: np.ndarray
    finish_reason: FinishReason
    cache: object = None  # The KV cache, for a later turn to reuse. External engines keep theirs and leave this None.
    # The experts of each token that the model read, which is all but the last: int16 [tokens, routers, top_k].
    routes: np.ndarray | None = None


class Engine(Protocol):
    """An inference engine. It is not thread-safe. A request's tokens depend on its seed, and not on its batch."""

    @property
    def is_busy(self) -> bool:
        """Whether any request is unfinished."""

    def submit(self, requests: Mapping[Hashable, Request]) -> None:
        """Queue requests behind all earlier ones. Their names must be plain values, such as numbers or tuples."""

    def step(self) -> dict[Hashable, Completion]:
        """Run until some request gains tokens, and return the completions that have finished since the last call."""

    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        """Return one completion for each request, in order. The engine must not be busy."""
        self.submit(dict(enumerate(requests)))
        finished: dict[Hashable, Completion] = {}
        while self.is_busy:
            finished |= self.step()
        return [finished[index] for index in range(len(requests))]

    def take_counts(self) -> Counter[str]:
        """Return speculative decoding's `drafted_tokens` and `accepted_tokens` since the last call."""

    def load_weights(self, bucket: Mapping[str, "Tensor"]) -> None:
        """Overwrite some weights in place, by Hugging Face name. `adapted.py` has what differs with LoRA.

        The caller reuses the bucket's memory afterwards. Until `commit_weights`, it may only load more buckets.
        """

    def commit_weights(self, version: int) -> None:
        """Declare that the buckets loaded since the last commit make up the whole of `version`.

        Unfinished requests keep their tokens and continue under the new weights, with nothing cached from the old.
        """

    def sleep(self) -> None:
        """Free the device for another worker. The engine must not be busy, and the next call must be `wake`.

        An engine's own copy of the weights is discarded, so a whole version must be loaded before it samples again.
        """

    def wake(self) -> None: ...

    def close(self) -> None:
        """End any processes that the engine started."""


def require_whole_version(version: int, missing: Collection[str]) -> None:
    if missing:
        raise PawlError(f"Weight version {version} lacks {len(missing)} tensors, such as {min(missing)}.")


@dataclass(eq=False)
class RequestState:
    """A request while an engine works on it. `extend` has the rule by which every engine ends a completion."""

    name: Hashable
    request: Request
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    finish_reason: FinishReason | None = None

    def extend(self, token_ids: list[int], logprobs: list[float], version: int, decode: Decode) -> None:
        """Append sampled tokens, up to and including the one that ends the completion."""
        request = self.request
        has_room = len(self.token_ids) + len(token_ids) < request.max_new_tokens
        may_stop = request.stop_strings or not request.stop_token_ids.isdisjoint(token_ids)
        if has_room and not may_stop and math.isfinite(sum(logprobs)):  # The usual case needs no check per token.
            self.token_ids += token_ids
            self.logprobs += logprobs
            self.versions += [version] * len(token_ids)
            return
        for token, logprob in zip(token_ids, logprobs, strict=True):
            if not math.isfinite(logprob):
                raise PawlError("The model's logits are not finite: its weights are damaged or training diverged.")
            self.token_ids.append(token)
            self.logprobs.append(logprob)
            self.versions.append(version)
            if token in request.stop_token_ids or (request.stop_strings and self._has_stop_string(decode)):
                self.finish_reason = "stop"
            elif len(self.token_ids) >= request.max_new_tokens:
                self.finish_reason = "length"
            if self.finish_reason:
                return

    def completion(self, cache: object = None, routes: np.ndarray | None = None) -> Completion:
        assert self.finish_reason is not None
        token_ids, versions = (np.array(x, dtype=np.int32) for x in (self.token_ids, self.versions))
        logprobs = np.array(self.logprobs, dtype=np.float32)
        return Completion(token_ids, logprobs, versions, self.finish_reason, cache, routes)

    def _has_stop_string(self, decode: Decode) -> bool:
        # A token is at least one byte. Four more tokens absorb what decoding does to the start of the text.
        reach = max(len(text.encode()) for text in self.request.stop_strings) + 4
        tail = decode(self.token_ids[-reach:])
        return any(text in tail for text in self.request.stop_strings)
