"""The registry of model families. To add one, write a module that defines `FAMILY`, and list it in `FAMILIES`.

A family's module must not import torch or transformers, because light processes import this package.
"""

from collections.abc import Callable

from pawl.components.models.families import (
    deepseek,
    deepseek_v2,
    gemma3,
    gemma4,
    gemma4_unified,
    glm4,
    glm4_moe,
    gpt_oss,
    idefics3,
    llama,
    llama4,
    mistral,
    nemotron,
    nemotron_h,
    nemotron_omni,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
    qwen3_next,
    qwen_vl,
    smollm3,
    smolvlm,
)
from pawl.components.models.families.base import ModelFamily

FAMILIES = (
    llama.FAMILY,
    llama4.FAMILY,
    mistral.FAMILY,
    qwen2.FAMILY,
    qwen3.FAMILY,
    qwen3_moe.FAMILY,
    qwen3_next.FAMILY,
    qwen3_5.FAMILY,
    gemma3.FAMILY,
    gemma4.FAMILY,
    gemma4_unified.FAMILY,
    glm4.FAMILY,
    glm4_moe.FAMILY,
    deepseek_v2.FAMILY,
    deepseek.FAMILY,
    gpt_oss.FAMILY,
    nemotron.FAMILY,
    nemotron_h.FAMILY,
    nemotron_omni.FAMILY,
    smollm3.FAMILY,
    idefics3.FAMILY,
    smolvlm.FAMILY,
    qwen_vl.FAMILY,
)


def family_of(model_type: str) -> ModelFamily:
    """Return the family that lists `model_type`, or a record with all the defaults if none does."""
    return next((family for family in FAMILIES if model_type in family.model_types), ModelFamily((model_type,)))


def model_types_with(feature: Callable[[ModelFamily], object]) -> list[str]:
    """Return the model types of every family for which `feature` is true."""
    return [model_type for family in FAMILIES if feature(family) for model_type in family.model_types]
