"""Conflicts among the settings of the engine and of asynchronous sampling."""

from collections.abc import Iterator

from pawl.components.engines.external.refusals import external_conflicts
from pawl.components.recipe.schema import Recipe

# If it holds, the keys that begin with a prefix and one of the names would do nothing, for the reason given.
Idle = tuple[object, str, str, str]


def idle_rollout_keys(recipe: Recipe) -> Iterator[Idle]:
    engine, prefix = recipe.rollout.engine, "rollout.engine."
    yield not recipe.rollout.max_age, "rollout.", "in_flight_updates", "while rollout.max_age is 0"
    yield not engine.is_external, prefix, "tensor_parallel options fp8", f"with type {engine.type}: use vllm or sglang"
    of_other_processes = "replicas weight_bucket_mb weight_transport python"
    yield engine.type == "megatron", prefix, of_other_processes, "with type megatron, as the trainer itself samples"
    if speculation := engine.speculation:
        yield speculation.method == "ngram", f"{prefix}speculation.", "model", "with method ngram"
        yield speculation.method != "ngram", f"{prefix}speculation.", "ngram_min ngram_max", "without method ngram"


def sampling_conflicts(recipe: Recipe) -> Iterator[str]:
    rollout, engine, algorithm = recipe.rollout, recipe.rollout.engine, recipe.on_policy
    assert algorithm is not None
    if engine.type == "megatron" and recipe.train.backend.type != "megatron":
        yield "rollout.engine.type megatron samples with the trainer's own model: set train.backend.type=megatron"
    if rollout.max_age and engine.type == "megatron":
        yield "rollout.max_age needs an engine that can work while the trainer does, and type megatron cannot"
    elif rollout.max_age and recipe.resources.colocate:
        yield "rollout.max_age needs devices for the engine alone: set resources.colocate=false"
    if (rollout.max_age or engine.fp8) and algorithm.loss.correction.type == "none":
        yield (
            f"with rollout.{'max_age' if rollout.max_age else 'engine.fp8'} the sampler is not the policy that is "
            "trained, which needs a correction such as algorithm.loss.correction={type: tis, high: 2}"
        )
    yield from external_conflicts(recipe)
    if speculation := engine.speculation:
        if speculation.method != "ngram" and not engine.is_external:
            yield f"rollout.engine.speculation.method {speculation.method} needs rollout.engine.type vllm or sglang"
        elif speculation.method != "ngram" and not speculation.model:
            yield f"rollout.engine.speculation.method {speculation.method} needs rollout.engine.speculation.model"
        if speculation.ngram_min > speculation.ngram_max:
            yield "rollout.engine.speculation.ngram_min is above ngram_max"
