"""Rewards from a function in the user's own file."""

import asyncio
import inspect
import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from pawl.components.environments.base import Attempt
from pawl.components.errors import InputError, brief
from pawl.components.records import Grade
from pawl.components.user_code import code_digest, load_function, module_name


class FunctionEnvironment:
    """Calls `score(prompt, completion, row)`. If its second parameter is named `completions`, it is given lists."""

    def __init__(self, reference: str, timeout: float) -> None:
        loaded_before = set(sys.modules)
        self._function = load_function(reference, "rewards")
        self._timeout = timeout
        signature = inspect.signature(self._function)
        try:
            signature.bind("", "", {})
        except TypeError:
            raise InputError(f"it must take (prompt, completion, row), but takes {signature}") from None
        self._takes_lists = list(signature.parameters)[1:2] == ["completions"]
        self.batched = self._takes_lists or inspect.iscoroutinefunction(self._function)
        self.code_digest = code_digest(module_name(reference, "rewards"), set(sys.modules) - loaded_before)
        self._runner = asyncio.Runner()  # One loop throughout, since clients that the function keeps are tied to it.

    def grade(self, attempts: Sequence[Attempt]) -> list[Grade]:
        if self._takes_lists:
            lists = zip(*((attempt.prompt, attempt.completion, attempt.row) for attempt in attempts), strict=True)
            results = list(self._settled(self._function(*map(list, lists))))
            if len(results) != len(attempts):
                raise ValueError(f"the function returned {len(results)} rewards for {len(attempts)} completions")
            return [as_grade(result) for result in results]
        if self.batched:
            return self._runner.run(self._concurrently(attempts))
        return [as_grade(self._settled(self._function(x.prompt, x.completion, x.row))) for x in attempts]

    def _settled(self, result: Any) -> Any:
        return self._runner.run(result) if inspect.iscoroutine(result) else result

    async def _concurrently(self, attempts: Sequence[Attempt]) -> list[Grade]:
        async def grade(attempt: Attempt) -> Grade:
            try:
                async with asyncio.timeout(self._timeout) as deadline:
                    return as_grade(await self._function(attempt.prompt, attempt.completion, attempt.row))
            except Exception as error:
                return timed_out(self._timeout) if deadline.expired() else Grade(error=brief(error))

        return await asyncio.gather(*map(grade, attempts))


def timed_out(seconds: float) -> Grade:
    return Grade(error=f"timed out after {seconds:g} s (environment.timeout)", timed_out=True)


def as_grade(result: Any) -> Grade:
    """A number, or named numbers whose sum is the reward."""
    parts = result if isinstance(result, Mapping) else {"": result}
    try:
        numbers = {str(name): math.nan if isinstance(x, str | bytes) else float(x) for name, x in parts.items()}
    except (TypeError, ValueError, OverflowError):
        numbers = {}
    if not numbers or not math.isfinite(sum(numbers.values())):
        return Grade(error=f"the function returned {result!r:.100}, not a finite number or a dict of them")
    return Grade(sum(numbers.values()), numbers if isinstance(result, Mapping) else {})
