"""Between an episode's messages and the engine's token ids. Faults are `ValueError`s."""

import json
import random
import string
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby

from pawl.components.data.messages import Conversation, Message, say, shared_start
from pawl.components.data.rendering import Renderer
from pawl.components.engines.base import Completion, Request
from pawl.components.episodes.exchange import Ask, LimitError, Reply, Turn
from pawl.components.episodes.splice import splice
from pawl.components.episodes.tool_calls import CallFormat
from pawl.components.episodes.toolbox import ToolCall
from pawl.components.images.messages import media_of, stored_messages
from pawl.components.rollout import RolloutSpec

_ID_LENGTH = 9  # Mistral's templates accept no other.


class Chat:
    def __init__(self, renderer: Renderer, ends: Collection[int], vocab_size: int) -> None:
        self._renderer, self._ends, self._vocab_size = renderer, frozenset(ends), vocab_size

    @cached_property
    def call_format(self) -> CallFormat:
        return CallFormat.of(self._renderer)

    def checked(self, ask: Ask) -> Ask:
        """With its messages as templates read them, or its prompt as ids."""
        if isinstance(ask.prompt, str):
            plain = Conversation([say("user", ask.prompt)], is_text=True)
            ask = replace(ask, prompt=self._renderer.token_ids(plain))
        if ask.prompt is not None:
            self.require_ids(ask.prompt, "prompt")
            return ask
        if ask.tools:
            _ = self.call_format
        messages = stored_messages(ask.messages, self._renderer.sight, allow_paths=not ask.is_remote)
        messages = list(map(_with_parsed_arguments, messages))
        try:  # They will be tokenised and stored.
            json.dumps(messages, ensure_ascii=False, sort_keys=True).encode()
        except (TypeError, ValueError) as error:
            raise ValueError(f"a message may hold only text and JSON values ({error})") from None
        return replace(ask, messages=messages)

    def require_ids(self, ids: object, name: str) -> None:
        if not isinstance(ids, list) or not ids or not all(type(x) is int and 0 <= x < self._vocab_size for x in ids):
            raise ValueError(f"{name} must hold at least one token, and only ids below {self._vocab_size}")

    def require_images(self, ids: Sequence[int], media: Sequence[str]) -> None:
        """Ids from a client must have the placeholders of just these images."""
        if sight := self._renderer.sight:
            runs = (len(list(run)) for token, run in groupby(ids) if token == sight.format.token_id)
            wanted = [x.length for x in map(sight.footprint, media) for _ in range(x.runs)]
            if [length for length in runs if length > 1] != wanted:
                raise ValueError(f"the ids do not have the placeholders of the {len(media)} images that came with them")

    def prompt_ids(self, ask: Ask, sampled: Sequence[int] = (), covered: int = 0) -> list[int]:
        """`sampled` stands for the first `covered` messages, of which the last is the assistant's."""
        if isinstance(ask.prompt, list):
            return ask.prompt
        if not sampled:
            return self._render(ask.messages, ask)
        # Two renderings that differ only in that turn show where it is, whatever the template does to the history.
        *earlier, last = ask.messages[:covered]
        outline = [x if x["role"] == "system" else _saying(x, "a") for x in earlier]
        full, other = (self._render([*outline, _saying(last, text), *ask.messages[covered:]], ask) for text in "ab")
        closing = (place + 1 for place in range(shared_start(full, other), len(full)) if full[place] in self._ends)
        return splice(sampled, full[: next(closing, 0)], full, self._ends)

    def request(self, ask: Ask, prompt_ids: list[int], seed: int, spec: RolloutSpec, cache: object = None) -> Request:
        room = spec.max_length - len(prompt_ids)
        if room < 1:
            raise LimitError(
                f"This model's maximum context length is {spec.max_length} tokens, and the prompt has "
                f"{len(prompt_ids)} (model.max_length)."
            )
        budget, stops = min(room, spec.max_new_tokens, ask.max_tokens or room), frozenset(spec.stop_token_ids)
        strings, media = spec.stop_strings + ask.stop, media_of(ask.messages)
        self.require_images(prompt_ids, media)
        return Request(
            tuple(prompt_ids), seed, budget, spec.sampling, stops, strings, may_continue=True, cache=cache, media=media
        )

    def reply(self, ask: Ask, request: Request, completion: Completion) -> Reply:
        ids = completion.token_ids.tolist()
        said = ids[:-1] if ids[-1] in self._ends else ids
        content, calls = self.decode(said, skip_special_tokens=True), list[ToolCall]()
        if ask.tools:
            parsed = self.call_format.parse(self.decode(said), ask.tools)
            if parsed.calls and not (ask.is_remote and any(call.error for call in parsed.calls)):
                content, calls = parsed.content, list(parsed.calls)
        for stop in ask.stop:  # OpenAI's API leaves it out. The ids keep it.
            content = content.partition(stop)[0]
        message, chooser = say("assistant", content), random.Random(request.seed)
        for call in calls:
            name = "".join(chooser.choices(string.ascii_letters + string.digits, k=_ID_LENGTH))
            function = {"name": call.name, "arguments": call.arguments}
            message.setdefault("tool_calls", []).append({"id": name, "type": "function", "function": function})
        turn = Turn(list(request.prompt_ids), ids, completion.logprobs.tolist())
        return Reply(ask.messages, message, calls, completion.finish_reason, turn)

    def decode(self, ids: list[int], skip_special_tokens: bool = False) -> str:
        return self._renderer.tokenizer.decode(ids, skip_special_tokens=skip_special_tokens)

    def _render(self, messages: list[Message], ask: Ask) -> list[int]:
        return self._renderer.token_ids(Conversation(messages, ask.tools or None), to_continue=True)


def _saying(message: Message, text: str) -> Message:
    """A stand-in with the same role. It makes at most one call, as some templates refuse more."""
    result = {name: x for name, x in message.items() if name in ("role", "name", "tool_call_id")} | {"content": text}
    for call in message.get("tool_calls", [])[:1]:
        function = {"name": call.get("function", call).get("name") or "unknown", "arguments": {"a": text}}
        result["tool_calls"] = [{"id": call.get("id"), "type": "function", "function": function}]
    return result


def _with_parsed_arguments(message: Message) -> Message:
    """OpenAI's API has a call's arguments as JSON text, and templates expect the object."""

    def parsed(call: Message) -> Message:
        function = call.get("function", call)
        try:
            return call | {"function": function | {"arguments": json.loads(function["arguments"])}}
        except (KeyError, TypeError, ValueError):
            return call

    return message | {"tool_calls": list(map(parsed, message["tool_calls"]))} if "tool_calls" in message else message
