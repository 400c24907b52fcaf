"""The types that a user's episode class works with. This module must stay instant to import."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Observation = str | Mapping[str, Any] | Sequence[Mapping[str, Any]]  # A user message's text, a message, or several.
Reward = float | Mapping[str, float]


@dataclass(frozen=True)
class Step:
    """An environment's answer to a reply. An episode's reward is the sum over its steps."""

    observation: Observation | None = None
    reward: Reward = 0.0
    done: bool = False
