"""Wraps a row so that a missing column differs from any other `KeyError`. Graders import this, so keep it light."""

from typing import Any, NoReturn

LACKED = "which the row lacks"


class _AbsentKey(str):
    __slots__ = ()

    def __repr__(self) -> str:
        return f"{super().__repr__()}, {LACKED}"


class _WatchedRow(dict[str, Any]):
    def __missing__(self, key: object) -> NoReturn:
        raise KeyError(_AbsentKey(key) if isinstance(key, str) else key)


def watched(value: Any) -> Any:
    """Return an equal value whose mappings, at any depth, mark the errors of failed look-ups."""
    if isinstance(value, dict):
        return _WatchedRow({key: watched(item) for key, item in value.items()})
    return list(map(watched, value)) if isinstance(value, list) else value
