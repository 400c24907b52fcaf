"""The identity of a recipe's reward, which is independent of where its files are, for lineage and journal keys."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

from pawl.components.config.data import EnvironmentSettings
from pawl.components.config.derived import environments
from pawl.components.config.grading import GraderSettings
from pawl.components.config.schema import Recipe
from pawl.components.config.section import CONTENT, FREE
from pawl.components.core.files import digest_of
from pawl.components.records import Row
from pawl.components.rewards.entries import RewardEntry, SumSettings
from pawl.components.rewards.functions.arguments import require_arguments
from pawl.components.rewards.isolation import IsolatedReward
from pawl.components.rewards.maths.expected_answer import MARK_COLUMN
from pawl.components.rewards.weighted_sum import start_entry, summed_code
from pawl.components.rows.columns import Columns
from pawl.components.rows.row_store import Table


def graders(recipe: Recipe) -> dict[str, GraderSettings]:
    """Return each dataset's reward settings, leaving out datasets whose episodes give the reward themselves."""
    return {key: used for key, used in environments(recipe).items() if isinstance(used, GraderSettings)}


def distinct_graders(recipe: Recipe) -> list[GraderSettings]:
    used = list(graders(recipe).values())
    return [settings for index, settings in enumerate(used) if settings not in used[:index]]


def environment_name(settings: EnvironmentSettings) -> str:
    if isinstance(settings, SumSettings):
        return "+".join(entry.name for entry in settings.rewards)
    reference = getattr(settings, "function", None) or getattr(settings, "episode", settings.type)
    return reference.rpartition(":")[2]


def reward_name(recipe: Recipe) -> str:
    return "+".join(dict.fromkeys(map(environment_name, environments(recipe).values())))


def reward_code(recipe: Recipe, tables: Mapping[str, Table] | None = None) -> str | None:
    """Return a hash of the user's reward files and of reward models, after checking that they can grade the tables."""
    return combined_code(recipe, [_code(recipe, settings, tables or {}) for settings in distinct_graders(recipe)])


def combined_code(recipe: Recipe, codes: Sequence[str | None]) -> str | None:
    """Combine the code hashes of the `distinct_graders`. With several, it matters which dataset has which."""
    if len(codes) <= 1:
        return codes[0] if codes else None
    distinct = distinct_graders(recipe)
    return digest_of({key: (environment_name(x), codes[distinct.index(x)]) for key, x in graders(recipe).items()})


def reward_key(recipe: Recipe, code: str | None) -> str:
    """Return a hash of all that decides the grade of a sample."""
    sources = recipe.data.sources()
    ways = (digest_of((grading_keys(x), sources[key].row_settings())) for key, x in environments(recipe).items())
    return digest_of(reward_name(recipe), code, list(dict.fromkeys(ways)))


def row_hash(row: Row) -> str:
    """Return a short hash of a row as a reward gets it, by which a rollout shows which row it was sampled for."""
    return digest_of({name: value for name, value in row.items() if name != MARK_COLUMN})[:12]


def grading_keys(settings: EnvironmentSettings) -> dict[str, Any]:
    """Return the settings that decide a grade: `timeout`, and every key whose `resume` is not FREE or CONTENT."""
    left_out = {field.name for field in fields(settings) if field.metadata["resume"] in (FREE, CONTENT)} - {"timeout"}
    if not isinstance(settings, GraderSettings):
        left_out.add("options")  # An episode's options decide its samples, and are hashed with those.
    keys = {name: value for name, value in settings.hash_fields().items() if name not in left_out}
    if isinstance(settings, SumSettings):
        pairs = zip(settings.rewards, settings.single_rewards(), strict=True)
        keys["rewards"] = [(entry.name, entry.weight, grading_keys(reward)) for entry, reward in pairs]
    # Stored runs named their journal entries under the earlier default.
    return keys | {"on_error": "exclude"} if settings.on_error == "lowest" else keys


def _code(recipe: Recipe, settings: GraderSettings, tables: Mapping[str, Table]) -> str | None:
    graded = {key: table for key, table in tables.items() if environments(recipe)[key] == settings}
    if not isinstance(settings, SumSettings):
        return _single_code(recipe, settings, graded)
    pairs = zip(settings.rewards, settings.single_rewards(), strict=True)
    return summed_code(settings, [_single_code(recipe, reward, graded, entry) for entry, reward in pairs])


def _single_code(
    recipe: Recipe, settings: GraderSettings, tables: Mapping[str, Table], entry: RewardEntry | None = None
) -> str | None:
    if not settings.spec.starts_early:
        return settings.files_digest()
    with start_entry(recipe, entry, settings) if entry else IsolatedReward(recipe, settings) as reward:
        for key, table in tables.items():
            require_arguments(reward.bindings, enumerate(table), Columns.of(recipe.data.sources()[key]), table.where)
        return reward.code_digest
