"""The NeMo Gym servers of one replica, as its episodes see them. The replica's worker knows how to start them."""

import time
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

from pawl.components.config.episodes import GymSettings

_CHECK_SECONDS = 1.0


class PolicyAddress(NamedTuple):
    url: str
    key: str
    model: str


class RunningGym(Protocol):
    urls: dict[str, str]  # The URL of the agent for each name that a row may give.

    def require_alive(self) -> None: ...

    def close(self) -> None: ...


StartGym = Callable[[GymSettings, PolicyAddress], RunningGym]


def started_gyms(environments: Mapping[str, object]) -> dict[str, GymSettings]:
    """Return the environments, by dataset, whose servers Pawl starts."""
    return {source: x for source, x in environments.items() if isinstance(x, GymSettings) and x.starts_servers}


class GymServers:
    """The servers of each dataset that has any. Datasets with the same settings share theirs."""

    def __init__(self) -> None:
        self._by_source: dict[str, RunningGym] = {}
        self._checked_at = time.monotonic()

    def __bool__(self) -> bool:
        return bool(self._by_source)

    def start(self, environments: Mapping[str, GymSettings], policy: PolicyAddress, start: StartGym) -> None:
        for source, settings in environments.items():
            same = next((gym for other, gym in self._by_source.items() if environments[other] == settings), None)
            self._by_source[source] = same or start(settings, policy)

    def urls(self, source: str) -> dict[str, str]:
        return self._by_source[source].urls if source in self._by_source else {}

    def require_alive(self, at_once: bool = False) -> None:
        """Raise if a server has ended, so that no episode is blamed for it. Without `at_once`, seldom ask."""
        if at_once or time.monotonic() - self._checked_at > _CHECK_SECONDS:
            self._checked_at = time.monotonic()
            for gym in set(self._by_source.values()):
                gym.require_alive()

    def close(self) -> None:
        for gym in set(self._by_source.values()):
            gym.close()
