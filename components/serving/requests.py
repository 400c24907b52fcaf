"""Validates the bodies of OpenAI's requests. A bad body raises `RowError`, which the server answers with status 400."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, Self

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, ValidationError

from pawl.components.episodes.chat import carried_prefix
from pawl.components.episodes.turns import TurnRequest
from pawl.components.errors import RowError
from pawl.components.records import RolloutSpec
from pawl.components.rows.messages import Message, is_flagged, read_messages
from pawl.components.rows.reasoning import stated_reasoning

Body = Mapping[str, Any]
_MAX_CHOICES = 128
_GREEDY_BELOW = 1e-5  # Logits that are divided by less may overflow.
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
    "chat_template": (),
    "echo": (False,),
    "suffix": ("",),
    "best_of": (1,),
    "mm_processor_kwargs": ({},),
}
_EmptyIsUnset = BeforeValidator(lambda value: value or None)
_Stop = Annotated[str | list[Annotated[str, Field(min_length=1)]] | None, _EmptyIsUnset]
_LIMIT_NAMES = AliasChoices("max_completion_tokens", "max_tokens")


class _Fields(BaseModel, strict=True):
    """Some fields of a body, in which null counts as unset. A field's description ends its error message."""

    @classmethod
    def read(cls, body: Body) -> Self:
        try:
            return cls.model_validate({name: value for name, value in body.items() if value is not None})
        except ValidationError as error:
            name = str(error.errors()[0]["loc"][0])
            field = cls.model_fields["max_tokens" if name in _LIMIT_NAMES.choices else name]
            raise RowError(f"{name} must be {field.description}") from None


class Choices(_Fields):
    n: int = Field(1, ge=1, le=_MAX_CHOICES, description=f"a whole number from 1 to {_MAX_CHOICES}")


class _Limits(_Fields):
    stop: _Stop = Field(None, description="text, or a list of texts")
    max_tokens: int | None = Field(None, ge=1, validation_alias=_LIMIT_NAMES, description="a whole number from 1 up")


class _Sampling(_Fields):
    temperature: float | None = Field(None, ge=0, allow_inf_nan=False, description="a number from 0 up")
    top_p: float | None = Field(None, gt=0, le=1, description="a number above 0 and at most 1")
    top_k: int | None = Field(None, ge=-1, description="a whole number, or -1 for no limit")


class _Completion(_Fields):
    prompt: str | list[Any] = Field(description="one text, or one list of token ids")


class _Tool(_Fields):
    function: dict[str, Any]


class _Chat(_Fields):
    tools: list[_Tool] = Field(description='a list of objects that each have a "function"')
    messages: list[Any] = Field(description="a list")
    chat_template_kwargs: Annotated[dict[str, Any] | None, _EmptyIsUnset] = Field(None, description="an object")


def read_turn_request(body: Body, is_chat: bool) -> TurnRequest:
    """Return the turn that the body of a completion or a chat completion asks for."""
    for name, harmless in _UNSUPPORTED.items():
        if body.get(name) not in (None, *harmless):
            raise RowError(f"{name} is not supported: the policy samples only as it is trained")
    limits = _Limits.read(body)
    stop = (limits.stop,) if isinstance(limits.stop, str) else tuple(limits.stop or ())
    request = TurnRequest(max_tokens=limits.max_tokens, stop=stop, is_remote=True)
    if not is_chat:
        prompt = _Completion.read(body).prompt
        if len(prompt) == 1 and isinstance(prompt[0], str | list):  # A batch of one prompt.
            prompt = prompt[0]
        return replace(request, prompt=prompt)
    # The tools are passed on as they were sent, since the order of their keys shows in the prompt.
    tools = [] if body.get("tool_choice") == "none" else body.get("tools") or []
    chat = _Chat.read({**body, "tools": tools})
    template_kwargs = {name: body[name] for name in ("reasoning_effort", "documents") if body.get(name)}
    template_kwargs |= chat.chat_template_kwargs or {}
    messages, prefill = _split_prefill(body)
    request = replace(request, separates_reasoning=bool(body.get("separate_reasoning")))
    return replace(request, messages=messages, tools=tools, template_kwargs=template_kwargs or None, prefill=prefill)


def _split_prefill(body: Body) -> tuple[list[Any], str]:
    """Return the complete messages, and the text of a last message that the policy is asked to continue."""
    messages = body["messages"]
    is_last_flagged = messages and isinstance(messages[-1], dict) and is_flagged(messages[-1])
    if not body.get("continue_final_message") and not is_last_flagged:
        if body.get("add_generation_prompt") is False:
            raise RowError("add_generation_prompt may be false only with continue_final_message")
        return messages, ""
    last = read_messages(messages[-1:], "messages")[-1]
    if last["role"] != "assistant" or "tool_calls" in last or "images" in last or stated_reasoning(last):
        raise RowError("the message to continue must be the assistant's, and have only text as its content")
    return messages[:-1], last["content"]


def matching_spec(body: Body, specs: Sequence[RolloutSpec]) -> RolloutSpec:
    """Return the spec with the body's sampling settings. Logprobs of another distribution would mislead a trainer."""
    if body.get("top_k") not in (None, -1):
        raise RowError("top_k must be unset or -1; the recipe's applies")
    for spec in specs:
        if all(body.get(name) in (None, getattr(spec.sampling, name)) for name in ("temperature", "top_p")):
            return spec
    known = " or ".join(f"{spec.sampling.temperature:g} and {spec.sampling.top_p:g}" for spec in specs)
    raise RowError(f"temperature and top_p must be those of training or of validation: {known}")


def requested_spec(body: Body, specs: Sequence[RolloutSpec]) -> RolloutSpec:
    """Return the first spec with whatever sampling settings the body gives, for a model that is not being trained."""
    given = _Sampling.read(body).model_dump(exclude_none=True)
    sampling = replace(specs[0].sampling, **given)
    if sampling.temperature < _GREEDY_BELOW:
        sampling = replace(sampling, temperature=0.0, top_k=None, top_p=1.0)
    return replace(specs[0], sampling=replace(sampling, top_k=None) if given.get("top_k") in (-1, 0) else sampling)


def require_banned(body: Body, banned_tokens: Sequence[str]) -> None:
    """Check that the words that a body bans are those that the recipe bans anyway."""
    words = body.get("bad_words") or []
    if not isinstance(words, list) or any(word not in banned_tokens for word in words):
        raise RowError("bad_words may hold only the recipe's rollout.banned_tokens")


def sampled_prefix(body: Body, messages: Sequence[Message]) -> tuple[Any, int]:
    """Return the ids that the client sent for the conversation's start, and the number of messages that they cover."""
    turns = [number for number, message in enumerate(messages, 1) if message["role"] == "assistant"]
    if required := body.get("required_prefix_token_ids"):
        if not turns:
            raise RowError("required_prefix_token_ids needs an assistant's message, which it stands for")
        return required, turns[-1]
    return carried_prefix(messages)
