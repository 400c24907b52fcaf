"""Running the model's calls of plain Python functions. Importing it takes no time."""

import asyncio
import inspect
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from pawl.components.episodes.tool_schema import Tool
from pawl.components.errors import InputError, PawlError, brief


@dataclass(frozen=True)
class ToolCall:
    name: str  # Empty if the call is too malformed to tell.
    arguments: dict[str, Any]
    error: str | None = None  # Why it could not be read, worded for the model.


@dataclass(frozen=True)
class ToolResult:
    text: str
    is_error: bool = False


class Toolbox:
    def __init__(self, functions: Sequence[Callable[..., Any]]) -> None:
        self._tools: dict[str, Tool] = {}
        for tool in map(Tool, functions):
            if self._tools.setdefault(tool.name, tool) is not tool:
                raise InputError(f"two tools are called {tool.name}")
        self.schemas: list[dict[str, Any]] = [tool.schema for tool in self._tools.values()]

    async def run(self, calls: Sequence[ToolCall]) -> list[ToolResult]:
        """One result for each call, in order. Only a `PawlError` is raised, as it is no fault of the model."""
        outcomes = await asyncio.gather(*map(self._run, calls), return_exceptions=True)  # Leaves none running.
        results = []
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                raise outcome
            results.append(outcome)
        return results

    async def _run(self, call: ToolCall) -> ToolResult:
        if call.error:
            return _error(call.error)
        if call.name not in self._tools:
            return _error(f"there is no tool {call.name!r:.60}. The tools are: {', '.join(self._tools) or 'none'}")
        tool = self._tools[call.name]
        try:
            arguments = tool.arguments(call.arguments)
        except ValueError as error:
            return _error(str(error))
        try:
            if inspect.iscoroutinefunction(tool.function):
                value = tool.function(**arguments)
            else:
                value = await asyncio.to_thread(_call, tool.function, arguments)
            return ToolResult(_encodable(_text(await value if inspect.isawaitable(value) else value)))
        except PawlError:
            raise
        except (Exception, SystemExit) as error:
            return _error(brief(error))


def _call(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    try:
        return function(**arguments)
    except StopIteration as error:  # A future cannot hold one, and would never finish.
        raise RuntimeError(brief(error)) from None


def _text(value: Any) -> str:
    if isinstance(value, dict | list | tuple | bool | None):
        try:
            return json.dumps(value, ensure_ascii=False, default=str)
        except (TypeError, ValueError):
            pass
    return str(value)


def _error(reason: str) -> ToolResult:
    return ToolResult(_encodable(f"Error: {reason}"), is_error=True)


def _encodable(text: str) -> str:
    """Tokenizers refuse half of a surrogate pair."""
    return text.encode(errors="replace").decode()
