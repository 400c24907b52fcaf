"""Reading the bodies of OpenAI's requests. Faults are `ValueError`s."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from pawl.components.episodes.exchange import Ask
from pawl.components.rollout import RolloutSpec

Body = Mapping[str, Any]
MAX_CHOICES = 128
# These would change the distribution or the answer's form. Each may still be given as one of the values that do not.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "min_p": (0,),
    "logit_bias": ({},),
    "response_format": ({"type": "text"},),
    "tool_choice": ("auto", "none"),
    "functions": ([],),
    "echo": (False,),
    "suffix": ("",),
    "best_of": (1,),
}


def read_ask(body: Body, is_chat: bool) -> Ask:
    for name, harmless in _UNSUPPORTED.items():
        if body.get(name) not in (None, *harmless):
            raise ValueError(f"{name} is not supported: the policy samples only as it is trained")
    stop = body.get("stop") or []
    stop = [stop] if isinstance(stop, str) else stop
    if not isinstance(stop, list) or not all(isinstance(text, str) and text for text in stop):
        raise ValueError("stop must be text, or a list of texts")
    limit = count(body, "max_completion_tokens") or count(body, "max_tokens")
    ask = Ask(max_tokens=limit, stop=tuple(stop), is_remote=True)
    if not is_chat:
        prompt = body.get("prompt")
        if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
            (prompt,) = prompt
        if not isinstance(prompt, str | list):
            raise ValueError("prompt must be one text, or one list of token ids")
        return replace(ask, prompt=prompt)
    tools = (body.get("tool_choice") != "none" and body.get("tools")) or []
    if not isinstance(tools, list) or not all(
        isinstance(x, dict) and isinstance(x.get("function"), dict) for x in tools
    ):
        raise ValueError('tools must be a list of objects that each have a "function"')
    if not isinstance(body.get("messages"), list):
        raise ValueError("messages must be a list")
    return replace(ask, messages=body["messages"], tools=tools)


def count(body: Body, name: str, most: int | None = None) -> int | None:
    value = body.get(name)
    if value is not None and (type(value) is not int or not 1 <= value <= (most or value)):
        raise ValueError(f"{name} must be a whole number from 1 {f'to {most}' if most else 'up'}")
    return value


def matching_spec(body: Body, specs: Sequence[RolloutSpec]) -> RolloutSpec:
    """Logprobs from any other distribution would mislead whoever trains on them."""
    if body.get("top_k") not in (None, -1):
        raise ValueError("top_k must be unset or -1; the recipe's applies")
    for spec in specs:
        if all(body.get(name) in (None, getattr(spec.sampling, name)) for name in ("temperature", "top_p")):
            return spec
    known = " or ".join(f"{spec.sampling.temperature:g} and {spec.sampling.top_p:g}" for spec in specs)
    raise ValueError(f"temperature and top_p must be those of training or of validation: {known}")


def sampled_prefix(body: Body, messages: Sequence[Mapping[str, Any]]) -> tuple[Any, int]:
    """The ids that the client has of the conversation's start, and for how many of the messages they stand."""
    turns = [number for number, message in enumerate(messages, 1) if message["role"] == "assistant"]
    if required := body.get("required_prefix_token_ids"):
        if not turns:
            raise ValueError("required_prefix_token_ids needs an assistant's message, which it stands for")
        return required, turns[-1]
    for number in reversed(turns):
        parts = [messages[number - 1].get(f"{name}_token_ids") for name in ("prompt", "generation")]
        if all(parts):
            if not isinstance(parts[0], list) or not isinstance(parts[1], list):
                raise ValueError("prompt_token_ids and generation_token_ids must be lists")
            return [*parts[0], *parts[1]], number
    return [], 0
