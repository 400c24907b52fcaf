"""Writes the policy's replies as OpenAI's API does, with the token ids that NeMo Gym reads."""

import json
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from pawl.components.episodes.turns import TurnResponse
from pawl.components.serving.requests import Body

Json = dict[str, Any]
Decode = Callable[[list[int]], str]


def completion_body(body: Body, replies: Sequence[TurnResponse], model: str, decode: Decode, is_chat: bool) -> Json:
    def spell(token: int) -> str:
        return f"token_id:{token}" if body.get("return_tokens_as_token_ids") else decode([token])

    choices = [
        {"index": index, "finish_reason": reply.finish_reason, "logprobs": None}
        | (_chat_choice if is_chat else _text_choice)(body, reply, spell)
        | ({"token_ids": reply.turn.token_ids} if body.get("return_token_ids") else {})
        for index, reply in enumerate(replies)
    ]
    prompt, generated = replies[0].turn.prompt_ids, sum(len(reply.turn.token_ids) for reply in replies)
    usage = {"prompt_tokens": len(prompt), "completion_tokens": generated, "total_tokens": len(prompt) + generated}
    return {
        "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}",
        "object": "chat.completion" if is_chat else "text_completion",
        "created": int(time.time()),
        "model": model,
        "choices": choices,
        "usage": usage,
    } | ({"prompt_token_ids": prompt} if body.get("return_token_ids") else {})


def as_events(whole: Json, with_usage: bool) -> Iterator[str]:
    """Yield a finished response as server-sent events, with each choice in one chunk."""
    head = {name: whole[name] for name in ("id", "object", "created", "model")}
    if whole["object"] == "chat.completion":
        head["object"] = "chat.completion.chunk"
    chunks = [head | {"choices": [_as_delta(choice)]} for choice in whole["choices"]]
    if with_usage:
        chunks.append(head | {"choices": [], "usage": whole["usage"]})
    for chunk in chunks:
        yield f"data: {json.dumps(chunk)}\n\n"
    yield "data: [DONE]\n\n"


def _as_delta(choice: Json) -> Json:
    if "message" not in choice:
        return choice
    delta = dict(choice["message"])
    if "tool_calls" in delta:
        delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(delta["tool_calls"])]
    return {name: value for name, value in choice.items() if name != "message"} | {"delta": delta}


def _chat_choice(body: Body, reply: TurnResponse, spell: Callable[[int], str]) -> Json:
    turn, message = reply.turn, dict(reply.message)
    choice: Json = {"message": message}
    if reply.calls:
        choice["finish_reason"], message["content"] = "tool_calls", message["content"] or None
        message["tool_calls"] = [
            call | {"function": {"name": parsed.name, "arguments": json.dumps(parsed.arguments, ensure_ascii=False)}}
            for call, parsed in zip(message["tool_calls"], reply.calls, strict=True)
        ]
    if body.get("logprobs"):
        pairs = zip(turn.token_ids, turn.logprobs, strict=True)
        choice["logprobs"] = {
            "content": [{"token": spell(id), "logprob": x, "bytes": None, "top_logprobs": []} for id, x in pairs]
        }
        if body.get("return_tokens_as_token_ids"):
            message["prompt_token_ids"], message["generation_token_ids"], message["generation_log_probs"] = turn
    return choice


def _text_choice(body: Body, reply: TurnResponse, spell: Callable[[int], str]) -> Json:
    choice: Json = {"text": reply.message["content"]}
    if body.get("logprobs") is not None:
        choice["logprobs"] = {"tokens": list(map(spell, reply.turn.token_ids)), "token_logprobs": reply.turn.logprobs}
    return choice
