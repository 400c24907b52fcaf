"""The recipe's keys for episodes, and for the endpoint through which agents reach the policy."""

from dataclasses import MISSING, dataclass
from typing import Any, Literal

from pawl.components.recipe.grading import RewardSettings
from pawl.components.recipe.section import Section, key


@dataclass(frozen=True, kw_only=True)
class OwnCodeSettings(RewardSettings):
    options: dict[str, Any] = key(dict, "Further keyword arguments of the class or function.")


@dataclass(frozen=True, kw_only=True)
class ClassSettings(OwnCodeSettings):
    type: Literal["episode"] = key("episode", "A class of which each episode has an instance.")
    episode: str = key(MISSING, "`file.py:Class`, `package.module:Class`, or a shipped one.", path=True)


@dataclass(frozen=True, kw_only=True)
class AgentSettings(OwnCodeSettings):
    type: Literal["agent"] = key("agent", "A function that is given an OpenAI base URL and returns a reward.")
    function: str = key(MISSING, "`file.py:name` or `package.module:name`.", path=True)


@dataclass(frozen=True, kw_only=True)
class GymSettings(RewardSettings):
    type: Literal["nemo_gym"] = key("nemo_gym", "Rollouts by NeMo Gym's agents.")
    agents: dict[str, str] = key(MISSING, "The URL of each agent server, by the name in the rows' `agent_ref`.")


PlayedSettings = ClassSettings | AgentSettings | GymSettings  # They give their own reward.


@dataclass(frozen=True, kw_only=True)
class EpisodeLimits(Section):
    max_turns: int = key(16, "Replies of the policy in one episode.", ge=1)
    max_tokens: int | None = key(None, "Sampled tokens over all its turns. Unset: as `model.max_length` allows.", ge=1)
    timeout: float = key(600.0, "Seconds that it may take, without those that it waits for the policy.", gt=0)
    retries: int = key(1, "Times to play a failed episode again before `environment.on_error` applies.", ge=0)
    concurrency: int = key(128, "Episodes that a replica plays at once. Each is a process.", ge=1)


@dataclass(frozen=True, kw_only=True)
class EndpointSettings(Section):
    host: str = key("127.0.0.1", "The address to listen on. Any but loopback needs a key.", min_length=1)
    port: int = key(8000, "Of the first replica. Each further one has the next.", ge=1, le=65_535)
    key_variable: str = key("PAWL_API_KEY", "The environment variable that holds the key, if any.", min_length=1)
    max_request_mb: int = key(32, "A larger request is refused.", ge=1)
