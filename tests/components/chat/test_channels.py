"""Replies of gpt-oss and Gemma 4, whose reasoning and tool calls are marked by special tokens."""

from types import SimpleNamespace

import numpy as np
import pytest

from pawl.components.chat.rendering import Renderer
from pawl.components.chat.stop_tokens import with_turn_ends
from pawl.components.engines.base import Completion
from pawl.components.episodes.chat import Chat
from pawl.components.episodes.turns import ToolCall, TurnRequest
from tests.components.chat_templates import tokenizer_of

_LAST = (
    "{% set last = namespace(user=-1, answer=-1) %}{% for m in messages %}{% if m.role == 'user' %}"
    "{% set last.user = loop.index0 %}{% elif m.role == 'assistant' and not m.tool_calls %}"
    "{% set last.answer = loop.index0 %}{% endif %}{% endfor %}"
)
# A call keeps its reasoning until an answer follows, and may not have both reasoning and content.
GPT_OSS = (
    _LAST + "<|start|>system<|message|>{% for t in tools or [] %}{{ t.function.name }}{% endfor %}<|end|>"
    "{% for m in messages %}{% if m.tool_calls %}{{ raise_exception('both') if m.content and m.thinking }}"
    "{% if m.thinking and loop.index0 > last.answer %}"
    "<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "<|start|>assistant to=functions.{{ m.tool_calls[0].function.name }}<|channel|>commentary json<|message|>"
    "{{ m.tool_calls[0].function.arguments | tojson }}<|call|>"
    "{% elif m.role == 'assistant' %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}"
    "{{ '<|return|>' if loop.last and not add_generation_prompt else '<|end|>' }}"
    "{% else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{{ '<|start|>assistant' if add_generation_prompt }}"
)
# A call, its result and the answer are one turn, in which a call keeps its reasoning until the next question.
GEMMA = (
    _LAST + "{% for t in tools or [] %}<|tool|>{{ t.function.name }}{% endfor %}{% for m in messages %}"
    "{% if m.role == 'tool' %}{{ m.content }}<tool_response|>{% else %}"
    "{{ '<|turn>' ~ m.role ~ '\n' if loop.first or messages[loop.index0 - 1].role != 'tool' }}"
    "{% if m.reasoning and m.tool_calls and loop.index0 > last.user %}<|channel>thought\n{{ m.reasoning }}\n<channel|>"
    "{% endif %}{% for c in m.tool_calls %}<|tool_call>call:{{ c.function.name }}{{ '{' }}"
    "{% for k, v in c.function.arguments | dictsort %}{{ k }}:{{ '<|\"|>' ~ v ~ '<|\"|>' if v is string else v }}"
    "{{ ',' if not loop.last }}{% endfor %}}<tool_call|>{% endfor %}"
    "{{ '<|tool_response>' if m.tool_calls else m.content ~ '<turn|>\n' }}{% endif %}{% endfor %}"
    "{{ '<|turn>assistant\n' if add_generation_prompt and messages[-1].role != 'tool' }}"
)
_SPECIAL = ["<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>', "<|constrain|>"]
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}]
QUESTION = {"role": "user", "content": "sum?"}
_ANALYSIS, _NEXT = "<|channel|>analysis<|message|>ponder<|end|>", "<|start|>assistant"
_THOUGHT = "<|channel>thought\nponder\n<channel|>"
ANSWERS = {GPT_OSS: f"{_ANALYSIS}{_NEXT}<|channel|>final<|message|>four<|return|>", GEMMA: f"{_THOUGHT}four<turn|>"}
CALLS = {
    GPT_OSS: f'{_ANALYSIS}{_NEXT}<|channel|>commentary to=functions.add <|constrain|>json<|message|>{{"a": 2}}<|call|>',
    GEMMA: f"{_THOUGHT}<|tool_call>call:add{{a:2}}<tool_call|><|tool_response>",
}
both = pytest.mark.parametrize("template", [GPT_OSS, GEMMA], ids=["gpt-oss", "gemma4"])


