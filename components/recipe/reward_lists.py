"""The short forms of `environment.rewards` in a raw recipe, and overrides that name one of its rewards."""

from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Any

from pawl.components.errors import InputError
from pawl.components.rewards import ENTRIES, REWARDS
from pawl.components.rewards.entries import SumSettings, default_name


def spell_out_rewards(raw: dict[str, Any]) -> None:
    """Give each list of rewards its `type`, and make a mapping of each entry that is only a function or a type."""
    for _, environment in _environments(raw):
        if "rewards" not in environment:
            continue
        if environment.get("type", "python") == "python" and "function" not in environment:
            environment["type"] = SumSettings.type
        if isinstance(environment["rewards"], list | tuple):
            environment["rewards"] = _with_distinct_names([_entry(item) for item in environment["rewards"]])


def prepare_override(raw: dict[str, Any], dotted: str) -> str:
    """Return an override's key with an index in place of a reward's name. A whole list replaces a single reward."""
    spell_out_rewards(raw)
    for prefix, environment in _environments(raw):
        if dotted == f"{prefix}.rewards":
            _drop_single_reward(environment)
        elif dotted.startswith(f"{prefix}.rewards."):
            name, dot, rest = dotted.removeprefix(f"{prefix}.rewards.").partition(".")
            if not isinstance(entries := environment.get("rewards"), list):
                raise InputError(f"{dotted}: the recipe has no list {prefix}.rewards")
            names = list(map(_name, entries))
            if not name.isdecimal() and name not in names:
                raise InputError(f"{dotted}: no reward is called {name}. The names are {', '.join(names)}.")
            if name in names:
                entries[names.index(name)]["name"] = name  # It stays if the override replaces the function.
                return f"{prefix}.rewards.{names.index(name)}{dot}{rest}"
    return dotted


def _entry(item: Any) -> dict[str, Any]:
    if isinstance(item, Mapping):
        return dict(item)
    return {"type": item} if isinstance(item, str) and item in ENTRIES else {"function": item}


def _name(entry: Mapping[str, Any]) -> str:
    return str(entry.get("name") or default_name(entry.get("function"), entry.get("type")))


def _with_distinct_names(entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Add its index to the name of each entry that states none and would repeat an earlier one."""
    names = list(map(_name, entries))
    return [
        entry | {"name": f"{name}_{index}"} if name in names[:index] and not entry.get("name") else entry
        for index, (name, entry) in enumerate(zip(names, entries, strict=True))
    ]


def _drop_single_reward(environment: dict[str, Any]) -> None:
    """Remove the keys of the environment's reward, and keep those that a list also has, unless they are defaults."""
    if old := REWARDS.get(str(environment.get("type", "math"))):
        for field in fields(old):
            if field.name not in SumSettings.__dataclass_fields__ or environment.get(field.name) == field.default:
                environment.pop(field.name, None)


def _environments(raw: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the recipe's environment and those of its datasets, each with its dotted key."""
    holders, data = {"": raw}, raw.get("data")
    for role in ("train", "validation") if isinstance(data, dict) else ():
        if isinstance(given := raw["data"].get(role), list | tuple):
            holders |= {f"data.{role}.{index}.": source for index, source in enumerate(given)}
        else:
            holders[f"data.{role}."] = given
    for prefix, holder in holders.items():
        if isinstance(holder, dict) and isinstance(holder.get("environment"), dict):
            yield f"{prefix}environment", holder["environment"]
