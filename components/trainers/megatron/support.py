"""The checks that refuse what Megatron cannot train, before any resource is taken. They do not import Megatron."""

import copy
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

from pawl.components.config.parallelism import MegatronSettings
from pawl.components.config.schema import Recipe
from pawl.components.errors import InputError
from pawl.components.models.families import family_of, model_types_with
from pawl.components.trainers.megatron import stock_parts
from pawl.components.trainers.megatron.stock_parts import count_experts, first_of, kind_of, mixers_of

_FIXED_ROTATIONS = ("default", "linear", "llama3", "yarn", "proportional")  # The others change with the row's length.
_FP8_FEATURES = 16  # Transformer Engine multiplies whole tiles of this many features.
Division = tuple[str, int, str]  # A key of parallelism, a number that its value must divide, and what that counts.


def require_support(recipe: Recipe, backend: MegatronSettings, config: Any) -> None:
    """Refuse a model or layout that Megatron cannot train. `config` is the policy's or critic's configuration."""
    _refuse_any(_unsupported(recipe, config))
    decoder = _blank_decoder(config.get_text_config())
    _refuse_any(_unsupported_layers(recipe, decoder))
    for conflict in _conflicts(recipe, backend, decoder):
        raise InputError(f"train.backend.{conflict}")


def require_plain_adapter(adapter: Any) -> None:
    """Refuse a stored adapter that holds more than low-rank matrices and a classifier's head."""
    if adapter and (adapter.rows or set(adapter.copies) - {"score.weight"}):
        message = "it trains whole layers or rows of the embeddings, and Megatron has only low-rank adapters"
        raise InputError(message, key="model.lora.adapter", hint="Set train.backend.type=torch.")


def require_packages(backend: MegatronSettings) -> None:
    if not find_spec("megatron") or not find_spec("megatron.core"):
        hint = "Run: pip install 'pawl-rl[megatron]'"
        raise InputError("Megatron Core is not installed", key="train.backend.type", hint=hint)
    if backend.fp8 and not find_spec("transformer_engine"):
        hint = "Run: pip install 'transformer-engine[pytorch]'"
        raise InputError("train.backend.fp8 needs Transformer Engine and a GPU", hint=hint)


def _refuse_any(lacking: Iterator[str]) -> None:
    for feature in lacking:
        raise InputError(f"The Megatron back end does not have {feature}", hint="Set train.backend.type=torch.")


def _blank_decoder(config: Any) -> Any:
    import torch
    from transformers import AutoModel

    with torch.device("meta"):
        return AutoModel.from_config(copy.deepcopy(config))


def _unsupported(recipe: Recipe, config: Any) -> Iterator[str]:
    text, layers = config.get_text_config(), family_of(config.model_type).megatron
    if layers is None:
        yield f"{config.model_type} models, only {', '.join(model_types_with(lambda family: family.megatron))}"
        return
    if recipe.model.trust_remote_code and "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {}):
        yield "models that need trust_remote_code"
    yield from (f"{feature} ({key})" for key, feature in layers.lacks.items() if getattr(text, key, None))
    rotations = getattr(text, "rope_parameters", None) or {}
    for rotation in (rotations, *rotations.values()):  # Each type of layer may have its own.
        if isinstance(rotation, dict) and rotation.get("rope_type", "default") not in _FIXED_ROTATIONS:
            yield f"{rotation['rope_type']} rotary embeddings"
    for optimizer in (recipe.train.optimizer, (recipe.critic or recipe.train).optimizer):
        if optimizer.name != "adamw":
            yield f"the optimiser {optimizer.name}, only adamw"


def _unsupported_layers(recipe: Recipe, decoder: Any) -> Iterator[str]:
    for mixer in mixers_of(decoder):
        if not getattr(mixer, "is_causal", True):
            yield "attention that looks both ways"
        if kind_of(mixer) == "recurrent" and mixer.activation not in ("silu", "swish"):
            yield f"recurrent layers with the activation {mixer.activation}"
        for activation in filter(None, (first_of(part, "act_fn", "activation_fn") for part in mixer.modules())):
            if activation.state_dict():
                yield "activations with weights"
    if recipe.model.lora and any(name.endswith("conv1d") for name in recipe.model.lora.target_modules):
        yield "adapters on convolutions"


