"""What a recipe's engine can do and which settings it refuses, worked out from its spec without importing torch."""

from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from operator import attrgetter

from pawl.components.config.derived import is_interactive
from pawl.components.config.schema import Recipe
from pawl.components.engines import ENGINES, engine_spec
from pawl.components.engines.spec import EngineSpec
from pawl.components.errors import InputError

# What the built-in engine cannot do for a model on the slow path, by the key that asks for it.
_NEEDS_SHARED_PATH = {"rollout.engine.speculation": "check drafts", "model.router_replay": "report its experts"}


def sampling_is_deterministic(recipe: Recipe) -> bool:
    """Return whether sampling again on a CPU gives the same bits. It does not if timing decides what shares a batch."""
    return engine_spec(recipe).is_deterministic and not recipe.rollout.max_age and not is_interactive(recipe)


def can_share_weights(recipe: Recipe, ranks: int) -> bool:
    """Return whether the engine can sample from the weights of a trainer that has `ranks` ranks, with no copy."""
    spec, backend = engine_spec(recipe), recipe.train.backend
    if spec.shares_weights_with != backend.type:
        return False
    return backend.type == "megatron" or (ranks == 1 and not backend.cpu_offload and not backend.fp8)


def engine_conflicts(recipe: Recipe) -> Iterator[str]:
    """Yield an error for each setting that the recipe's engine cannot honour."""
    spec, settings = engine_spec(recipe), recipe.rollout.engine
    if spec.external:
        for name in settings.options:
            for reason, patterns in spec.external.refused_options.items():
                if any(fnmatchcase(name, pattern) for pattern in patterns.split()):
                    yield f"rollout.engine.options.{name} cannot be set: {reason}"
                    break
        if settings.fp8 and "load_format" in settings.options:
            yield "rollout.engine.options.load_format cannot be set with fp8: only the trainer has weights to quantise"
    yield from spec.validate(recipe)


def image_conflicts(recipe: Recipe) -> Iterator[str]:
    """Yield an error for each reason that the recipe's engine cannot sample from a vision-language model."""
    spec = engine_spec(recipe)
    if not spec.supports_images:
        yield f"a vision-language model needs rollout.engine.type {engines_with(lambda x: x.supports_images)}"
    elif recipe.rollout.engine.speculation and not spec.speculates_with_images:
        able = engines_with(lambda x: x.speculates_with_images)
        yield f"with a vision-language model, rollout.engine.speculation needs rollout.engine.type {able}"


def require_image_support(recipe: Recipe) -> None:
    if problem := next(image_conflicts(recipe), None):
        raise InputError(problem)


def require_shared_path(key: str, slow_reason: str | None) -> None:
    if slow_reason:
        message = f"the built-in engine cannot {_NEEDS_SHARED_PATH[key]} with this model, because {slow_reason}"
        raise InputError(message, key=key, hint="Remove the key.")


def check_slow_path(recipe: Recipe, slow_reason: str | None) -> None:
    """Refuse the recipe if its engine takes the slow path, for `slow_reason`, and must do what that path cannot."""
    if recipe.on_policy and engine_spec(recipe).has_slow_path:
        for key in _NEEDS_SHARED_PATH:
            if attrgetter(key)(recipe):
                require_shared_path(key, slow_reason)


def engines_with(feature: Callable[[EngineSpec], bool]) -> str:
    """Name the engines that have a feature, for a message: "vllm or sglang"."""
    return " or ".join(name for name, spec in ENGINES.items() if feature(spec))
