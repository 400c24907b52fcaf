"""The Llama 4 family."""

from typing import Any

from pawl.components.models.families.base import ModelFamily


def _sglang_refusal(config: Any) -> str | None:
    is_text_only = config.architectures == ["Llama4ForCausalLM"]
    return "SGLang loads Llama 4's experts only from a multimodal release. Use vllm." if is_text_only else None


FAMILY = ModelFamily(("llama4", "llama4_text"), refused_engines={"sglang": _sglang_refusal})