def _conflicts(recipe: Recipe, backend: MegatronSettings, decoder: Any) -> Iterator[str]:
    for key in ("expert_parallel", "expert_tensor_parallel"):
        if getattr(backend, key) > 1 and not count_experts(decoder):
            yield f"{key}: the model has no experts"
    if count_experts(decoder) and backend.tensor_parallel > 1 and not backend.sequence_parallel:
        yield "sequence_parallel must be true for Megatron to train a mixture of experts with tensor_parallel"
    for mixer in mixers_of(decoder):
        for key, count, what in _DIVISIONS[kind_of(mixer)](mixer, recipe, backend):
            if count % (ranks := getattr(backend, key)):
                yield f"{key} ({ranks}) must divide the model's {count} {what}"
    if not backend.layers_by_stage(len(decoder.layers)):
        yield (
            f"pipeline_parallel ({backend.pipeline_parallel}) must divide the model's {len(decoder.layers)} "
            "layers, apart from those that first_stage_layers and last_stage_layers take"
        )
    if backend.fp8 and recipe.model.precision == "float32":
        yield "fp8 needs model.precision=bfloat16"


def _of_attention(mixer: Any, recipe: Recipe, backend: MegatronSettings) -> Iterator[Division]:
    heads, key_heads = stock_parts.head_counts(mixer)
    yield "tensor_parallel", heads, "attention heads"
    if recipe.model.lora or backend.tensor_parallel % key_heads:  # Several ranks may share one.
        yield "tensor_parallel", key_heads, "key-value heads"
    yield "tensor_parallel", key_heads * mixer.head_dim, "features of keys"


def _of_latent_attention(mixer: Any, recipe: Recipe, backend: MegatronSettings) -> Iterator[Division]:
    yield "tensor_parallel", mixer.num_heads, "attention heads"


def _of_recurrent_layer(mixer: Any, recipe: Recipe, backend: MegatronSettings) -> Iterator[Division]:
    from pawl.components.models.stock_layers import recurrent_shapes_of

    (shape,), ranks = recurrent_shapes_of(mixer), backend.tensor_parallel
    yield "tensor_parallel", shape.key_heads, "key heads, or groups, of each recurrent layer"
    yield "context_parallel", shape.heads // ranks, "recurrent heads on each tensor-parallel rank"
    if backend.context_parallel % (shape.key_heads // ranks):  # Several ranks may share one.
        yield "context_parallel", shape.key_heads // ranks, "recurrent key heads on each tensor-parallel rank"
    if backend.fp8:
        features = shape.channels + shape.heads * (shape.value_width + 1 + shape.is_delta)
        yield "tensor_parallel", features // _FP8_FEATURES, "tiles of features that fp8 needs in each recurrent layer"


def _of_mlp(mixer: Any, recipe: Recipe, backend: MegatronSettings) -> Iterator[Division]:
    yield "tensor_parallel", mixer.down_proj.in_features, "features of each MLP"


def _of_experts(mixer: Any, recipe: Recipe, backend: MegatronSettings) -> Iterator[Division]:
    experts = stock_parts.routed_experts(mixer)
    yield "expert_parallel", experts.num_experts, "experts"
    yield "expert_tensor_parallel", stock_parts.expert_width(experts), "features of each expert"
    if experts.has_bias:
        yield "expert_tensor_parallel", experts.down_proj_bias.shape[1], "outputs of each expert"
    if shared := stock_parts.shared_expert(mixer):
        yield "tensor_parallel", shared.down_proj.in_features, "features of each shared expert"


_DIVISIONS = {
    "attention": _of_attention,
    "latent_attention": _of_latent_attention,
    "recurrent": _of_recurrent_layer,
    "mlp": _of_mlp,
    "experts": _of_experts,
}
