"""Rules for the settings of the engine, of asynchronous sampling and of episodes."""

from collections.abc import Iterator

from pawl.components.config.data import EnvironmentSettings
from pawl.components.config.derived import episodic_environments, has_rewards
from pawl.components.config.episodes import AgentSettings, ClassSettings, GymSettings
from pawl.components.config.image_rules import image_keys
from pawl.components.config.schema import Recipe
from pawl.components.config.section import IdleKeys
from pawl.components.core.user_code import is_reference
from pawl.components.engines import engine_spec
from pawl.components.engines.capabilities import engine_conflicts, engines_with, image_conflicts
from pawl.components.episodes.shipped import EPISODES, TOOLS


def idle_rollout_keys(recipe: Recipe) -> Iterator[IdleKeys]:
    """Yield the `rollout` keys that other settings leave without effect."""
    engine, spec, prefix = recipe.rollout.engine, engine_spec(recipe), "rollout.engine."
    yield not recipe.rollout.max_age, "rollout.", "in_flight_updates", "while rollout.max_age is 0"
    external, with_fp8 = engines_with(lambda x: x.is_external), engines_with(lambda x: bool(x.fp8_scalings))
    yield not spec.is_external, prefix, "tensor_parallel options", f"with type {spec.name}: use {external}"
    yield not spec.fp8_scalings, prefix, "fp8", f"with type {spec.name}: use {with_fp8}"
    worker_keys = "replicas weight_bucket_mb weight_transport python"
    yield spec.runs_in_trainer, prefix, worker_keys, f"with type {spec.name}, as the trainer itself samples"
    kinds = {settings.type for settings in episodic_environments(recipe).values()}
    yield not kinds, "rollout.", "episodes", "without tools, or an environment of type episode, agent or nemo_gym"
    yield kinds == {"nemo_gym"}, "rollout.episodes.", "max_turns max_tokens", "with nemo_gym: set its agent's max_steps"
    if speculation := engine.speculation:
        yield speculation.method == "ngram", f"{prefix}speculation.", "model", "with method ngram"
        yield speculation.method != "ngram", f"{prefix}speculation.", "ngram_min ngram_max", "without method ngram"


def sampling_conflicts(recipe: Recipe) -> Iterator[str]:
    """Yield an error for each sampling setting of an on-policy recipe that conflicts with another setting."""
    rollout, engine, algorithm, spec = recipe.rollout, recipe.rollout.engine, recipe.on_policy, engine_spec(recipe)
    assert algorithm is not None
    if spec.runs_in_trainer and recipe.train.backend.type != spec.shares_weights_with:
        fix = f"set train.backend.type={spec.shares_weights_with}"
        yield f"rollout.engine.type {spec.name} samples with the trainer's own model: {fix}"
    if rollout.max_age and spec.runs_in_trainer:
        yield f"rollout.max_age needs an engine that can work while the trainer does, and type {spec.name} cannot"
    elif rollout.max_age and recipe.resources.colocate:
        yield "rollout.max_age needs devices for the engine alone: set resources.colocate=false"
    yield from _curriculum_conflicts(recipe)
    is_off_policy = rollout.max_age or engine.fp8
    lacks_correction = is_off_policy and algorithm.learns_from_advantages and algorithm.loss.correction.type == "none"
    if rollout.allow_uncorrected and not lacks_correction:
        yield "rollout.allow_uncorrected has no effect, since this recipe lacks no correction"
    if lacks_correction and not rollout.allow_uncorrected:
        yield (
            f"with rollout.{'max_age' if rollout.max_age else 'engine.fp8'} the sampler is not the policy that is "
            "trained, which needs a correction such as algorithm.loss.correction={type: tis, high: 2}"
        )
    if (fp8 := engine.fp8) and spec.fp8_scalings:
        if fp8.scaling not in spec.fp8_scalings:
            able = engines_with(lambda x: fp8.scaling in x.fp8_scalings)
            yield f"rollout.engine.fp8.scaling {fp8.scaling} needs rollout.engine.type {able}"
        if fp8.kv_cache and not spec.supports_fp8_cache:
            able = engines_with(lambda x: x.supports_fp8_cache)
            yield f"rollout.engine.fp8.kv_cache needs rollout.engine.type {able}"
    if recipe.model.router_replay and not spec.returns_routes:
        able = engines_with(lambda x: x.returns_routes)
        yield f"model.router_replay needs an engine that reports its experts: set rollout.engine.type to {able}"
    yield from engine_conflicts(recipe)
    if image_keys(recipe):
        yield from image_conflicts(recipe)
    yield from _episode_conflicts(recipe)
    if speculation := engine.speculation:
        if speculation.method not in spec.speculation_methods:
            able = engines_with(lambda x: speculation.method in x.speculation_methods)
            yield f"rollout.engine.speculation.method {speculation.method} needs rollout.engine.type {able}"
        elif speculation.method != "ngram" and not speculation.model:
            yield f"rollout.engine.speculation.method {speculation.method} needs rollout.engine.speculation.model"
        if speculation.ngram_min > speculation.ngram_max:
            yield "rollout.engine.speculation.ngram_min is above ngram_max"


def _curriculum_conflicts(recipe: Recipe) -> Iterator[str]:
    if recipe.rollout.curriculum is None or recipe.on_policy is None:
        return
    if not has_rewards(recipe, "train"):
        yield "rollout.curriculum draws prompts by their pass rate, so it needs an environment that gives rewards"
    if recipe.train.epochs:
        yield "rollout.curriculum skips rows, so the steps of an epoch are unknown: set train.steps, not train.epochs"
    if recipe.rollout.max_age and recipe.on_policy.dynamic_sampling:
        yield (
            "rollout.curriculum cannot have both rollout.max_age and algorithm.dynamic_sampling, since it must know "
            "which step a round that begins early is for"
        )


def _episode_conflicts(recipe: Recipe) -> Iterator[str]:
    sources, used = recipe.data.sources(), episodic_environments(recipe)
    by_key = {f"data.{x}.environment" if sources[x].environment else "environment": used[x] for x in used}
    for key, settings in by_key.items():
        yield from (f"{key}.{problem}" for problem in _environment_conflicts(recipe, settings))


def _environment_conflicts(recipe: Recipe, settings: EnvironmentSettings) -> Iterator[str]:
    if isinstance(settings, GymSettings):
        if settings.agents and recipe.rollout.endpoint is None:
            yield "type nemo_gym needs rollout.endpoint, for Gym's model server to call"
        if settings.agents and recipe.model.router_replay:
            yield "agents cannot tell which experts were chosen: for model.router_replay, give config_paths instead"
    elif isinstance(settings, AgentSettings):
        if not is_reference(settings.function):
            yield "function must look like my_agent.py:run"
    elif isinstance(settings, ClassSettings):
        if settings.episode not in EPISODES and not is_reference(settings.episode):
            yield f"episode must look like my_game.py:Game, or be {' or '.join(EPISODES)}"
    elif unknown := [name for name in settings.tools if name not in TOOLS and not is_reference(name)]:
        yield f"tools: {unknown[0]} must look like my_tools.py:search, or be {' or '.join(TOOLS)}"
