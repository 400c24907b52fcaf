"""Readers that convert tools and tool calls from the published formats to OpenAI's."""

import json
from typing import Any

from pawl.components.errors import RowError

Json = dict[str, Any]


def from_json_text(value: Any, key: str) -> Any:
    """Parse a list that is written as JSON, as in a CSV cell or a Parquet column. Return other values unchanged."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        raise RowError(f"{key!r} must be a list, or one written as JSON, not {value!r:.60}") from None


def read_tools(value: Any, key: str) -> list[Json]:
    """Return each tool as `{type, function}`. A bare schema, as LLaMA-Factory and Anthropic write it, is wrapped."""
    return [_wrapped_tool(tool) for tool in _objects(value, key)]


def read_calls(value: Any, key: str) -> list[Json]:
    """Return each call as `{type, function}`. Its arguments stay an object or JSON text, as they were written."""
    return [_wrapped_call(call, key) for call in _objects(value, key)]


def parsed_arguments(function: Json) -> Json:
    """Return a call's arguments as an object."""
    arguments = function["arguments"]
    try:
        while isinstance(arguments, str):  # Some logs were encoded twice.
            arguments = json.loads(arguments.strip() or "{}")
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise RowError(
            f'the "arguments" of its call of {function["name"]!r} must be an object, or one written as JSON, '
            f"not {function['arguments']!r:.60}"
        )
    return arguments


def with_arguments(call: Json, arguments: object) -> Json:
    return call | {"function": call["function"] | {"arguments": arguments}}


def _objects(value: Any, key: str) -> list[Json]:
    items = from_json_text(value, key)
    items = [items] if isinstance(items, dict) else items or []
    items = [from_json_text(item, key) for item in items] if isinstance(items, list) else [None]
    if not all(isinstance(item, dict) and isinstance(item.get("function", item), dict) for item in items):
        raise RowError(f"{key!r} must be a list of objects")
    return items


def _wrapped_tool(tool: Json) -> Json:
    if "function" in tool:
        return tool if "type" in tool else {"type": "function"} | tool
    if "name" not in tool:  # A provider's built-in tool has only a type.
        return tool
    names = {"input_schema": "parameters", "inputSchema": "parameters"}
    return {"type": "function", "function": {names.get(name, name): x for name, x in tool.items() if name != "type"}}


def _wrapped_call(call: Json, key: str) -> Json:
    if "function" not in call:
        outer = {name: call[name] for name in ("id",) if name in call}
        call = outer | {"function": {name: x for name, x in call.items() if name not in ("id", "type")}}
    function = call["function"]
    if not isinstance(function.get("name"), str):
        raise RowError(f'{key!r}: a call must have text as its "name"')
    if function.get("arguments") is None:
        other = next((name for name in ("parameters", "args", "input") if function.get(name) is not None), "")
        function = {name: x for name, x in function.items() if name != other} | {"arguments": function.get(other, {})}
    parsed_arguments(function)
    return (call if "type" in call else {"type": "function"} | call) | {"function": function}
