"""Hashes a recipe's episodes for the lineage and the journal, and checks that they can be played."""

from contextlib import closing
from dataclasses import asdict

from pawl.components.chat.rendering import Renderer
from pawl.components.config.derived import episodic_environments
from pawl.components.config.episodes import GymSettings
from pawl.components.config.schema import Recipe
from pawl.components.config.section import hashed_mapping
from pawl.components.core.files import digest_of
from pawl.components.episodes.fork_server import EpisodeForkServer
from pawl.components.episodes.tool_calls import CallFormat
from pawl.components.errors import InputError

_HASHED_KEYS = ("type", "tools", "episode", "function", "options")
_GYM_KEYS = ("config_paths", "config", "separate_reasoning", "mask_flagged", "penalties", "low_effort")


def episode_code(recipe: Recipe) -> str | None:
    """Load the recipe's episode classes, tools and agents, which checks them, and return a hash of their code."""
    if not episodic_environments(recipe):
        return None
    with closing(EpisodeForkServer(recipe)) as server:
        return server.code_digest


def episode_key(recipe: Recipe, code: str | None) -> str | None:
    """Return a hash of everything that decides how episodes go, leaving out where files and servers are."""

    def without_paths(name: str, value: object) -> object:
        names = value if isinstance(value, tuple) else [value]
        return value if name == "options" else [str(each).rpartition(":")[2] for each in names]

    variants = []
    for settings in episodic_environments(recipe).values():
        keys = ("tools",) if getattr(settings, "tools", ()) else _HASHED_KEYS  # Grading does not shape an episode.
        variants.append({name: without_paths(name, x) for name, x in asdict(settings).items() if name in keys})
        if isinstance(settings, GymSettings):
            variants[-1] |= {name: x for name, x in hashed_mapping(settings).items() if name in _GYM_KEYS}
    limits = recipe.rollout.episodes
    return code and digest_of(code, list(dict.fromkeys(map(digest_of, variants))), limits.max_turns, limits.max_tokens)


def require_call_format(recipe: Recipe, renderer: Renderer) -> None:
    if any(getattr(settings, "tools", ()) for settings in episodic_environments(recipe).values()):
        try:
            CallFormat.of(renderer)
        except ValueError as error:
            raise InputError(str(error), key="environment.tools") from None
