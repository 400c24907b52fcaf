"""The built-in engine: batched decoding in which finished sequences leave and waiting ones join."""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from pawl.components.engines.base import Completion, Request
from pawl.components.engines.narrow_linear import speed_up_narrow_batches
from pawl.components.engines.plain_decoder import PlainDecoder
from pawl.components.engines.shared_decoder import SharedDecoder
from pawl.components.errors import PawlError
from pawl.components.models.distribution import draw
from pawl.components.models.hardware import release_cached_memory, return_freed_memory
from pawl.components.models.language_model import LanguageModel
from pawl.components.records import FinishReason


class Decoder(Protocol):
    """The running sequences, one per row. `join` and `advance` return the features that predict their next tokens."""

    def join(self, prompts: Sequence[tuple[int, ...]]) -> Tensor:
        """Add a row for each prompt, after the present ones."""

    def advance(self, token_ids: Sequence[int]) -> Tensor:
        """Append a token to every row."""

    def keep(self, rows: Sequence[int]) -> None:
        """Drop all but these rows, which take this order."""


@dataclass
class _Sequence:
    request: Request
    random: np.random.Generator
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finish_reason: FinishReason | None = None


class BuiltinEngine:
    """`decode` turns ids into text, special tokens included, to look for stop strings."""

    def __init__(self, model: LanguageModel, decode: Callable[[list[int]], str], max_sequences: int) -> None:
        self._model = model
        self._device = model.device
        self._decode = decode
        self._max_sequences = max_sequences
        self._version = 0
        self._loaded: set[str] = set()
        speed_up_narrow_batches(model.module)

    @torch.inference_mode()
    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        if not requests:
            return []
        sequences = [_Sequence(request, np.random.default_rng(request.seed)) for request in requests]
        # Equal prompts queue side by side, so that a prompt is still cached when its last sample joins.
        waiting = deque(sorted(sequences, key=lambda sequence: sequence.request.prompt_ids))
        running: list[_Sequence] = []
        decoder: Decoder = (
            PlainDecoder(self._model)
            if self._model.slow_reason
            else SharedDecoder(self._model, requests, self._max_sequences)
        )
        while waiting or running:
            features = [decoder.advance([sequence.token_ids[-1] for sequence in running])] if running else []
            joining = [waiting.popleft() for _ in range(min(len(waiting), self._max_sequences - len(running)))]
            if joining:
                features.append(decoder.join([sequence.request.prompt_ids for sequence in joining]))
                running += joining
            self._extend(running, self._model.logits(torch.cat(features)))
            if any(sequence.finish_reason for sequence in running):
                rows = _fill_gaps([sequence.finish_reason is None for sequence in running])
                decoder.keep(rows)
                running = [running[row] for row in rows]
        return [self._completion(sequence) for sequence in sequences]

    def load_weights(self, bucket: Mapping[str, Tensor]) -> None:
        weights = self._model.weights()
        for name, tensor in bucket.items():
            weights[name].copy_(tensor)
        self._loaded |= bucket.keys()

    def commit_weights(self, version: int) -> None:
        missing = self._model.weights().keys() - self._loaded
        if missing:
            raise PawlError(f"Weight version {version} lacks {len(missing)} tensors, such as {min(missing)}.")
        self._version, self._loaded = version, set()

    def sleep(self) -> None:
        self._model.module.to("cpu")
        release_cached_memory(self._device)
        return_freed_memory()

    def wake(self) -> None:
        self._model.module.to(self._device)

    def _extend(self, running: list[_Sequence], logits: Tensor) -> None:
        for sampling in dict.fromkeys(sequence.request.sampling for sequence in running):
            rows = [row for row, sequence in enumerate(running) if sequence.request.sampling == sampling]
            uniforms = logits.new_tensor([running[row].random.random() for row in rows], dtype=torch.float64)
            tokens, logprobs = draw(logits if len(rows) == len(running) else logits[rows], sampling, uniforms)
            for row, token, logprob in zip(rows, tokens.tolist(), logprobs.tolist(), strict=True):
                if math.isnan(logprob):
                    raise PawlError("The model's logits are not finite: its weights are damaged or training diverged.")
                sequence = running[row]
                sequence.token_ids.append(token)
                sequence.logprobs.append(logprob)
                sequence.finish_reason = self._finish_reason(sequence.request, sequence.token_ids)

    def _finish_reason(self, request: Request, token_ids: list[int]) -> FinishReason | None:
        if token_ids[-1] in request.stop_token_ids:
            return "stop"
        if request.stop_strings:
            # A token is at least a byte. The extra ones absorb what decoding does to the start of the text.
            reach = max(len(text.encode()) for text in request.stop_strings) + 4
            tail = self._decode(token_ids[-reach:])
            if any(text in tail for text in request.stop_strings):
                return "stop"
        return "length" if len(token_ids) >= request.max_new_tokens else None

    def _completion(self, sequence: _Sequence) -> Completion:
        assert sequence.finish_reason is not None
        token_ids = np.array(sequence.token_ids, dtype=np.int32)
        logprobs = np.array(sequence.logprobs, dtype=np.float32)
        return Completion(token_ids, logprobs, np.full_like(token_ids, self._version), sequence.finish_reason)


def _fill_gaps(alive: list[bool]) -> list[int]:
    """The living rows, ordered so that as few as possible move: the last ones take the places of the dead."""
    count = sum(alive)
    movers = (row for row in range(count, len(alive)) if alive[row])
    return [row if alive[row] else next(movers) for row in range(count)]
