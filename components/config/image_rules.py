"""The recipe settings that cannot work with a vision-language model, and those that do nothing without one."""

from collections.abc import Iterator

from pawl.components.config.images import ImageSettings
from pawl.components.config.schema import Recipe


def image_keys(recipe: Recipe) -> list[str]:
    """Return the keys about images that the recipe sets."""
    has_column = any(source.image_key for source in recipe.data.sources().values())
    has_limits = recipe.data.images not in (None, ImageSettings(detect_column=False))  # That alone asks for no images.
    settings = {"model.vision": recipe.model.vision, "data.images": has_limits, "data.image_key": has_column}
    return [name for name, value in settings.items() if value]


def vision_model_conflicts(recipe: Recipe) -> Iterator[str]:
    """Yield a message for each setting that a vision-language model does not support."""
    if recipe.train.backend.type == "megatron":
        yield "the Megatron back end has no vision-language models: set train.backend.type=torch"
    elif recipe.train.backend.sequence_parallel:
        yield "train.backend.sequence_parallel is not for vision-language models"
    if recipe.algorithm.spec.model_head == "score":
        yield f"algorithm.type {recipe.algorithm.type} needs a score head, which vision-language models do not have"
    if recipe.critic and recipe.critic.kind == "model":
        yield "a vision-language model has no score head for a critic: set algorithm.critic.kind=head"
    if recipe.rollout.engine.fp8:
        yield "rollout.engine.fp8 is not for vision-language models"
