"""The warnings and notes that a user sees about a model. docs/models.md lists the other known problems."""

from collections.abc import Iterator, Sequence
from typing import Any

from pawl.components.config.schema import Recipe
from pawl.components.models.families import family_of


def family_warnings(recipe: Recipe, config: Any, chat_template: object) -> Iterator[str]:
    """Yield the warnings that hold for any model, then its family's. `config` is the language model's configuration."""
    family, new_tokens, template = family_of(config.model_type), recipe.rollout.max_new_tokens, str(chat_template)
    thinks = "<think>" in template and recipe.model.chat_template_kwargs.get("enable_thinking") is not False
    if recipe.on_policy and thinks and new_tokens < family.thinking_tokens:
        way_out = " or set model.chat_template_kwargs={enable_thinking: false}" if "enable_thinking" in template else ""
        yield (
            f"This model may think before it answers, and then with {new_tokens} new tokens it is cut off "
            f"and accuracy reads near 0. Raise rollout.max_new_tokens to {family.thinking_tokens}{way_out}."
        )
    has_experts = any(getattr(config, key, None) for key in ("num_experts_per_tok", "top_k_experts"))
    if recipe.on_policy and has_experts and not (recipe.model.freeze_router or recipe.model.router_replay):
        yield (
            "In RL the trainer and the sampler of a mixture of experts may choose different experts. "
            "See model.router_replay and model.freeze_router."
        )
    if family.warnings:
        yield from family.warnings(recipe, config)


def path_notes(worker: str, slow_reason: str | None, kernel_notes: Sequence[str] = ()) -> list[str]:
    """Return the notes that say that a model has left the fast path, or that a tuned kernel is not used."""
    slow = f"The {worker} takes a slower path that shares no prefixes with this model, because {slow_reason}."
    return [slow, *kernel_notes] if slow_reason else list(kernel_notes)
