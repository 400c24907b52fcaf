"""Converts between an episode's messages and the engine's token ids."""

import json
import random
import string
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby

from pawl.components.chat.answers import has_in_order
from pawl.components.chat.completeness import Completeness
from pawl.components.chat.rendering import Renderer
from pawl.components.chat.replies import reasoning_in
from pawl.components.engines.base import Completion, Request
from pawl.components.episodes.tool_calls import CallFormat
from pawl.components.episodes.turns import LimitError, ToolCall, Turn, TurnRequest, TurnResponse
from pawl.components.errors import RowError
from pawl.components.images.messages import media_of, stored_messages
from pawl.components.records import RolloutSpec
from pawl.components.rows.messages import SYSTEM_ROLES, Conversation, Message, say, shared_start
from pawl.components.rows.reasoning import split_reasoning
from pawl.components.rows.tool_calls import parsed_arguments, read_tools, with_arguments

_ID_LENGTH = 9  # Mistral's templates accept no other length for a call's id.


class Chat:
    """Renders turn requests and parses replies. `ends` are the token ids that close a turn."""

    def __init__(self, renderer: Renderer, ends: Collection[int], vocab_size: int) -> None:
        self._renderer, self._ends, self._vocab_size = renderer, frozenset(ends), vocab_size
        self._completeness = Completeness(renderer)

    @cached_property
    def call_format(self) -> CallFormat:
        return CallFormat.of(self._renderer)

    def checked(self, request: TurnRequest) -> TurnRequest:
        """Validate a request, and return it with its messages as templates read them, or its prompt as ids."""
        if isinstance(request.prompt, str):
            plain = Conversation([say("user", request.prompt)], is_text=True)
            request = replace(request, prompt=self._renderer.token_ids(plain))
        if request.prompt is not None:
            self.require_ids(request.prompt, "prompt")
            return request
        if request.tools:
            _ = self.call_format  # Raises if the model cannot be given tools.
        messages = stored_messages(request.messages, self._renderer.image_inputs, allow_paths=not request.is_remote)
        messages = list(map(_with_parsed_arguments, messages))
        try:  # They will be tokenised and stored.
            json.dumps(messages, ensure_ascii=False, sort_keys=True).encode()
        except (TypeError, ValueError) as error:
            raise RowError(f"a message may hold only text and JSON values ({error})") from None
        return replace(request, messages=messages, tools=read_tools(request.tools, "tools"))

    def require_ids(self, ids: object, name: str) -> None:
        if not isinstance(ids, list) or not ids or not all(type(x) is int and 0 <= x < self._vocab_size for x in ids):
            raise RowError(f"{name} must hold at least one token, and only ids below {self._vocab_size}")

    def require_images(self, ids: Sequence[int], media: Sequence[str]) -> None:
        """Check that ids, which may come from a client, have the placeholders of exactly these images."""
        if image_inputs := self._renderer.image_inputs:
            runs = (len(list(run)) for token, run in groupby(ids) if token == image_inputs.format.token_id)
            wanted = [x.length for x in map(image_inputs.footprint, media) for _ in range(x.runs)]
            if [length for length in runs if length > 1] != wanted:
                raise RowError(f"the ids do not have the placeholders of the {len(media)} images that came with them")

    def prompt_ids(self, request: TurnRequest, sampled: Sequence[int] = (), covered: int = 0) -> list[int]:
        """Return the prompt's ids. `sampled` replaces the first `covered` messages, which end with the assistant's."""
        if isinstance(request.prompt, list):
            return request.prompt
        if not sampled:
            return self._render(request.messages, request, unchecked=0)
        try:
            return self._continued(request, sampled, covered, max_calls=None)
        except ValueError:  # A model may make several calls at once though its template refuses to write them.
            return self._continued(request, sampled, covered, max_calls=1)

    def rewrites_history(self, request: TurnRequest, covered: int) -> bool:
        """Return whether the template changes the first `covered` messages once more follow, as by dropping reasoning.

        The next turn must then be sampled from the template's own text, since a served model is prompted with that.
        """
        whole = _conversation(request.messages, request)
        try:
            before, now = (self._renderer.text(x, to_continue=True) for x in (whole.before(covered - 1), whole))
        except ValueError:  # The template cannot write what the model said, so only the sampled ids can stand for it.
            return False
        reasoning, _ = split_reasoning(request.messages[covered - 1])
        return not now.startswith(before) or not has_in_order(now[len(before) :], reasoning)

    def _continued(
        self, request: TurnRequest, sampled: Sequence[int], covered: int, max_calls: int | None
    ) -> list[int]:
        """Return the sampled ids, followed by the template's ids for the later messages.

        Two renderings that differ only in the sampled turn show where that turn is, however the history is rewritten.
        """
        *earlier, last = request.messages[:covered]
        outline = [x if x["role"] in SYSTEM_ROLES else _stand_in(x, "a", max_calls) for x in earlier]
        first, second = ([*outline, _stand_in(last, text, max_calls)] for text in "ab")
        full = self._render([*first, *request.messages[covered:]], request, unchecked=covered)
        other = self._render([*second, *request.messages[covered:]], request)
        for index in range(shared_start(full, other), len(full)):
            if full[index] in self._ends:
                return splice(sampled, full[: index + 1], full, self._ends)
        # The template ends an earlier answer on no stop token, as gpt-oss's does. The model's own end replaces it.
        rest = _common_suffix(full, other)
        if "tool_calls" in last:  # The model has written what closes the call.
            alone = (self._renderer.token_ids(_conversation(x, request)) for x in (first, second))
            rest = rest[shared_start(_common_suffix(*alone), rest) :]
        has_both = sampled[-1] in self._ends and rest and rest[0] in self._renderer.tokenizer.added_tokens_decoder
        return [*sampled, *rest[bool(has_both) :]]

    def engine_request(
        self, request: TurnRequest, prompt_ids: list[int], seed: int, spec: RolloutSpec, cache: object = None
    ) -> Request:
        room = spec.max_length - len(prompt_ids)
        if room < 1:
            raise LimitError(
                f"This model's maximum context length is {spec.max_length} tokens, and the prompt has "
                f"{len(prompt_ids)} (model.max_length)."
            )
        budget, stops = min(room, spec.max_new_tokens, request.max_tokens or room), frozenset(spec.stop_token_ids)
        strings, media = spec.stop_strings + request.stop, media_of(request.messages)
        self.require_images(prompt_ids, media)
        generation = Request(tuple(prompt_ids), seed, budget, spec.sampling, stops, strings, may_continue=True)
        return replace(generation, cache=cache, media=media, records_routes=spec.records_routes)

    def reply(self, request: TurnRequest, generation: Request, completion: Completion) -> TurnResponse:
        ids = completion.token_ids.tolist()
        content_ids = ids[:-1] if ids[-1] in self._ends else ids
        tokenizer, prompt_ids = self._renderer.tokenizer, generation.prompt_ids
        reasoning, start = reasoning_in(tokenizer, prompt_ids, content_ids, request.separates_reasoning)
        content, calls = self.decode(content_ids[start:], skip_special_tokens=True), list[ToolCall]()
        if request.tools:
            call_format = replace(self.call_format, open_tag="") if request.separates_reasoning else self.call_format
            parsed = call_format.parse(self.decode(content_ids[start:]), request.tools)
            if parsed.calls and not (request.is_remote and any(call.error for call in parsed.calls)):
                content, calls = parsed.content, list(parsed.calls)
        for stop in request.stop:  # OpenAI's API leaves the stop string out. The ids keep it.
            content = content.partition(stop)[0]
        message, chooser = say("assistant", content), random.Random(generation.seed)
        if reasoning:
            message["reasoning_content"] = reasoning
        for call in calls:
            name = "".join(chooser.choices(string.ascii_letters + string.digits, k=_ID_LENGTH))
            function = {"name": call.name, "arguments": call.arguments}
            message.setdefault("tool_calls", []).append({"id": name, "type": "function", "function": function})
        turn = Turn(list(generation.prompt_ids), ids, completion.logprobs.tolist())
        return TurnResponse(request.messages, message, calls, completion.finish_reason, turn)

    def decode(self, ids: list[int], skip_special_tokens: bool = False) -> str:
        return self._renderer.tokenizer.decode(ids, skip_special_tokens=skip_special_tokens)

    def _render(self, messages: list[Message], request: TurnRequest, unchecked: int | None = None) -> list[int]:
        """Return the messages' ids. Raises if the template leaves out any message from the index `unchecked` on."""
        given = len(messages) if request.prefill else 0
        conversation = _conversation(messages, request)._replace(given=given, prefill=request.prefill)
        if unchecked is not None:
            self._completeness.require(conversation._replace(prefill=""), True, unchecked)
        return self._renderer.token_ids(conversation, to_continue=True)


