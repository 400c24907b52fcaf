"""Plays one episode inside its process: with the user's class, with tools alone, or by an agent."""

import asyncio
import inspect
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Protocol

from pawl.components.episodes.base import Observation, Reward, Step
from pawl.components.episodes.client_proxy import PLACEHOLDER_KEY, point_clients_at
from pawl.components.episodes.misuse import BAD_OBSERVATION, NO_PROMPT, NOT_A_STEP
from pawl.components.episodes.toolbox import Toolbox
from pawl.components.episodes.turns import Assignment, Ending, LimitError, TurnRequest, TurnResponse
from pawl.components.errors import InputError, PawlError
from pawl.components.records import Grade
from pawl.components.rewards.functions.results import as_grade
from pawl.components.rows.messages import Message, say

Policy = Callable[[TurnRequest], TurnResponse]  # Raises `LimitError`.


class EpisodeRunner(Protocol):
    def play(self, assignment: Assignment, policy: Policy) -> Ending: ...


@dataclass(frozen=True)
class TurnRunner:
    """Alternates between the policy and an episode object, which `new_episode` makes from a row."""

    new_episode: Callable[[dict[str, Any]], Any]

    @classmethod
    def of_class(cls, kind: Any, options: Mapping[str, Any]) -> "TurnRunner":
        if not callable(getattr(kind, "step", None)):
            raise InputError("it must be a class with a method step(self, reply)")
        _require_arguments(kind, options, "(row)", {})
        return cls(lambda row: kind(row, **options))

    @classmethod
    def of_tools(cls, functions: Sequence[Callable[..., Any]]) -> "TurnRunner":
        """Return a runner whose episodes end with the first reply that calls no tool."""
        toolbox = Toolbox(functions)
        return cls(lambda row: SimpleNamespace(tools=toolbox, step=lambda reply: Step(done=True)))

    def play(self, assignment: Assignment, policy: Policy) -> Ending:
        # Plain methods run outside the loop, so that they may start one of their own.
        with asyncio.Runner() as runner:

            def awaited(result: Any) -> Any:
                return runner.run(result) if inspect.iscoroutine(result) else result

            episode = self.new_episode(assignment.row)
            try:
                return _take_turns(episode, assignment, policy, awaited)
            finally:
                if hasattr(episode, "close"):
                    awaited(episode.close())


def _take_turns(episode: Any, assignment: Assignment, policy: Policy, awaited: Callable[[Any], Any]) -> Ending:
    messages = _initial_messages(assignment.messages, awaited(episode.start()) if hasattr(episode, "start") else None)
    tools = getattr(episode, "tools", ())
    toolbox = tools if isinstance(tools, Toolbox) else Toolbox(tools)
    rewards: list[Reward] = []
    tool_errors = 0
    while True:
        try:
            reply = policy(TurnRequest(messages, toolbox.schemas))
        except LimitError:
            break
        messages = [*reply.history, reply.message]
        if reply.calls:
            for call, result in zip(reply.message["tool_calls"], awaited(toolbox.run(reply.calls)), strict=True):
                origin = {"name": call["function"]["name"], "tool_call_id": call["id"]}
                messages.append(say("tool", result.text) | origin)
                tool_errors += result.is_error
            continue
        step = awaited(episode.step(reply.message["content"]))
        if not isinstance(step, Step):
            raise PawlError(f"{NOT_A_STEP}, not {step!r:.100}")
        rewards.append(step.reward)
        if step.done:
            break
        if step.observation is None:
            raise PawlError("a Step that is not done needs an observation")
        messages += _as_messages(step.observation)
    return Ending(_total(rewards), tool_errors)


def _initial_messages(given: list[Message], first: Observation | None) -> list[Message]:
    """Add the first observation. Text joins the row's last user message, since many templates refuse two in a row."""
    if isinstance(first, str) and given and given[-1]["role"] == "user" and isinstance(given[-1]["content"], str):
        return [*given[:-1], given[-1] | {"content": f"{given[-1]['content']}\n\n{first}"}]
    messages = given if first is None else given + _as_messages(first)
    if all(message.get("role") == "system" for message in messages):
        raise PawlError(f"{NO_PROMPT}, so the class needs a method start() that returns one")
    return messages


def _as_messages(observation: Observation) -> list[Message]:
    if isinstance(observation, str):
        return [say("user", observation)]
    messages = [observation] if isinstance(observation, Mapping) else observation
    if not isinstance(messages, Sequence) or not all(isinstance(message, Mapping) for message in messages):
        raise PawlError(f"{BAD_OBSERVATION}, not {observation!r:.100}")
    return list(map(dict, messages))


def _total(rewards: Sequence[Reward]) -> Grade:
    """Sum the rewards of all steps. If any are named, the unnamed ones become the component `reward`."""
    grades = list(map(as_grade, rewards))
    if failed := [grade for grade in grades if grade.error]:
        return failed[0]
    components: dict[str, float] = {}
    for grade in grades if any(grade.components for grade in grades) else ():
        for name, value in (grade.components or ({"reward": grade.reward} if grade.reward else {})).items():
            components[name] = components.get(name, 0.0) + value
    return Grade(math.fsum(grade.reward for grade in grades), components)


class AgentRunner:
    """Runs the user's agent function, which calls the policy over HTTP."""

    def __init__(self, function: Callable[..., Any], options: Mapping[str, Any]) -> None:
        self._function, self._options = function, options
        self.takes_url = "base_url" in inspect.signature(function).parameters
        _require_arguments(function, options, "(row) or (row, base_url)", {"base_url": ""} if self.takes_url else {})

    def play(self, assignment: Assignment, policy: Policy) -> Ending:
        assert assignment.base_url is not None
        if self.takes_url:
            os.environ.setdefault("OPENAI_API_KEY", PLACEHOLDER_KEY)
        else:
            point_clients_at(assignment.base_url)
        url = {"base_url": assignment.base_url} if self.takes_url else {}
        result = self._function(assignment.row, **url, **self._options)
        return Ending(as_grade(asyncio.run(result) if inspect.iscoroutine(result) else result))


def _require_arguments(function: Any, options: Mapping[str, Any], form: str, others: Mapping[str, Any]) -> None:
    try:
        inspect.signature(function).bind({}, **others, **options)
    except TypeError as error:
        raise InputError(f"it must take {form} and environment.options, but: {error}") from None
