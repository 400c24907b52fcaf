"""The part of `pawl score` that grades a run's stored samples again."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from typing import Any

from pawl.components.config.derived import environments
from pawl.components.config.schema import Recipe
from pawl.components.core.pins import pinned
from pawl.components.errors import InputError
from pawl.components.metrics.reward_comparison import RewardComparison
from pawl.components.recipe.load import load_recipe
from pawl.components.records import Row
from pawl.components.rewards.grader import policy_tokenizer
from pawl.components.runs.rescoring import can_rescore, rescored
from pawl.components.runs.stored_recipes import stored_pins, stored_recipe
from pawl.pipelines.commands.rollouts import Selection
from pawl.pipelines.launch.recipe_source import RecipeSource, resolve_recipe

_NEW_REWARD = ("environment", "environment.type", "environment.function", "environment.rewards")


def rescored_rows(
    recipe: RecipeSource | None, samples: Selection, overrides: Sequence[str], comparison: RewardComparison
) -> Iterator[Row]:
    """Yield the samples with their old and new grades, and add them to the comparison.

    The reward is the recipe's, or without one the run's. Rows and tokenizer are always the run's.
    """
    stored = stored_recipe(samples.directory)
    of_rewards = [text for text in overrides if _is_about_reward(text)]
    moved = [text for text in overrides if text not in of_rewards]
    if idle := [text for text in moved if not text.startswith(("data.", "model."))]:
        raise InputError(f"{idle[0]} has no effect on a run's samples: give keys of environment, data or model")
    steps = samples.read(tuple(text for text in moved if text.startswith("data.")))
    keys = {text.partition("=")[0] for text in of_rewards}
    if "environment.function" in keys and "environment.type" not in keys:
        of_rewards.insert(0, "environment.type=python")
    rewards = resolve_recipe(_grading_part(stored, keys) if recipe is None else recipe, of_rewards)
    _require_reward(rewards)
    with pinned(stored_pins(samples.directory)):
        tokenizer = policy_tokenizer(load_recipe(stored, [text for text in moved if text.startswith("model.")]))
        for group in rescored(steps, rewards, tokenizer):
            comparison.add(group)
            yield from group


def _is_about_reward(override: str) -> bool:
    names = override.partition("=")[0].split(".")
    return "environment" in names or "answer_key" in names


def _grading_part(stored: dict[str, Any], keys: set[str]) -> dict[str, Any]:
    """Return a recipe with only the run's datasets and rewards, since its other keys may not suit the new reward."""
    data = deepcopy({role: stored["data"][role] for role in ("train", "validation")})
    sources = [x for given in filter(None, data.values()) for x in (given if isinstance(given, list) else [given])]
    is_for_all = all(x["environment"] for x in sources) and not keys.isdisjoint(_NEW_REWARD)
    for source in sources:
        source |= {"answer_key": None} | ({"environment": None} if is_for_all else {})
    environment = deepcopy(stored["environment"])
    for section in filter(None, [environment, *(source["environment"] for source in sources)]):
        section["correct"] = None  # It decides no grade, and the new reward may have nothing of that name.
    return {"model": {"name": stored["model"]["name"]}, "data": data, "environment": environment}


def _require_reward(recipe: Recipe) -> None:
    used = list(environments(recipe).values())
    if not recipe.on_policy:
        raise InputError(f"this {recipe.algorithm.type} recipe has no reward to score with")
    if not any(map(can_rescore, used)):
        hint = "Name a reward, as in environment.function=my_rewards.py:score."
        raise InputError(f"environment.type {used[0].type} cannot score finished samples", hint=hint)
