"""The spec of Pawl's built-in engine, which runs a transformers model in the worker's process."""

from typing import TYPE_CHECKING

from pawl.components.engines.spec import EngineContext, EngineSpec

if TYPE_CHECKING:
    from pawl.components.config.schema import Recipe
    from pawl.components.engines.base import Engine


def _build(recipe: "Recipe", context: EngineContext) -> "Engine":
    from pawl.components.core.hardware import choose_dtype
    from pawl.components.engines.native.builtin import BuiltinEngine
    from pawl.components.models.files import policy_class
    from pawl.components.models.model_source import ModelSource
    from pawl.components.models.trained_parts import load_with_adapters, open_unsharded

    settings, files, device = recipe.rollout.engine, context.files, context.device
    dtype = choose_dtype(recipe.model.precision, device)
    source, adapters = ModelSource(policy_class(files), files, recipe.model, dtype), None
    if recipe.model.lora:
        model, adapter = load_with_adapters(source, device)
        adapters = adapter.trained()
    else:
        model = open_unsharded(source, device)
    model.image_inputs = context.image_inputs
    return BuiltinEngine(model, context.decode, settings.max_sequences, settings.speculation, adapters)


BUILTIN = EngineSpec(
    name="builtin",
    build=_build,
    shares_weights_with="torch",
    has_slow_path=True,
    is_deterministic=True,
    returns_routes=True,
    supports_images=True,
    supports_two_way_images=True,
    speculation_methods=("ngram",),
    speculates_with_images=True,
)