def carried_prefix(messages: Sequence[Message]) -> tuple[list[int], int]:
    """Return the ids that the last assistant's message to have any carries, and how many messages they stand for."""
    for number in range(len(messages), 0, -1):
        parts = [messages[number - 1].get(f"{name}_token_ids") for name in ("prompt", "generation")]
        if messages[number - 1]["role"] == "assistant" and all(parts):
            if not isinstance(parts[0], list) or not isinstance(parts[1], list):
                raise RowError("prompt_token_ids and generation_token_ids must be lists")
            return [*parts[0], *parts[1]], number
    return [], 0


def _conversation(messages: list[Message], request: TurnRequest) -> Conversation:
    return Conversation(messages, request.tools or None, template_kwargs=request.template_kwargs)


def _common_suffix(first: list[int], second: list[int]) -> list[int]:
    return first[len(first) - shared_start(first[::-1], second[::-1]) :]


def _stand_in(message: Message, text: str, max_calls: int | None) -> Message:
    """Return a dummy message of the same role. It has no text beside a call, which Gemma 4 writes after the result."""
    calls = message.get("tool_calls", [])[:max_calls]
    result = {name: x for name, x in message.items() if name in ("role", "name", "tool_call_id")}
    result["content"] = "" if calls else text
    for call in calls:
        function = {"name": call["function"]["name"] or "unknown", "arguments": {"a": text}}
        result.setdefault("tool_calls", []).append({"id": call.get("id"), "type": "function", "function": function})
    return result


def _with_parsed_arguments(message: Message) -> Message:
    """Parse the calls' arguments, which OpenAI's API has as JSON text, as servers do before they render them."""
    calls = [with_arguments(call, parsed_arguments(call["function"])) for call in message.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message


def splice(
    model_prefix: Sequence[int], template_prefix: Sequence[int], template_full: Sequence[int], ends: Collection[int]
) -> list[int]:
    """Return the model's ids, followed by what the template has after the model's last turn.

    The sampled ids are kept, since rendering the turn again might change them.
    `ends` are the ids that close a turn. A turn that was cut off gets the template's, and any other keeps the model's.
    """
    if not model_prefix:
        return list(template_full)
    closed = sum(token in ends for token in template_prefix)
    indices = [index for index, token in enumerate(template_full) if token in ends]
    if not 0 < closed <= len(indices):
        raise RowError("the chat template does not close the assistant's turn with an end token of the model")
    return [*model_prefix, *template_full[indices[closed - 1] + (model_prefix[-1] in ends) :]]
