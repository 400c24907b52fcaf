"""The wrapper through which an engine that knows only stock weights takes updates that hold only adapters."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from pawl.components.config.schema import Recipe
from pawl.components.core.hardware import choose_dtype
from pawl.components.engines import engine_spec
from pawl.components.engines.base import Completion, Engine, Request, require_whole_version
from pawl.components.engines.external.engine import ExternalEngine
from pawl.components.engines.spec import EngineContext
from pawl.components.errors import PawlError
from pawl.components.models import merging
from pawl.components.models.files import policy_class
from pawl.components.models.model_source import ModelSource
from pawl.components.models.named_weights import in_buckets
from pawl.components.models.trained_parts import choose_trained_parts


class AdaptedEngine(Engine):
    """An engine whose base model is read from the model's files in this process, and never sent by the trainer.

    The inner engine applies the adapters that it can itself, since a merge would round small changes away. If anything
    else learns, each update merges that into the stored base anew.
    """

    def __init__(
        self, build: Callable[[EngineContext], Engine], context: EngineContext, source: ModelSource, bucket_bytes: int
    ) -> None:
        model = source.blank()
        adapter = choose_trained_parts(model, source)
        assert adapter is not None
        self._adapter, self._device, self._bucket_bytes = adapter, context.device, bucket_bytes
        linear = (name for name, layer in adapter.layers.items() if merging.is_plain_linear(layer))
        ranks = {name: adapter.matrices(name)[0].out_features for name in linear}
        self.inner = build(replace(context, awaits_weights=True, adapter_ranks=ranks))
        self._external = self.inner if isinstance(self.inner, ExternalEngine) else None
        self.unmerged = self._external.unmerged if self._external else frozenset[str]()
        self._shapes = {name: x.shape for name, x in adapter.trained().items()}
        applied = {adapter.name_of(x) for name in self.unmerged for x in adapter.matrices(name)}
        self._merges, self._received = not applied.issuperset(self._shapes), dict[str, Tensor]()
        self._has_sent_base = False  # An engine may have read the files itself, but would not have quantised them.
        if not (context.awaits_weights and self._external):  # Only an external engine is sent the first version.
            self._apply({}, 0)

    @property
    def is_busy(self) -> bool:
        return self.inner.is_busy

    def submit(self, requests: Mapping[Hashable, Request]) -> None:
        self.inner.submit(requests)

    def step(self) -> dict[Hashable, Completion]:
        return self.inner.step()

    def take_counts(self) -> Counter[str]:
        return self.inner.take_counts()

    def load_weights(self, bucket: Mapping[str, Tensor]) -> None:
        for name, tensor in bucket.items():
            if self._shapes.get(name) != tensor.shape:
                raise PawlError(f"The engine's adapters have no weight {name} of shape {tuple(tensor.shape)}.")
            self._received[name] = tensor.to("cpu", copy=True)

    def commit_weights(self, version: int) -> None:
        received, self._received = self._received, {}
        require_whole_version(version, self._shapes.keys() - received.keys())
        self._apply(received, version)

    def sleep(self) -> None:
        self.inner.sleep()

    def wake(self) -> None:
        self.inner.wake()

    def close(self) -> None:
        self.inner.close()

    @torch.no_grad()
    def _apply(self, trained: Mapping[str, Tensor], version: int) -> None:
        if self._merges or not (self._has_sent_base and self._external and self._external.has_weights):
            self._send_base(trained)
        if self._external and self.unmerged:
            self._external.load_adapter(
                {name: merging.scaled_matrices(self._adapter, name, trained) for name in self.unmerged}
            )
        self.inner.commit_weights(version)

    def _send_base(self, trained: Mapping[str, Tensor]) -> None:
        """Send every weight, merged. None stays referenced, so the commit can return their memory to the device."""
        weights = merging.merged_weights(
            self._adapter, trained, self._device, self._adapter.source.dtype, self.unmerged
        )
        for bucket in in_buckets(weights, self._bucket_bytes):
            self.inner.load_weights(bucket)
        self._has_sent_base = True


def build_adapted_engine(recipe: Recipe, context: EngineContext) -> AdaptedEngine:
    dtype = choose_dtype(recipe.model.precision, context.device)
    source = ModelSource(policy_class(context.files), context.files, recipe.model, dtype)
    build = partial(engine_spec(recipe).build, recipe)
    return AdaptedEngine(build, context, source, recipe.rollout.engine.weight_bucket_mb << 20)
