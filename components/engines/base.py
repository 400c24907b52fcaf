"""The engine protocol."""

from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Protocol

import numpy as np

from pawl.components.errors import PawlError
from pawl.components.records import FinishReason, Sampling

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Request:
    prompt_ids: tuple[int, ...]
    seed: int
    max_new_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    stop_token_ids: frozenset[int] = frozenset()
    stop_strings: tuple[str, ...] = ()
    may_continue: bool = False  # Whether a later prompt may begin with this one and its completion.
    cache: object = field(default=None, compare=False)  # Of the completion that this prompt continues.
    media: tuple[str, ...] = ()  # The hashes of the prompt's images, in order.

    def ending_on(self, token_id: int) -> "Request":
        return replace(self, stop_token_ids=self.stop_token_ids | {token_id})


@dataclass(frozen=True, eq=False)
class Completion:
    """The sampled ids, the one that stopped it included, with one logprob and one weight version each."""

    token_ids: np.ndarray
    logprobs: np.ndarray  # Under the distribution really sampled from: after temperature, top-k and top-p.
    weight_versions: np.ndarray
    finish_reason: FinishReason
    cache: object = None  # Keys and values, which live as long as this does. vLLM and SGLang keep their own.


class Engine(Protocol):
    """Not for several threads at once. A request's seed decides its tokens, and its neighbours do not."""

    @property
    def is_busy(self) -> bool:
        """Whether `step` has anything to do."""

    def submit(self, requests: Mapping[Hashable, Request]) -> None:
        """Queue these, under plain names such as numbers or tuples of them, behind all earlier ones."""

    def step(self) -> dict[Hashable, Completion]:
        """Returns as soon as any request has gained a token, with those that have finished since the last call."""

    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        """One completion for each request, in order, from an engine that is not busy."""
        self.submit(dict(enumerate(requests)))
        finished: dict[Hashable, Completion] = {}
        while self.is_busy:
            finished |= self.step()
        return [finished[index] for index in range(len(requests))]

    def take_counts(self) -> Counter[str]:
        """`drafted_tokens` and `accepted_tokens` of speculative decoding, since the last call."""

    def load_weights(self, bucket: Mapping[str, "Tensor"]) -> None:
        """Overwrite some weights in place, by Hugging Face name. The bucket's memory is reused after the call.

        Until the commit, only further buckets may follow.
        """

    def commit_weights(self, version: int) -> None:
        """Declare that the buckets loaded since the last commit make up this whole version.

        Unfinished requests keep their tokens and go on under it, with nothing cached from the old weights.
        """

    def sleep(self) -> None:
        """Leave the device to another worker, while not busy. Only `wake` may follow. The weights survive."""

    def wake(self) -> None: ...

    def close(self) -> None:
        """End whatever processes it has."""


def require_whole_version(version: int, missing: Collection[str]) -> None:
    if missing:
        raise PawlError(f"Weight version {version} lacks {len(missing)} tensors, such as {min(missing)}.")
