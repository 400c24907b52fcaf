"""The tokens on which a chat template ends an assistant's turn, and so at which the model must stop."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from pawl.components.chat.probes import FIRST, SECOND, after, calling, render_probe, result
from pawl.components.chat.rendering import Renderer
from pawl.components.rows.messages import Message, say, shared_start


@dataclass(frozen=True)
class TurnEnds:
    """How a chat template ends an assistant's turn."""

    stops: dict[int, str]  # The stop tokens of the model and of the template, with the text of each.
    # For a template that closes no turn, such as GLM's: the start of the next turn, up to its first special token.
    after_answer: str = ""
    after_call: str = ""


def with_turn_ends(tokenizer: Any, template_kwargs: dict[str, Any], stop_token_ids: Iterable[int]) -> tuple[int, ...]:
    """Return the model's stop tokens and those on which its template ends a turn, which a base model's files lack."""
    return tuple(sorted(find_turn_ends(Renderer(tokenizer, template_kwargs), stop_token_ids).stops))


def find_turn_ends(renderer: Renderer, stop_token_ids: Iterable[int]) -> TurnEnds:
    tokenizer = renderer.tokenizer
    stops = {id: tokenizer.decode([id]) for id in stop_token_ids}
    if not tokenizer.chat_template:
        return TurnEnds(stops)
    added = {token: id for token, id in tokenizer.get_added_vocab().items() if token.strip()}

    def text(*messages: Message, to_continue: bool = False) -> str:
        with_tool = "tool_calls" in messages[0] and "tools" in str(tokenizer.chat_template)
        return render_probe(renderer.text, say("user", "a"), *messages, to_continue=to_continue, with_tool=with_tool)

    def learn(turn: Message, following: Message, candidates: dict[str, int]) -> str:
        if FIRST not in (last := text(turn)):
            return ""
        between = after(text(turn, following, to_continue=True), FIRST)
        token, suffix = _end(after(last, FIRST), between, [x for x in stops.values() if x], candidates)
        stops.update({candidates[token]: token} if token else {})
        return suffix

    after_answer = learn(say("assistant", FIRST), say("user", SECOND), added)
    # A token that closes each of several calls cannot end the turn.
    one, two = text(calling("a")), text(calling("a", "a"))
    once = {token: id for token, id in added.items() if token not in two or two.count(token) == one.count(token)}
    return TurnEnds(stops, after_answer, learn(calling(FIRST), result(SECOND), once))


def _end(last: str, between: str, stops: list[str], candidates: Iterable[str]) -> tuple[str, str]:
    """Return the token to stop at, if it is not a stop yet, and the text that a last turn lacks up to it.

    `last` follows the turn at the end of a conversation, and `between` follows it up to the next message.
    """
    always = last[: shared_start(last, between)]
    for closing in (always, last):
        if any(stop in closing for stop in stops):
            return "", ""
        if written := [token for token in candidates if token in closing]:
            return max(written, key=lambda token: closing.rindex(token) + len(token)), ""
    following = between[len(always) :]
    if always != last or not (found := [token for token in candidates if following.lstrip().startswith(token)]):
        return "", ""
    token = max(found, key=len)
    return token, following[: following.index(token) + len(token)]
