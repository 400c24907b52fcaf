"""The built-in engine, which runs Pawl's decoding loop on a transformers model: the trainer's, or its own copy."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pawl.components.config.engine import SpeculationSettings
from pawl.components.core.hardware import release_cached_memory
from pawl.components.engines.base import Completion, Decode, Request, require_whole_version
from pawl.components.engines.capabilities import require_shared_path
from pawl.components.engines.native.decoding import DecodingEngine, later_turns
from pawl.components.engines.native.graphs import Graphs
from pawl.components.engines.native.paged_attention import KernelPagedAttention, choose_attention
from pawl.components.engines.native.plain_decoder import PlainDecoder
from pawl.components.engines.native.recurrent_layers import choose_recurrence
from pawl.components.engines.native.recurrent_step import KernelRecurrentStep
from pawl.components.engines.native.routes import RouteRecorder
from pawl.components.engines.native.shared_decoder import SharedDecoder, TextPass
from pawl.components.engines.native.token_loop import admit_graphs
from pawl.components.errors import PawlError
from pawl.components.kernels.attention_hook import Attention, LayerRule
from pawl.components.kernels.distribution import draw
from pawl.components.kernels.recurrence import Recurrence
from pawl.components.kernels.tree_attention import TreeAttention
from pawl.components.models.cpu_linear import PackedWeights
from pawl.components.models.families import family_of
from pawl.components.models.fast_path_probe import probe_sequences
from pawl.components.models.language_model import LanguageModel
from pawl.components.models.offload import CpuOffloader
from pawl.components.models.routers import find_routers, recording_routes
from pawl.components.packing.tree import build_tree

DIRECT_PASS_KERNEL = "the layers in decoding"


class _UnshardedHead:
    draw = staticmethod(draw)

    def __init__(self, model: LanguageModel) -> None:
        self.device, self.logits = model.device, model.logits


class SharedWeightsEngine(DecodingEngine):
    """An engine that samples from a model that a trainer in the same process updates while the engine is idle."""

    _owns_weights = False

    def __init__(
        self, model: LanguageModel, decode: Decode, max_sequences: int, speculation: SpeculationSettings | None = None
    ) -> None:
        if speculation:
            require_shared_path("rollout.engine.speculation", model.slow_reason)
        if model.slow_reason:
            super().__init__(PlainDecoder(model), _UnshardedHead(model), decode, max_sequences, speculation)
        else:
            attention = choose_attention(model.kernels, model.attention_shapes, model.device)
            recurrence = choose_recurrence(model.kernels, model.recurrent_shapes, model.device, speculation)
            decoder = SharedDecoder(model, _choose_pass(model), attention, recurrence, model.lookahead)
            super().__init__(decoder, _UnshardedHead(model), decode, max_sequences, speculation)
            # The plain paths' shapes change with every token, and a graph would hold their caches' addresses.
            has_fixed_step = recurrence is None or isinstance(recurrence.step, KernelRecurrentStep)
            if isinstance(attention, KernelPagedAttention) and has_fixed_step:
                admit_graphs(model.kernels, Graphs(model.module), self._loop)
        self.model = model
        self._packed = PackedWeights(model.module)

    def submit(self, requests: Mapping[Hashable, Request]) -> None:
        super().submit({name: self._with_keys(request) for name, request in requests.items()})

    @torch.inference_mode()
    def step(self) -> dict[Hashable, Completion]:
        try:
            if self.is_busy:
                self._packed.make()
            if self._loop.graphs and not self._running:
                self._loop.graphs.drop_if_weights_moved()
            finished = super().step()
        finally:
            if not self.is_busy and not self._owns_weights:
                self._packed.drop()  # The trainer is about to use these layers, and then to change them.
        if self.model.image_inputs:
            self.model.release_images(keeping=self._media(with_running=False))
        return finished

    def load_weights(self, bucket: Mapping[str, Tensor]) -> None:
        raise PawlError("This engine samples from the trainer's weights, and takes no others.")

    def commit_weights(self, version: int) -> None:
        super().commit_weights(version)
        self.model.release_images()
        if self.model.image_inputs:
            self.model.image_inputs.forget(keeping=self._media(with_running=True))

    def sleep(self) -> None:
        if self._loop.graphs:
            self._loop.graphs.drop()
        release_cached_memory(self.model.device)

    def wake(self) -> None:
        """Do nothing, since the trainer restores the weights."""

    def _route_recorder(self) -> RouteRecorder:
        require_shared_path("model.router_replay", self.model.slow_reason)
        return partial(recording_routes, find_routers(self.model.module))

    def _with_keys(self, request: Request) -> Request:
        """Replace image tokens with keys that identify the image, since the prefix cache compares only ids."""
        if request.media:
            keys = self.model.keys(np.array(request.prompt_ids), request.media)
            request = replace(request, prompt_ids=tuple(keys.tolist()))
            # An image whose tokens see each other both ways can be read only in a prefill.
            if self.model.image_inputs and self.model.image_inputs.format.looks_ahead:
                request = replace(request, cache=None) if min(later_turns(request), default=0) < 0 else request
        return request.ending_on(self.model.image_inputs.format.token_id) if self.model.image_inputs else request


class BuiltinEngine(SharedWeightsEngine):
    """An engine with its own copy of the model, to which the trainer sends each version of the weights.

    With LoRA a version is only the model's `adapters`, by name.
    """

    _owns_weights = True

    def __init__(
        self,
        model: LanguageModel,
        decode: Decode,
        max_sequences: int,
        speculation: SpeculationSettings | None = None,
        adapters: Mapping[str, Tensor] | None = None,
    ) -> None:
        super().__init__(model, decode, max_sequences, speculation)
        self._updated = adapters or {name: slot.tensor for name, slot in model.slots.items()}
        self._loaded: set[str] = set()
        self._offloader = CpuOffloader(model.device)
        self._has_weights = True

    def step(self) -> dict[Hashable, Completion]:
        if self.is_busy and not self._has_weights:
            raise PawlError("The engine was asked to sample before it had a whole set of weights.")
        return super().step()

    def load_weights(self, bucket: Mapping[str, Tensor]) -> None:
        self._packed.drop()
        for name, tensor in bucket.items():
            self._updated[name].detach().copy_(tensor)
        self._loaded |= bucket.keys()

    def commit_weights(self, version: int) -> None:
        require_whole_version(version, self._updated.keys() - self._loaded)
        self._loaded, self._has_weights = set(), True
        super().commit_weights(version)

    def sleep(self) -> None:
        self._packed.drop()
        parameters, updated = set(self.model.module.parameters()), set(self._updated.values())
        self._offloader.offload(parameters - updated, are_frozen=True)
        self._offloader.discard(parameters & updated)
        self._has_weights = False
        super().sleep()

    def wake(self) -> None:
        self._offloader.restore()


def _choose_pass(model: LanguageModel) -> TextPass:
    """Return the direct pass if the model's family allows it and the results agree, or else the model's own forward."""
    model_type = model.module.config.model_type
    is_stock = type(model.module.base_model).__module__ == f"transformers.models.{model_type}.modeling_{model_type}"
    direct = partial(_direct_pass, model.module.base_model, [shape.rule for shape in model.attention_shapes])
    is_known, compare = is_stock and family_of(model_type).direct_pass, partial(_compare_with_stock, model, direct)
    return direct if is_known and model.kernels.admit(DIRECT_PASS_KERNEL, compare) else model.forward_text


@torch.inference_mode()
def _compare_with_stock(model: LanguageModel, direct: TextPass) -> tuple[list[Tensor], list[Tensor]]:
    tree = build_tree(probe_sequences(model.module.name_or_path, model.vocab_size, model.dtype)[:1])
    row = model.indices(tree.token_ids), model.indices(tree.positions)
    return [direct(*row, TreeAttention(tree), None)], [model.forward_text(*row, TreeAttention(tree))]


def _direct_pass(
    body: Any, rules: list[LayerRule], ids: Tensor, positions: Tensor, attention: Attention, _: Recurrence | None
) -> Tensor:
    """Run Llama-like layers by calling their norms, projections and MLPs: the same arithmetic in fewer operators.

    With a few dozen tokens, a stock layer's wrappers, views and rotary embedding are costly beside its matrix products.
    """
    hidden = body.embed_tokens(ids[None])
    cos, sin = (x[0, :, None] for x in body.rotary_emb(hidden, positions[None]))
    tokens, width = len(ids), sin.shape[-1]
    sin = torch.cat([-sin[..., : width // 2], sin[..., width // 2 :]], -1)
    for layer, rule in zip(body.layers, rules, strict=True):
        parts, normed = layer.self_attn, layer.input_layernorm.forward(hidden)
        query, key, value = (
            x.forward(normed).view(tokens, -1, width) for x in (parts.q_proj, parts.k_proj, parts.v_proj)
        )
        if "q_norm" in parts._modules:
            query, key = parts.q_norm.forward(query), parts.k_norm.forward(key)
        both = torch.cat([query, key], 1)
        both = both.roll(width // 2, -1).mul_(sin).add_(both.mul_(cos)).transpose(0, 1)
        query, key = both.split_with_sizes([query.shape[1], key.shape[1]])
        mixed = attention(query, key, value.transpose(0, 1), rule)
        hidden.add_(parts.o_proj.forward(mixed.reshape(1, tokens, -1)))
        hidden.add_(layer.mlp.forward(layer.post_attention_layernorm.forward(hidden)))
    return body.norm(hidden)[0]
