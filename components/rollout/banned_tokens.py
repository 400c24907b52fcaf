"""The ids of `rollout.banned_tokens`, which the engine never samples."""

from dataclasses import replace
from typing import Any

from pawl.components.config.schema import Recipe
from pawl.components.errors import InputError
from pawl.components.records import RolloutSpec


def banned_ids(recipe: Recipe, tokenizer: Any) -> tuple[int, ...]:
    ids = set[int]()
    for text in recipe.rollout.banned_tokens:
        if len(found := tokenizer.encode(text, add_special_tokens=False)) != 1:
            problem = f"{text!r} is {len(found)} of the model's tokens, and only a single one can be banned"
            raise InputError(problem, key="rollout.banned_tokens")
        ids.update(found)
    return tuple(sorted(ids))


def with_banned_tokens(spec: RolloutSpec, recipe: Recipe, tokenizer: Any) -> RolloutSpec:
    return replace(spec, sampling=replace(spec.sampling, banned_ids=banned_ids(recipe, tokenizer)))