def chat_of(template):
    tokenizer = tokenizer_of(template)
    tokenizer.add_tokens([*_SPECIAL, "<|tool_response>", "<tool_response|>"], special_tokens=True)
    stops = ["<|return|>", "<|call|>"] if template == GPT_OSS else ["<turn|>", "<|tool_response>"]
    ends = with_turn_ends(tokenizer, {}, tokenizer.convert_tokens_to_ids(stops))
    return Chat(Renderer(tokenizer, {}), ends, len(tokenizer))


def replied(template, text):
    """Return the chat, and its reading of `text` as the reply to the question."""
    chat, request = chat_of(template), TurnRequest([QUESTION], TOOLS)
    ids = np.array(tokenizer_of(template).encode(text, add_special_tokens=False))
    completion = Completion(ids, np.zeros(len(ids)), np.zeros(len(ids)), "stop")
    return chat, chat.reply(request, SimpleNamespace(prompt_ids=chat.prompt_ids(request), seed=0), completion)


@both
def test_an_answer_loses_its_reasoning_once_another_question_follows(template):
    chat, reply = replied(template, ANSWERS[template])
    assert (reply.message["content"], reply.message["reasoning_content"].strip()) == ("four", "ponder")
    following = chat.checked(TurnRequest([QUESTION, reply.message, QUESTION], TOOLS))
    assert chat.rewrites_history(following, 2)
    text = chat.decode(chat.prompt_ids(following))
    assert "four" in text and "ponder" not in text


@both
def test_a_call_is_read_and_its_sampled_ids_go_on_with_the_result(template):
    chat, reply = replied(template, CALLS[template])
    assert (reply.calls, reply.message["content"]) == ([ToolCall("add", {"a": 2})], "")
    result = {"role": "tool", "content": "4", "name": "add", "tool_call_id": reply.message["tool_calls"][0]["id"]}
    following = chat.checked(TurnRequest([QUESTION, reply.message, result], TOOLS))
    assert not chat.rewrites_history(following, 2)
    sampled = reply.turn.prompt_ids + reply.turn.token_ids
    rest = "4<tool_response|>" if template == GEMMA else "<|start|>tool<|message|>4<|end|><|start|>assistant"
    assert chat.decode(chat.prompt_ids(following, sampled, 2)) == chat.decode(sampled) + rest


@pytest.mark.parametrize(
    ("template", "text"),
    [
        (GPT_OSS, '<|channel|>analysis<|message|>I could write to=functions.add {"a": 2}'),
        (GEMMA, "<|channel>thought\nI could write <|tool_call>call:add{a:2}<tool_call|>"),
    ],
    ids=["gpt-oss", "gemma4"],
)
def test_unfinished_reasoning_is_neither_an_answer_nor_a_call(template, text):
    _, reply = replied(template, text)
    assert (reply.calls, reply.message["content"]) == ([], "") and "I could" in reply.message["reasoning_content"]


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ("{}", {}),
        ("{a:[1,-2.5,true],b:{c:null, d e:'x'}}", {"a": [1, -2.5, True], "b": {"c": None, "d e": "x"}}),
        ("{a:'  {b:1,c:\"2\"}\n<tool_call|>\\'}", {"a": '  {b:1,c:"2"}\n<tool_call|>\\'}),
        ("{a:'x}", None),
        ("{a:x}", None),
        ("{a:1", None),
    ],
)
def test_gemmas_arguments_are_read_exactly_and_a_malformed_call_spares_the_next(written, arguments):
    first = written.replace("'", '<|"|>')
    _, reply = replied(GEMMA, f"<|tool_call>call:add{first}<tool_call|><|tool_call>call:add{{a:1}}<tool_call|>")
    assert [(x.name, None if x.error else x.arguments) for x in reply.calls] == [("add", arguments), ("add", {"a": 1})]


def test_a_call_of_gpt_oss_with_broken_json_is_an_error_for_the_model():
    (call,) = replied(GPT_OSS, ' to=functions.add<|channel|>commentary json<|message|>{"a": }<|call|>')[1].calls
    assert call.name == "add" and "invalid JSON" in call.error
