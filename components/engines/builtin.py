"""The built-in engine: Pawl's decoding loop over a stock model of its own."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from pawl.components.engines.base import Completion, Request, require_whole_version
from pawl.components.engines.decoding import DecodingEngine
from pawl.components.engines.plain_decoder import PlainDecoder
from pawl.components.engines.shared_decoder import SharedDecoder
from pawl.components.engines.stopping import Decode
from pawl.components.errors import InputError
from pawl.components.models.cpu_linear import PackedWeights
from pawl.components.models.distribution import draw
from pawl.components.models.hardware import release_cached_memory, return_freed_memory
from pawl.components.models.language_model import LanguageModel
from pawl.components.recipe.engine import SpeculationSettings


class _WholeHead:
    draw = staticmethod(draw)

    def __init__(self, model: LanguageModel) -> None:
        self._model, self.device = model, model.device

    def logits(self, features: Tensor) -> Tensor:
        return self._model.logits(features)


class BuiltinEngine(DecodingEngine):
    def __init__(
        self, model: LanguageModel, decode: Decode, max_sequences: int, speculation: SpeculationSettings | None = None
    ) -> None:
        if speculation and model.slow_reason:
            raise InputError(
                "rollout.engine.speculation: the built-in engine cannot check drafts with this model, "
                f"because {model.slow_reason}. Remove the key."
            )
        new_decoder = partial(PlainDecoder, model) if model.slow_reason else partial(SharedDecoder, model)
        super().__init__(new_decoder, _WholeHead(model), decode, max_sequences, speculation)
        self._model = model
        self._device = model.device
        self._loaded: set[str] = set()
        self._packed = PackedWeights(model.module)

    def submit(self, requests: Mapping[Hashable, Request]) -> None:
        super().submit({name: self._with_keys(request) for name, request in requests.items()})

    @torch.inference_mode()
    def step(self) -> dict[Hashable, Completion]:
        if self.is_busy:
            self._packed.make()
        finished = super().step()
        if self._model.sight:
            self._model.release_images(keeping=self._media(with_running=False))
        return finished

    def load_weights(self, bucket: Mapping[str, Tensor]) -> None:
        self._packed.drop()
        weights = self._model.weights()
        for name, tensor in bucket.items():
            weights[name].copy_(tensor)
        self._loaded |= bucket.keys()

    def commit_weights(self, version: int) -> None:
        require_whole_version(version, self._model.weights().keys() - self._loaded)
        self._loaded = set()
        super().commit_weights(version)
        self._model.release_images()
        if self._model.sight:
            self._model.sight.forget(keeping=self._media(with_running=True))

    def sleep(self) -> None:
        self._packed.drop()
        self._model.module.to("cpu")
        release_cached_memory(self._device)
        return_freed_memory()

    def wake(self) -> None:
        self._model.module.to(self._device)

    def _with_keys(self, request: Request) -> Request:
        """The loop tells prompts apart, and finds what it has cached, by comparing these."""
        if request.media:
            keys = self._model.keys(np.array(request.prompt_ids), request.media)
            request = replace(request, prompt_ids=tuple(keys.tolist()))
        return request.ending_on(self._model.sight.format.token_id) if self._model.sight else request
