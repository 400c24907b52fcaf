"""The recipe's keys for episodes, and for the endpoint through which agents reach the policy."""

import re
from collections.abc import Iterator
from dataclasses import MISSING, dataclass
from typing import Any, Literal

from pawl.components.config.grading import RewardSettings
from pawl.components.config.section import CONTENT, FREE, Section, key


@dataclass(frozen=True, kw_only=True)
class CustomCodeSettings(RewardSettings):
    options: dict[str, Any] = key(dict, "Further keyword arguments of the class or function.")


@dataclass(frozen=True, kw_only=True)
class ClassSettings(CustomCodeSettings):
    type: Literal["episode"] = key("episode", "Each episode is an instance of a class.")
    episode: str = key(MISSING, "`file.py:Class`, `module:Class`, or a shipped name.", resume=CONTENT, path=True)


@dataclass(frozen=True, kw_only=True)
class AgentSettings(CustomCodeSettings):
    type: Literal["agent"] = key("agent", "A function calls the policy by an OpenAI URL and returns a reward.")
    function: str = key(MISSING, "The agent, as `file.py:name` or `module:name`.", resume=CONTENT, path=True)


@dataclass(frozen=True, kw_only=True)
class GymPenalties(Section):
    invalid_tool_call: float | None = key(None, "The advantage of a turn whose text holds a call's tags.", lt=0)
    malformed_thinking: float | None = key(None, "The advantage of a turn with stray reasoning tags.", lt=0)
    call_tags: tuple[str, ...] = key(
        ("<tool_call>", "</tool_call>", "<function_call>", "</function_call>"), "The tags of a call.", min_length=1
    )
    thinking_tags: tuple[str, str] = key(("<think>", "</think>"), "The tags that open and close the reasoning.")
    zero_reward: tuple[Literal["repeated_reasoning", "empty_answer", "malformed_thinking"], ...] = key(
        (), "The faults for which an episode's reward becomes 0."
    )
    unwanted_token_ids: tuple[int, ...] = key((), "The reward also becomes 0 if one of these ids is sampled.")


@dataclass(frozen=True, kw_only=True)
class LowEffortSettings(Section):
    marker: str = key(MISSING, "The text in a row's last user message that asks for a short answer.", min_length=1)
    tokens: int = key(64_000, "A shorter last turn gets a bonus, and a longer one a penalty.", ge=1)
    bonus: float = key(MISSING, "An empty turn's reward would grow by this fraction, and at most double.", gt=0)
    penalty: float = key(1.0, "A turn of twice `tokens` loses this times `bonus`.", ge=0)


@dataclass(frozen=True, kw_only=True)
class GymSettings(RewardSettings):
    type: Literal["nemo_gym"] = key("nemo_gym", "NeMo Gym's agents run the rollouts.")
    config_paths: tuple[str, ...] = key((), "Gym's config files, whose servers Pawl starts.", if_absent=())
    config: dict[str, Any] = key(dict, "More of Gym's config, which overrides those files.", if_absent={})
    python: str | None = key(None, "A Python that has Gym. Unset: Pawl installs one.", resume=FREE, if_absent=None)
    separate_reasoning: bool = key(
        True, "Give the reasoning apart from the answer to a model server with `uses_reasoning_parser`.", if_absent=True
    )
    agents: dict[str, str] = key(dict, "Instead, the URLs of agents that you have started, by name.", resume=FREE)
    mask_flagged: bool | None = key(
        None,
        "Mask the loss of an episode that Gym marks with `mask_sample`. Unset: if Pawl starts Gym.",
        if_absent=None,
    )
    penalties: GymPenalties | None = key(None, "Penalties for malformed turns.", if_absent=None)
    low_effort: LowEffortSettings | None = key(None, "A reward for brevity in rows that ask for it.", if_absent=None)

    @property
    def starts_servers(self) -> bool:
        return bool(self.config_paths or self.config)

    @property
    def masks_flagged(self) -> bool:
        return self.starts_servers if self.mask_flagged is None else self.mask_flagged

    def validate(self) -> Iterator[str]:
        if not self.starts_servers and not self.agents:
            yield "config_paths must name Gym's config files, unless agents has the URLs of servers that you started"
        elif self.starts_servers and self.agents:
            yield "agents is for servers that you start yourself, so it cannot be given with config_paths or config"
        elif self.agents and (self.python or not self.separate_reasoning):
            yield "python and separate_reasoning have no effect on servers that you start yourself"
        if not all(re.fullmatch(r"https?://[^/@]+(/.*)?", url) for url in self.agents.values()):
            yield "agents must give each agent's URL, with no credential, as in {my_agent: http://127.0.0.1:8100}"


MultiTurnSettings = ClassSettings | AgentSettings | GymSettings  # The episode itself returns the reward.


@dataclass(frozen=True, kw_only=True)
class EpisodeLimits(Section):
    max_turns: int = key(16, "The most replies of the policy in one episode.", ge=1)
    max_tokens: int | None = key(None, "The most sampled tokens per episode. Unset: all that fit.", ge=1)
    timeout: float = key(600.0, "Seconds per episode, excluding waits for the policy.", resume=FREE, gt=0)
    retries: int = key(1, "Retries of a failed episode before `environment.on_error` applies.", resume=FREE, ge=0)
    concurrency: int = key(128, "Episodes that a replica runs at once, each in a process.", resume=FREE, ge=1)


@dataclass(frozen=True, kw_only=True)
class EndpointSettings(Section):
    host: str = key("127.0.0.1", "The address to listen on. Only loopback needs no `key_variable`.", min_length=1)
    port: int = key(8000, "The first replica's port. Further replicas count up.", ge=1, le=65_535)
    key_variable: str = key(
        "PAWL_API_KEY",
        "The variable that holds the API key. Without it, Pawl makes a key in `PAWL_HOME`.",
        min_length=1,
    )
    max_request_mb: int = key(32, "A larger request is refused.", ge=1)
