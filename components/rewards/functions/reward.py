"""Rewards from a function in the user's own file, or from a list of them."""

import asyncio
import inspect
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pawl.components.config.schema import Recipe
from pawl.components.core.user_code import code_digest, load_object, module_name
from pawl.components.errors import InputError
from pawl.components.records import Grade
from pawl.components.rewards.base import Attempt, RewardFunction
from pawl.components.rewards.functions import results
from pawl.components.rewards.functions.arguments import Binding, Call, bind
from pawl.components.rewards.settings import PythonSettings

_ROLE = "rewards"
_READERS = {"pawl": results.as_grade, "trl": results.optional_grade, "verl": results.scored_grade}


@dataclass(frozen=True)
class _Reward:
    name: str
    function: Callable[..., Any]
    binding: Binding
    weight: float
    may_decline: bool

    @property
    def is_async(self) -> bool:
        return any(map(inspect.iscoroutinefunction, (self.function, type(self.function).__call__)))


class PythonReward(RewardFunction):
    """The user's reward functions, each called as its signature asks, with its result read by that convention."""

    def __init__(self, recipe: Recipe, settings: PythonSettings) -> None:
        loaded_before = set(sys.modules)
        found = load_object(settings.function, _ROLE)
        self._is_sum = isinstance(found, list | tuple) or bool(settings.weights)
        self._rewards = _rewards(found, settings)
        self._recipe, self._settings = recipe, settings
        self.bindings = [reward.binding for reward in self._rewards]
        self.batched = any(reward.binding.takes_lists or reward.is_async for reward in self._rewards)
        self.code_digest = code_digest(module_name(settings.function, _ROLE), set(sys.modules) - loaded_before)
        self._runner = asyncio.Runner()  # One loop throughout, since clients that the function keeps are tied to it.

    def grade(self, attempts: Sequence[Attempt]) -> list[Grade]:
        by_function = [self._grades(reward, attempts) for reward in self._rewards]
        if not self._is_sum:
            return by_function[0]
        return [_weighted_sum(self._rewards, grades) for grades in zip(*by_function, strict=True)]

    def _grades(self, reward: _Reward, attempts: Sequence[Attempt]) -> list[Grade]:
        if reward.binding.takes_lists:
            call = self._call(reward, attempts)
            returned = _listed(self._awaited(call.run(reward.function)), len(attempts))
            return [_read(reward, result, call.logged(index)) for index, result in enumerate(returned)]
        if reward.is_async:
            return self._runner.run(self._concurrently(reward, attempts))
        calls = [self._call(reward, [attempt]) for attempt in attempts]
        return [_read(reward, self._awaited(call.run(reward.function)), call.logged(0)) for call in calls]

    def _call(self, reward: _Reward, attempts: Sequence[Attempt]) -> Call:
        return Call(reward.binding, attempts, self._recipe, self._settings.options)

    def _awaited(self, result: Any) -> Any:
        return self._runner.run(result) if inspect.iscoroutine(result) else result

    async def _concurrently(self, reward: _Reward, attempts: Sequence[Attempt]) -> list[Grade]:
        async def grade(call: Call) -> Grade:
            try:
                async with asyncio.timeout(seconds := self._settings.timeout) as deadline:
                    return _read(reward, await call.run(reward.function), call.logged(0))
            except Exception as error:
                return results.timed_out(seconds) if deadline.expired() else results.raised(error, _ROLE)

        return await asyncio.gather(*(grade(self._call(reward, [attempt])) for attempt in attempts))


def _rewards(found: Any, settings: PythonSettings) -> list[_Reward]:
    functions = list(found) if isinstance(found, list | tuple) else [found]
    if not functions or not all(map(callable, functions)):
        raise InputError(f"there is no function {settings.function.rpartition(':')[2]} in it, nor a list of them")
    weights = settings.weights or (1.0,) * len(functions)
    if len(weights) != len(functions) or not any(weights):
        raise InputError(f"environment.weights needs one number for each of its {len(functions)} functions, not all 0")
    rewards: dict[str, _Reward] = {}
    for index, (function, weight) in enumerate(zip(functions, weights, strict=True)):
        name = getattr(getattr(function, "func", function), "__name__", type(function).__name__).strip("<>")
        name = f"{name}_{index}" if name in rewards else name
        rewards[name] = _Reward(name, function, bind(function, settings.options), weight, settings.may_decline)
    if unused := settings.options.keys() - {name for x in rewards.values() for name in x.binding.names("option")}:
        raise InputError(f"it has no parameter for environment.options.{min(unused)}")
    return list(rewards.values())


def _listed(returned: Any, count: int) -> list[Any]:
    if isinstance(returned, Mapping | str) or not hasattr(returned, "__iter__"):
        raise TypeError(f"the function is given lists, and must return a list, not a {type(returned).__name__}")
    listed = list(returned.tolist() if hasattr(returned, "tolist") else returned)
    if len(listed) != count:
        raise ValueError(f"the function returned {len(listed)} rewards for {count} completions")
    return listed


def _read(reward: _Reward, result: Any, logged: Mapping[str, Any]) -> Grade:
    read = results.optional_grade if result is None and reward.may_decline else _READERS[reward.binding.convention]
    return results.with_logged(read(result), logged)


def _weighted_sum(rewards: Sequence[_Reward], grades: Sequence[Grade]) -> Grade:
    """Sum the functions' grades. Each that applies is a component, or only a logged metric if its weight is 0."""
    if failed := [grade for grade in grades if grade.error]:
        return failed[0]
    components, logged = dict[str, float](), dict[str, Any]()
    for reward, grade in zip(rewards, grades, strict=True):
        logged |= {**grade.logged, **grade.remarks, **{f"{reward.name}/{k}": x for k, x in grade.components.items()}}
        if grade.applies and reward.weight:
            components[reward.name] = reward.weight * grade.reward
        elif grade.applies:
            logged[reward.name] = grade.reward
    return results.with_logged(Grade(math.fsum(components.values()), components, applies=bool(components)), logged)
