"""Playing one episode, in its own process: with a class, with tools alone, or by an agent."""

import asyncio
import inspect
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from pawl.components.data.messages import Message, say
from pawl.components.environments.user_function import as_grade
from pawl.components.episodes.base import Observation, Reward, Step
from pawl.components.episodes.exchange import Ask, Assignment, Ending, LimitError, Reply
from pawl.components.episodes.toolbox import Toolbox
from pawl.components.errors import InputError, PawlError
from pawl.components.records import Grade

Policy = Callable[[Ask], Reply]  # Raises `LimitError`.


class Player(Protocol):
    def play(self, assignment: Assignment, policy: Policy) -> Ending: ...


class _OneAnswer:
    """The episode of a grader with tools: it ends with the first reply that calls none."""

    def __init__(self, tools: Toolbox) -> None:
        self.tools = tools

    def step(self, reply: str) -> Step:
        return Step(done=True)


@dataclass(frozen=True)
class TurnPlayer:
    new_episode: Callable[[dict[str, Any]], Any]

    @classmethod
    def of_class(cls, kind: Any, options: Mapping[str, Any]) -> "TurnPlayer":
        if not callable(getattr(kind, "step", None)):
            raise InputError("it must be a class with a method step(self, reply)")
        _require_arguments(kind, options, "(row)", {})
        return cls(lambda row: kind(row, **options))

    @classmethod
    def of_tools(cls, functions: Sequence[Callable[..., Any]]) -> "TurnPlayer":
        toolbox = Toolbox(functions)
        return cls(lambda row: _OneAnswer(toolbox))

    def play(self, assignment: Assignment, policy: Policy) -> Ending:
        # Plain methods run outside the loop, so that they may start one of their own.
        with asyncio.Runner() as runner:

            def settled(result: Any) -> Any:
                return runner.run(result) if inspect.iscoroutine(result) else result

            episode = self.new_episode(assignment.row)
            try:
                return _take_turns(episode, assignment, policy, settled)
            finally:
                if hasattr(episode, "close"):
                    settled(episode.close())


def _take_turns(episode: Any, assignment: Assignment, policy: Policy, settled: Callable[[Any], Any]) -> Ending:
    messages = _opened(assignment.messages, settled(episode.start()) if hasattr(episode, "start") else None)
    tools = getattr(episode, "tools", ())
    toolbox = tools if isinstance(tools, Toolbox) else Toolbox(tools)
    rewards: list[Reward] = []
    tool_errors = 0
    while True:
        try:
            reply = policy(Ask(messages, toolbox.schemas))
        except LimitError:
            break
        messages = [*reply.history, reply.message]
        if reply.calls:
            for call, result in zip(reply.message["tool_calls"], settled(toolbox.run(reply.calls)), strict=True):
                messages.append(
                    say("tool", result.text) | {"name": call["function"]["name"], "tool_call_id": call["id"]}
                )
                tool_errors += result.is_error
            continue
        step = settled(episode.step(reply.message["content"]))
        if not isinstance(step, Step):
            raise PawlError(f"step must return a Step, not {step!r:.100}")
        rewards.append(step.reward)
        if step.done:
            break
        if step.observation is None:
            raise PawlError("a Step that is not done needs an observation")
        messages += _as_messages(step.observation)
    return Ending(_total(rewards), tool_errors)


def _opened(given: list[Message], first: Observation | None) -> list[Message]:
    """Text joins the row's last user message, since many templates refuse two in a row."""
    if isinstance(first, str) and given and given[-1]["role"] == "user" and isinstance(given[-1]["content"], str):
        return [*given[:-1], given[-1] | {"content": f"{given[-1]['content']}\n\n{first}"}]
    messages = given if first is None else given + _as_messages(first)
    if all(message.get("role") == "system" for message in messages):
        raise PawlError("the row has no prompt, so the class needs a method start() that returns one")
    return messages


def _as_messages(observation: Observation) -> list[Message]:
    if isinstance(observation, str):
        return [say("user", observation)]
    messages = [observation] if isinstance(observation, Mapping) else observation
    if not isinstance(messages, Sequence) or not all(isinstance(message, Mapping) for message in messages):
        raise PawlError(f"an observation must be text, a message or a list of messages, not {observation!r:.100}")
    return list(map(dict, messages))


def _total(rewards: Sequence[Reward]) -> Grade:
    """Beside named rewards, plain ones are summed as `reward`."""
    grades = list(map(as_grade, rewards))
    if failed := [grade for grade in grades if grade.error]:
        return failed[0]
    components: dict[str, float] = {}
    for grade in grades if any(grade.components for grade in grades) else ():
        for name, value in (grade.components or ({"reward": grade.reward} if grade.reward else {})).items():
            components[name] = components.get(name, 0.0) + value
    return Grade(math.fsum(grade.reward for grade in grades), components)


class AgentPlayer:
    """Its calls reach the replica over HTTP."""

    def __init__(self, function: Callable[..., Any], options: Mapping[str, Any]) -> None:
        self._function, self._options = function, options
        self._takes_url = "base_url" in inspect.signature(function).parameters
        _require_arguments(function, options, "(row) or (row, base_url)", self._url_argument(""))

    def play(self, assignment: Assignment, policy: Policy) -> Ending:
        assert assignment.base_url is not None
        os.environ.setdefault("OPENAI_API_KEY", "unused")  # The client insists on one. The URL is the secret.
        for name in ("no_proxy", "NO_PROXY"):
            os.environ[name] = ",".join(
                filter(None, [os.environ.get(name) or os.environ.get(name.swapcase()), "127.0.0.1"])
            )
        if not self._takes_url:
            os.environ["OPENAI_BASE_URL"] = assignment.base_url
        result = self._function(assignment.row, **self._url_argument(assignment.base_url), **self._options)
        return Ending(as_grade(asyncio.run(result) if inspect.iscoroutine(result) else result))

    def _url_argument(self, url: str) -> dict[str, str]:
        return {"base_url": url} if self._takes_url else {}


def _require_arguments(function: Any, options: Mapping[str, Any], form: str, others: Mapping[str, Any]) -> None:
    try:
        inspect.signature(function).bind({}, **others, **options)
    except TypeError as error:
        raise InputError(f"it must take {form} and environment.options, but: {error}") from None
