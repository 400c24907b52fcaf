"""What a recipe's episodes are, for lineage and the journal's keys, and whether they can be played."""

from contextlib import closing
from dataclasses import asdict

from pawl.components.data.rendering import Renderer
from pawl.components.episodes.nursery import Nursery
from pawl.components.episodes.tool_calls import CallFormat
from pawl.components.errors import InputError
from pawl.components.recipe.data_rules import episodic_environments
from pawl.components.recipe.schema import Recipe
from pawl.components.storage.files import digest_of

_PLAY = ("type", "tools", "episode", "function", "options")


def episode_code(recipe: Recipe) -> str | None:
    """A hash of the code of episodes, tools and agents. Checks that each can be used."""
    if not episodic_environments(recipe):
        return None
    with closing(Nursery(recipe)) as nursery:
        return nursery.code_digest


def episode_key(recipe: Recipe, code: str | None) -> str | None:
    """A hash of all that decides how episodes go, wherever the files and servers are."""

    def without_places(name: str, value: object) -> object:
        names = value if isinstance(value, tuple) else [value]
        return value if name == "options" else [str(each).rpartition(":")[2] for each in names]

    ways = []
    for settings in episodic_environments(recipe).values():
        own = ("tools",) if getattr(settings, "tools", ()) else _PLAY  # A grader comes after the episode.
        ways.append({name: without_places(name, x) for name, x in asdict(settings).items() if name in own})
    limits = recipe.rollout.episodes
    return code and digest_of(code, list(dict.fromkeys(map(digest_of, ways))), limits.max_turns, limits.max_tokens)


def require_call_format(recipe: Recipe, renderer: Renderer) -> None:
    if any(getattr(settings, "tools", ()) for settings in episodic_environments(recipe).values()):
        try:
            CallFormat.of(renderer)
        except ValueError as error:
            raise InputError(f"environment.tools: {error}") from None
