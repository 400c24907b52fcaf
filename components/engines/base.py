"""The engine protocol."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

import numpy as np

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


@dataclass(frozen=True, eq=False)
class Completion:
    """The sampled ids, the one that stopped it included, with one logprob and one weight version each."""

    token_ids: np.ndarray
    logprobs: np.ndarray  # Under the distribution really sampled from: after temperature, top-k and top-p.
    weight_versions: np.ndarray
    finish_reason: FinishReason


class Engine(Protocol):
    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        """One completion for each request, in order. A request's seed decides its tokens, not its neighbours."""

    def load_weights(self, bucket: Mapping[str, "Tensor"]) -> None:
        """Overwrite some weights in place, by Hugging Face name."""

    def commit_weights(self, version: int) -> None:
        """Declare that the buckets loaded since the last commit make up this whole version."""

    def sleep(self) -> None:
        """Leave the device to another worker. Only `wake` may follow."""

    def wake(self) -> None: ...
