"""What a recipe's reward is, wherever its files are: for lineage and the journal's keys."""

from collections.abc import Sequence
from dataclasses import asdict

from pawl.components.environments.isolation import IsolatedEnvironment
from pawl.components.recipe.data import DataSource, EnvironmentSettings
from pawl.components.recipe.data_rules import environments
from pawl.components.recipe.grading import GraderSettings, MathSettings, ScorerSettings, UngradedSettings
from pawl.components.recipe.schema import Recipe
from pawl.components.storage.files import digest_of

_PLACES_AND_RESOURCES = ("function", "model", "revision", "trust_remote_code", "workers", "microbatch_tokens")
_PLACES_OF_JUDGES = ("url", "key_variable", "request_timeout", "concurrency", "retries")
_OF_EPISODES = ("tools", "episode", "options", "agents")  # They decide the samples, and are in their key.


def graders(recipe: Recipe) -> dict[str, GraderSettings]:
    """By dataset, without those whose episodes bring their own reward."""
    return {place: used for place, used in environments(recipe).items() if isinstance(used, GraderSettings)}


def distinct_environments(recipe: Recipe) -> list[GraderSettings]:
    used = list(graders(recipe).values())
    return [settings for index, settings in enumerate(used) if settings not in used[:index]]


def environment_name(settings: EnvironmentSettings) -> str:
    reference = getattr(settings, "function", None) or getattr(settings, "episode", settings.type)
    return reference.rpartition(":")[2]


def reward_name(recipe: Recipe) -> str:
    return "+".join(dict.fromkeys(map(environment_name, environments(recipe).values())))


def reward_code(recipe: Recipe) -> str | None:
    """A hash of the user's reward files and of reward models' weights. Checks that each can be used."""
    return combined_code(recipe, [_code(recipe, settings) for settings in distinct_environments(recipe)])


def combined_code(recipe: Recipe, codes: Sequence[str | None]) -> str | None:
    """`codes` are those of the `distinct_environments`. With several, it matters which dataset has which."""
    if len(codes) <= 1:
        return codes[0] if codes else None
    distinct = distinct_environments(recipe)
    return digest_of({place: (environment_name(x), codes[distinct.index(x)]) for place, x in graders(recipe).items()})


def reward_key(recipe: Recipe, code: str | None) -> str:
    """A hash of all that decides the grade of a sample."""
    sources = recipe.data.sources()
    ways = (digest_of(_way_of_grading(settings, sources[place])) for place, settings in environments(recipe).items())
    return digest_of(reward_name(recipe), code, list(dict.fromkeys(ways)))


def _way_of_grading(settings: EnvironmentSettings, source: DataSource) -> object:
    others = _PLACES_AND_RESOURCES + _PLACES_OF_JUDGES + _OF_EPISODES
    own = {name: value for name, value in asdict(settings).items() if name not in others}
    return own, source.row_settings()


def _code(recipe: Recipe, settings: GraderSettings) -> str | None:
    if isinstance(settings, MathSettings | UngradedSettings):
        return None
    if isinstance(settings, ScorerSettings):
        from pawl.components.environments.scorer_files import inspect_scorer  # Imports transformers.

        return inspect_scorer(settings).digest
    with IsolatedEnvironment(recipe, settings) as environment:
        return environment.code_digest
