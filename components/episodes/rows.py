"""The rows of environments that may make their own prompts. Faults are `ValueError`s."""

import json

from pawl.components.data.columns import Columns, nested
from pawl.components.data.messages import Conversation, say
from pawl.components.data.shapes import has_prompt, read_prompt
from pawl.components.recipe.episodes import GymSettings, PlayedSettings
from pawl.components.records import Row


def read_task(row: Row, columns: Columns, settings: PlayedSettings) -> Conversation:
    """A row that has no prompt for the model to see stands for itself, in listings and in the search for duplicates."""
    if isinstance(settings, GymSettings):
        if not isinstance(row.get("responses_create_params"), dict):
            raise ValueError('a row for NeMo Gym needs an object as its "responses_create_params"')
        gym_agent(row, settings)
    elif has_prompt(row, columns):
        return read_prompt(row, columns)
    return Conversation([say("user", json.dumps(row, ensure_ascii=False)[:200])])


def gym_agent(row: Row, settings: GymSettings) -> str:
    """The URL of the row's agent."""
    return settings.agents[gym_agent_name(row, settings)]


def gym_agent_name(row: Row, settings: GymSettings) -> str:
    """With only one agent, a row need not name it."""
    name = nested(row, "agent_ref.name")
    if name is None and len(settings.agents) == 1:
        (name,) = settings.agents
    if not isinstance(name, str) or name not in settings.agents:
        raise ValueError(f"its agent_ref.name is {name!r}, and environment.agents has {', '.join(settings.agents)}")
    return name
