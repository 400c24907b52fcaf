"""The record that describes a model family."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from pawl.components.config.schema import Recipe
from pawl.components.images.formats import ImageFormat
from pawl.components.models.families.megatron_layers import MegatronLayers


@dataclass(frozen=True)
class ModelFamily:
    """What Pawl must know about some model types, and cannot read from their transformers configuration.

    The defaults describe a text model that trains with the torch back end and samples with any engine.
    """

    model_types: tuple[str, ...]  # The values of `model_type` in config.json.
    image_format: type[ImageFormat] | None = None  # None if the models read only text.
    megatron: MegatronLayers | None = None  # None if the Megatron back end cannot train the models.
    # Takes the recipe and the language model's configuration, and gives sentences that are shown before a run.
    warnings: Callable[[Recipe, Any], Iterable[str]] | None = None
    # By engine name, a function from the model's configuration to why that engine would run it wrongly, or to None.
    refused_engines: Mapping[str, Callable[[Any], str | None]] = field(default_factory=dict)
    # Styles of `TensorPlan` by the ending of a module's name, for what transformers' tensor-parallel plan leaves out.
    tensor_plan: Mapping[str, str] = field(default_factory=dict)
    # Rewrites the config.json of a release that comes with code, so that transformers builds it from its own classes.
    native_config: Callable[[dict[str, Any]], dict[str, Any]] | None = None
    direct_pass: bool = False  # Whether the layers have Llama's parts, which the built-in engine can call itself.
    # Whether vLLM and SGLang apply LoRA adapters themselves. With experts, LoRA would cost vLLM its fastest kernels.
    engines_apply_adapters: bool = False
    thinking_tokens: int = 2048  # The smallest rollout.max_new_tokens that lets a thinking model reach its answer.
