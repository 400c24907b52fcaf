"""Conflicts among the settings of the engine and of asynchronous sampling."""

import re
from collections.abc import Iterator

from pawl.components.engines.external.refusals import external_conflicts
from pawl.components.episodes.shipped import EPISODES, TOOLS
from pawl.components.recipe.data import EnvironmentSettings
from pawl.components.recipe.data_rules import episodic_environments
from pawl.components.recipe.episodes import AgentSettings, ClassSettings, GymSettings, OwnCodeSettings
from pawl.components.recipe.keys import is_json
from pawl.components.recipe.schema import Recipe
from pawl.components.user_code import is_reference

# If it holds, the keys that begin with a prefix and one of the names would do nothing, for the reason given.
Idle = tuple[object, str, str, str]


def repeats(recipe: Recipe) -> bool:
    """Whether sampling again on a CPU gives the same bits. Otherwise what shares a batch depends on timing."""
    return recipe.rollout.engine.type == "builtin" and not recipe.rollout.max_age and not is_interactive(recipe)


def is_interactive(recipe: Recipe) -> bool:
    """Whether requests reach the engine from other processes, at any time."""
    return bool(recipe.rollout.endpoint or episodic_environments(recipe))


def idle_rollout_keys(recipe: Recipe) -> Iterator[Idle]:
    engine, prefix = recipe.rollout.engine, "rollout.engine."
    yield not recipe.rollout.max_age, "rollout.", "in_flight_updates", "while rollout.max_age is 0"
    yield not engine.is_external, prefix, "tensor_parallel options fp8", f"with type {engine.type}: use vllm or sglang"
    of_other_processes = "replicas weight_bucket_mb weight_transport python"
    yield engine.type == "megatron", prefix, of_other_processes, "with type megatron, as the trainer itself samples"
    kinds = {settings.type for settings in episodic_environments(recipe).values()}
    yield not kinds, "rollout.", "episodes", "without tools, or an environment of type episode, agent or nemo_gym"
    yield kinds == {"nemo_gym"}, "rollout.episodes.", "max_turns max_tokens", "with nemo_gym: set its agent's max_steps"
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
    if (
        (rollout.max_age or engine.fp8)
        and algorithm.learns_from_advantages
        and algorithm.loss.correction.type == "none"
    ):
        yield (
            f"with rollout.{'max_age' if rollout.max_age else 'engine.fp8'} the sampler is not the policy that is "
            "trained, which needs a correction such as algorithm.loss.correction={type: tis, high: 2}"
        )
    yield from external_conflicts(recipe)
    yield from _episode_conflicts(recipe)
    if speculation := engine.speculation:
        if speculation.method != "ngram" and not engine.is_external:
            yield f"rollout.engine.speculation.method {speculation.method} needs rollout.engine.type vllm or sglang"
        elif speculation.method != "ngram" and not speculation.model:
            yield f"rollout.engine.speculation.method {speculation.method} needs rollout.engine.speculation.model"
        if speculation.ngram_min > speculation.ngram_max:
            yield "rollout.engine.speculation.ngram_min is above ngram_max"


def _episode_conflicts(recipe: Recipe) -> Iterator[str]:
    sources = recipe.data.sources()
    problems: dict[str, None] = {}
    for place, settings in episodic_environments(recipe).items():
        name = f"data.{place}.environment" if sources[place].environment else "environment"
        problems |= dict.fromkeys(f"{name}.{problem}" for problem in _environment_conflicts(recipe, settings))
    yield from problems


def _environment_conflicts(recipe: Recipe, settings: EnvironmentSettings) -> Iterator[str]:
    if isinstance(settings, GymSettings):
        if recipe.rollout.endpoint is None:
            yield "type nemo_gym needs rollout.endpoint, for Gym's model server to call"
        if not settings.agents or not all(re.fullmatch(r"https?://[^/@]+(/.*)?", x) for x in settings.agents.values()):
            yield "agents must give each agent's URL, with no credential, as in {my_agent: http://127.0.0.1:8100}"
        return
    if isinstance(settings, OwnCodeSettings) and not is_json(settings.options):
        yield "options may hold only JSON values"
    if isinstance(settings, AgentSettings):
        if not is_reference(settings.function):
            yield "function must look like my_agent.py:run"
    elif isinstance(settings, ClassSettings):
        if settings.episode not in EPISODES and not is_reference(settings.episode):
            yield f"episode must look like my_game.py:Game, or be {' or '.join(EPISODES)}"
    elif unknown := [name for name in settings.tools if name not in TOOLS and not is_reference(name)]:
        yield f"tools: {unknown[0]} must look like my_tools.py:search, or be {' or '.join(TOOLS)}"
