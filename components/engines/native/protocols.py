"""The protocols through which the decoding loop uses a model's body and its output head."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from pawl.components.engines.native.routes import RouteRecorder
from pawl.components.records import Sampling


class NewSequence(NamedTuple):
    """A sequence that is about to join the running batch."""

    prompt: tuple[int, ...]  # Other sequences may share it.
    suffix: Sequence[int]  # The tokens after the prompt: an episode's earlier turns, and those sampled so far.
    max_suffix: int  # The most tokens that will ever follow the prompt.
    saved_kv: Any = None  # From `Decoder.save_kv`. It covers the prompt and part of the suffix, but never all of it.


class Joined(NamedTuple):
    """What the model made of the sequences that have joined."""

    features: Tensor  # Of each one's last token.
    routes: Sequence[np.ndarray] = ()  # If recorded, those of each one's tokens. Any that `saved_kv` covers lack them.


class Decoder(Protocol):
    """A model's body and cache, with one row for each running sequence. A token's features predict the next token.

    Between `locate` and `extend`, `forward` may run several times without the host seeing the results.
    """

    @property
    def can_rewind(self) -> bool:
        """Whether `forward` may process tokens that `extend` then discards."""

    def reserve(self, sequences: Sequence[NewSequence], max_sequences: int) -> None:
        """Make room in the cache for any `max_sequences` of the sequences at once."""

    def join(self, sequences: Sequence[NewSequence], recorder: RouteRecorder | None = None) -> Joined:
        """Add a row for each sequence. Between two calls of `clear`, either all calls have a recorder or none has."""

    def save_kv(self, row: int) -> Any:
        """Return a copy of the row's cache that any decoder with the same weights can use, or None if it cannot."""

    def locate(self, counts: Sequence[int], passes: int) -> np.ndarray:
        """Return the locations (see `kv_cache`) of each row's next `counts` tokens. Each pass advances them by one."""

    def forward(self, token_ids: Tensor, locations: Tensor) -> Tensor:
        """Return the features of sampled tokens."""

    def extend(self, counts: Sequence[int]) -> None:
        """Keep the first `counts` of the tokens that each row has processed since `locate`."""

    def keep(self, rows: Sequence[int]) -> None:
        """Drop all rows except `rows`, which take the given order."""

    def clear(self) -> None:
        """Drop all rows, and free whatever was cached."""


class SamplingHead(Protocol):
    """A model's output layer, which turns features into sampled tokens."""

    @property
    def device(self) -> torch.device: ...

    def logits(self, features: Tensor) -> Tensor: ...

    def draw(self, logits: Tensor, sampling: Sampling, uniforms: Tensor) -> tuple[Tensor, Tensor]:
        """Return a token and its logprob for each row, as `kernels.distribution.draw` does."""
