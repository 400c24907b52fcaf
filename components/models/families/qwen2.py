"""The Qwen2 and Qwen2.5 family."""

from collections.abc import Iterator
from typing import Any

from pawl.components.config.schema import Recipe
from pawl.components.models.families.base import ModelFamily
from pawl.components.models.families.megatron_layers import MegatronLayers

_EAGER_OPTIONS = {"vllm": "enforce_eager"}  # For each engine with the problem, the option that avoids it.


def warn_of_r1_distillation(recipe: Recipe, config: Any) -> Iterator[str]:
    """Warn that the models distilled from DeepSeek-R1 do not converge on a compiled engine."""
    engine, name = recipe.rollout.engine, recipe.model.name.lower()
    option = _EAGER_OPTIONS.get(engine.type) if recipe.on_policy else None
    if option and not engine.options.get(option) and ("deepscaler" in name or "r1-distill" in name):
        yield f"NeMo RL found that this model converges only with rollout.engine.options={{{option}: true}}."


FAMILY = ModelFamily(
    ("qwen2",),
    megatron=MegatronLayers(sliding_window="by_layer_type"),
    warnings=warn_of_r1_distillation,
    direct_pass=True,
    engines_apply_adapters=True,
)
