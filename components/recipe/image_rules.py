"""What cannot work with a vision-language model, and what would do nothing without one."""

from collections.abc import Iterator

from pawl.components.recipe.keys import is_json
from pawl.components.recipe.schema import Recipe


def image_keys(recipe: Recipe) -> list[str]:
    """Those that the recipe sets."""
    has_column = any(source.image_key for source in recipe.data.sources().values())
    settings = {"model.vision": recipe.model.vision, "data.images": recipe.data.images, "data.image_key": has_column}
    return [name for name, value in settings.items() if value]


def vision_conflicts(recipe: Recipe) -> Iterator[str]:
    """As far as the recipe alone shows that its model reads images."""
    if vision := recipe.model.vision:
        if len(set(vision.freeze)) == 3:
            yield "model.vision.freeze leaves nothing to train"
        if not is_json(vision.processor):
            yield "model.vision.processor may hold only JSON values"
    if image_keys(recipe):
        yield from vision_model_conflicts(recipe)


def vision_model_conflicts(recipe: Recipe) -> Iterator[str]:
    engine = recipe.rollout.engine
    if recipe.train.backend.type == "megatron":
        yield "the Megatron back end has no vision-language models: set train.backend.type=torch"
    elif recipe.train.backend.sequence_parallel:
        yield "train.backend.sequence_parallel is not for vision-language models"
    if recipe.algorithm.type == "reward_model":
        yield "algorithm.type reward_model needs a score head, which vision-language models do not have"
    if recipe.critic and recipe.critic.kind == "model":
        yield "a vision-language model has no score head for a critic: set algorithm.critic.kind=head"
    if engine.fp8:
        yield "rollout.engine.fp8 is not for vision-language models"
    if engine.is_external and engine.speculation:
        yield "with a vision-language model, rollout.engine.speculation needs rollout.engine.type builtin"
