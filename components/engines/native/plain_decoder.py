"""A decoder that uses the model's own cache, for architectures whose prefixes cannot be shared."""

import inspect
from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pawl.components.engines.native.kv_cache import LOCATION_COLUMNS
from pawl.components.engines.native.protocols import Joined, NewSequence
from pawl.components.engines.native.routes import RouteRecorder
from pawl.components.models.language_model import LanguageModel

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # Models with remote code may use an older name.


class _Cohort:
    """Samples of one prompt that joined together. They stay equally long, so they need no padding."""

    def __init__(self, model: LanguageModel, prompt: tuple[int, ...], size: int) -> None:
        self._model = model
        self._history = model.indices([prompt] * size)
        self._cache: dict[str, object] = {}
        can_skip_logits = "logits_to_keep" in inspect.signature(model.module.forward).parameters
        self._options = {"logits_to_keep": 1} if can_skip_logits else {}
        self.logits = self._forward()

    def advance(self, tokens_by_lane: dict[int, int]) -> None:
        # Not every kind of cache can drop a row, so a finished lane repeats its last token until all are done.
        tokens = self._history[:, -1].clone()
        tokens[list(tokens_by_lane)] = self._model.indices(list(tokens_by_lane.values()))
        self._history = torch.cat([self._history, tokens[:, None]], 1)
        self.logits = self._forward()

    def _forward(self) -> Tensor:
        unread = self._history[:, -1:] if self._cache else self._history
        output = self._model.module(input_ids=unread, use_cache=True, **self._cache, **self._options)
        self._cache = dict([(name, output[name]) for name in _CACHE_NAMES if name in output][:1])
        return output.logits[:, -1].clone()


class PlainDecoder:
    can_rewind = False  # Not every kind of cache can drop its last tokens.

    def __init__(self, model: LanguageModel) -> None:
        self._model = model
        self._rows: list[tuple[_Cohort, int]] = []

    def reserve(self, sequences: Sequence[NewSequence], max_sequences: int) -> None:
        """Do nothing, since the model's caches grow on demand."""

    def save_kv(self, row: int) -> None:
        """Return None, since not every kind of cache can copy out a row."""

    def join(self, sequences: Sequence[NewSequence], recorder: RouteRecorder | None = None) -> Joined:
        assert recorder is None, "the slow path records no routes"
        prompts = [(*sequence.prompt, *sequence.suffix) for sequence in sequences]
        sizes = Counter(prompts)
        cohorts = {prompt: _Cohort(self._model, prompt, size) for prompt, size in sizes.items()}
        lanes = {prompt: iter(range(size)) for prompt, size in sizes.items()}
        joined = [(cohorts[prompt], next(lanes[prompt])) for prompt in prompts]
        self._rows += joined
        return Joined(torch.stack([cohort.logits[lane] for cohort, lane in joined]))

    def locate(self, counts: Sequence[int], passes: int) -> np.ndarray:
        """Return zeros, since the model's caches track each row's position."""
        return np.zeros((len(self._rows), LOCATION_COLUMNS), dtype=np.int64)

    def forward(self, token_ids: Tensor, locations: Tensor) -> Tensor:
        tokens: dict[_Cohort, dict[int, int]] = {}
        for (cohort, lane), token in zip(self._rows, token_ids.tolist(), strict=True):
            tokens.setdefault(cohort, {})[lane] = token
        for cohort, tokens_by_lane in tokens.items():
            cohort.advance(tokens_by_lane)
        return torch.stack([cohort.logits[lane] for cohort, lane in self._rows])

    def extend(self, counts: Sequence[int]) -> None:
        assert set(counts) == {1}, "each row has read one token, which cannot be taken back"

    def keep(self, rows: Sequence[int]) -> None:
        self._rows = [self._rows[row] for row in rows]

    def clear(self) -> None:
        self._rows = []
