"""NeMo RL's penalties for malformed turns, and its reward for brevity, worked out from a NeMo Gym agent's answer."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from pawl.components.config.episodes import GymPenalties, LowEffortSettings
from pawl.components.episodes.turns import Turn

Item = dict[str, Any]  # An item of OpenAI's Responses API.


class Faults(NamedTuple):
    has_invalid_call: bool
    has_malformed_thinking: bool


def faults_of(item: Item, settings: GymPenalties) -> Faults:
    """Judge a turn by its last item. A call that could be read is an item of its own, so tags in text show a bad one.

    An answer may hold no reasoning tag, and reasoning that never became an answer may hold each tag once.
    """
    text, allowed = (_text(item, "summary"), 1) if item.get("type") == "reasoning" else (_text(item, "content"), 0)
    return Faults(
        any(tag in (text or "") for tag in settings.call_tags),
        any((text or "").count(tag) > allowed for tag in settings.thinking_tags),
    )


def turn_advantage(faults: Faults, settings: GymPenalties) -> float:
    """Return the advantage that replaces a faulty turn's, or 0. Of the two penalties, the call's comes first."""
    if faults.has_invalid_call and settings.invalid_tool_call:
        return settings.invalid_tool_call
    return (faults.has_malformed_thinking and settings.malformed_thinking) or 0.0


def forfeits_reward(
    outputs: Sequence[Item],
    turns: Sequence[Turn],
    faults: Sequence[Faults],
    settings: GymPenalties,
    decode: Callable[[list[int]], str],
) -> bool:
    """Return whether the episode has one of the faults for which its reward becomes 0."""
    checks = {
        "repeated_reasoning": lambda: _repeats_reasoning(outputs),
        "empty_answer": lambda: _lacks_answer(outputs),
        "malformed_thinking": lambda: (
            any(x.has_malformed_thinking for x in faults) or _misplaces_tags(turns, settings.thinking_tags, decode)
        ),
    }
    unwanted = set(settings.unwanted_token_ids)
    return any(checks[name]() for name in settings.zero_reward) or any(unwanted & set(x.token_ids) for x in turns)


def with_brevity_reward(reward: float, given: Any, last_turn: Turn, settings: LowEffortSettings) -> float:
    """Raise the reward of a short last turn and lower that of a long one, if the row's input asks for low effort."""
    asked = (
        [item.get("content") for item in given if item.get("role") == "user"] if isinstance(given, list) else [given]
    )
    if not (asked and isinstance(asked[-1], str) and settings.marker in asked[-1]):
        return reward
    brevity = min(1.0, settings.bonus * (1 - len(last_turn.token_ids) / settings.tokens))
    return reward + (reward if brevity > 0 else settings.penalty) * brevity


def _text(item: Item, name: str) -> str | None:
    parts = item.get(name)
    return parts if isinstance(parts, str) else parts[0].get("text") if parts else None


def _repeats_reasoning(outputs: Sequence[Item]) -> bool:
    pairs = ((_text(first, "summary"), _text(second, "content")) for first, second in pairwise(outputs))
    return any(thought and answer and thought.strip() == answer.strip() != "" for thought, answer in pairs)


def _lacks_answer(outputs: Sequence[Item]) -> bool:
    if outputs[-1].get("type") == "function_call":  # Some tasks end with a call.
        return False
    texts = (text for item in reversed(outputs) if (text := _text(item, "content")) is not None)
    return not next(texts, "").strip()


def _misplaces_tags(turns: Sequence[Turn], tags: tuple[str, str], decode: Callable[[list[int]], str]) -> bool:
    """Return whether a turn opens reasoning itself, or fails to close exactly the reasoning that its prompt opened."""
    seen = 0
    for turn in turns:
        added, said = decode(turn.prompt_ids[seen:]), decode(turn.token_ids)
        left_open = added.count(tags[0]) - added.count(tags[1])
        if left_open not in (0, 1) or tags[0] in said or said.count(tags[1]) != left_open:
            return True
        seen = len(turn.prompt_ids) + len(turn.token_ids)
    return False
