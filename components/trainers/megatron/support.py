"""Refusing what the Megatron back end cannot train, before any resource is taken. It does not import Megatron."""

from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

from pawl.components.errors import InputError
from pawl.components.recipe.megatron import MegatronSettings
from pawl.components.recipe.schema import Recipe

FAMILIES = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe")
_FIXED_ROTATIONS = ("default", "linear", "llama3", "yarn")  # The others change with the length of the row.


def require_support(recipe: Recipe, backend: MegatronSettings, config: Any) -> None:
    """`config` is transformers' configuration of the policy or of the critic."""
    for lacking in _unsupported(recipe, config):
        raise InputError(f"The Megatron back end does not have {lacking}. Set train.backend.type=torch.")
    for conflict in _conflicts(recipe, backend, config):
        raise InputError(f"train.backend.{conflict}")


def require_packages(backend: MegatronSettings) -> None:
    if not find_spec("megatron") or not find_spec("megatron.core"):
        raise InputError("train.backend.type: Megatron Core is not installed. Run: pip install 'pawl-rl[megatron]'")
    if backend.fp8 and not find_spec("transformer_engine"):
        raise InputError(
            "train.backend.fp8 needs Transformer Engine and a GPU. Run: pip install 'transformer-engine[pytorch]'"
        )


def _unsupported(recipe: Recipe, config: Any) -> Iterator[str]:
    if config.model_type not in FAMILIES:
        yield f"{config.model_type} models, only {', '.join(FAMILIES)}"
    if recipe.model.trust_remote_code and "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {}):
        yield "models with code of their own"
    for key in ("attention_bias", "mlp_bias", "quantization_config"):
        if getattr(config, key, None):
            yield f"models with {key}"
    if config.hidden_act not in ("silu", "swish"):
        yield f"the activation {config.hidden_act}"
    if (rotation := config.rope_parameters["rope_type"]) not in _FIXED_ROTATIONS:
        yield f"{rotation} rotary embeddings"
    if getattr(config, "num_experts_per_tok", 0) == 1 and getattr(config, "norm_topk_prob", True):
        yield "routers that give all the weight to one expert"
    for optimizer in (recipe.train.optimizer, (recipe.critic or recipe.train).optimizer):
        if optimizer.name != "adamw":
            yield f"the optimiser {optimizer.name}, only adamw"


def _conflicts(recipe: Recipe, backend: MegatronSettings, config: Any) -> Iterator[str]:
    has_experts = bool(getattr(config, "num_local_experts", 0))
    if has_experts and backend.tensor_parallel > 1 and not backend.sequence_parallel:
        yield "sequence_parallel must be true for Megatron to train a mixture of experts with tensor_parallel"
    for key, count, what in _divided(recipe, backend, config):
        if (ranks := getattr(backend, key)) > 1 and not count:
            yield f"{key}: the model has no experts"
        elif count % ranks:
            yield f"{key} ({ranks}) must divide the model's {count} {what}"
    if not backend.layers_by_stage(config.num_hidden_layers):
        yield (
            f"pipeline_parallel ({backend.pipeline_parallel}) must divide the model's {config.num_hidden_layers} "
            "layers, apart from those that first_stage_layers and last_stage_layers take"
        )
    if backend.fp8 and recipe.model.precision == "float32":
        yield "fp8 needs model.precision=bfloat16"


def _divided(recipe: Recipe, backend: MegatronSettings, config: Any) -> Iterator[tuple[str, int, str]]:
    """Each key, with a number that it must divide and what that counts."""
    experts = getattr(config, "num_local_experts", 0)
    yield "tensor_parallel", config.num_attention_heads, "attention heads"
    if recipe.model.lora or backend.tensor_parallel % config.num_key_value_heads:  # Several ranks may share one.
        yield "tensor_parallel", config.num_key_value_heads, "key-value heads"
    yield "tensor_parallel", config.intermediate_size, "features of each MLP"
    yield "expert_parallel", experts, "experts"
    width = getattr(config, "moe_intermediate_size", config.intermediate_size)
    yield "expert_tensor_parallel", width if experts else 0, "features of each expert"
