"""Readers for the rows of episodic environments, which may make their own prompts."""

import json
from collections.abc import Mapping

from pawl.components.config.episodes import GymSettings, MultiTurnSettings
from pawl.components.errors import RowError
from pawl.components.records import Row
from pawl.components.rows.columns import Columns, nested
from pawl.components.rows.messages import Conversation, say
from pawl.components.rows.shapes import has_prompt, read_prompt


def read_task(row: Row, columns: Columns, settings: MultiTurnSettings) -> Conversation:
    """Return the row's prompt. A row without one is represented by its JSON, for listings and duplicate detection."""
    if isinstance(settings, GymSettings):
        if not isinstance(row.get("responses_create_params"), dict):
            raise RowError('a row for NeMo Gym needs an object as its "responses_create_params"')
        gym_agent_name(row, settings)
    elif has_prompt(row, columns):
        return read_prompt(row, columns)
    return Conversation([say("user", json.dumps(row, ensure_ascii=False)[:200])])


def gym_agent_name(row: Row, settings: GymSettings) -> str:
    """Return the name by which a row asks for its NeMo Gym agent. It is empty if only Gym's config can tell."""
    if settings.agents:
        return gym_route(row, {name: name for name in settings.agents})
    return _stated_route(row) or ""


def gym_route(row: Row, targets: Mapping[str, str]) -> str:
    """Return the target, such as an agent's URL, for the name that a row gives. With only one, it need give none."""
    name = _stated_route(row)
    if name is None and len(set(targets.values())) == 1:
        name = next(iter(targets))
    if name is None or name not in targets:
        key = "task_source" if name and name == row.get("task_source") else "agent_ref.name"
        raise RowError(f"its {key} is {name!r}, and the environment has {', '.join(targets)}")
    return targets[name]


def _stated_route(row: Row) -> str | None:
    name = nested(row, "agent_ref.name") or row.get("task_source")
    if name is not None and not isinstance(name, str):
        raise RowError(f"its agent_ref.name or task_source must be text, not {name!r:.60}")
    return name
