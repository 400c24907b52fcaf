"""The known problems of model families that a recipe and the model's settings show. docs/models.md has the others."""

from collections.abc import Iterator
from typing import Any

from pawl.components.recipe.schema import Recipe

_THINKING_TOKENS, _LONG_THINKING_TOKENS = 2048, 8192


def family_warnings(recipe: Recipe, config: Any, chat_template: object) -> Iterator[str]:
    """`config` is transformers' configuration of the language model."""
    kind, rollout, template = config.model_type, recipe.rollout, str(chat_template)
    if others := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        yield f"{kind} has {', '.join(sorted(others))} layers, so prompts are not shared and steps take longer."
    if not recipe.on_policy:
        return
    thinks = "<think>" in template and recipe.model.chat_template_kwargs.get("enable_thinking") is not False
    needed = _LONG_THINKING_TOKENS if kind.startswith("qwen3_5") else _THINKING_TOKENS
    if thinks and rollout.max_new_tokens < needed:
        way_out = " or set model.chat_template_kwargs={enable_thinking: false}" * ("enable_thinking" in template)
        yield (
            f"This model may think before it answers, and then with {rollout.max_new_tokens} new tokens it is cut off "
            f"and accuracy reads near 0. Raise rollout.max_new_tokens to {needed}{way_out}."
        )
    if getattr(config, "num_experts_per_tok", 0) and not recipe.model.freeze_router:
        yield "In RL the routing of a mixture of experts drifts, and nothing balances it. See model.freeze_router."
    is_compiled = rollout.engine.type == "vllm" and not rollout.engine.options.get("enforce_eager")
    if is_compiled and any(name in recipe.model.name.lower() for name in ("deepscaler", "r1-distill")):
        yield "NeMo RL found that this model converges on vLLM only with rollout.engine.options={enforce_eager: true}."
