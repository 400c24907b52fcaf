"""Small chat templates with the habits of well-known families, and a tokenizer that can spell all that they write."""

import re
from functools import cache
from typing import NamedTuple

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers


class Family(NamedTuple):
    template: str
    stops: tuple[str, ...]  # Where the family's chat models stop.
    one_call: bool = False  # It has no way to write two calls in one turn.
    mute_calls: bool = False  # It leaves out what is said beside a call.


_LAST_USER = (
    "{% set ns = namespace(user=-1) %}{% for m in messages %}{% if m.role == 'user' %}"
    "{% set ns.user = loop.index0 %}{% endif %}{% endfor %}"
)
_THOUGHT = (
    "{% set thought = m.reasoning_content or (m.content.split('</think>')[0].split('<think>')[-1] "
    "if '</think>' in m.content else '') %}{% set said = m.content.split('</think>')[-1] | trim %}"
)
_JSON_CALLS = (
    '{% for c in m.tool_calls %}<call>{"name": "{{ c.function.name }}", "arguments": '
    "{{ c.function.arguments | tojson }}}</call>{% endfor %}"
)
_KEYED_CALLS = (
    "{% for c in m.tool_calls %}<call>{{ c.function.name }}{% for k, v in c.function.arguments.items() %}"
    " {{ k }}={{ v }}{% endfor %}</call>{% endfor %}"
)


def _chatml(answer, prompt=""):
    return (
        _LAST_USER + "{% for t in tools or [] %}<|open|>tools {{ t | tojson }}<|shut|>{% endfor %}"
        "{% for m in messages %}{% if m.role in ['system', 'user'] %}<|open|>{{ m.role }}\n{{ m.content }}<|shut|>\n"
        "{% elif m.role == 'tool' %}<|open|>user\n<result>{{ m.content }}</result><|shut|>\n"
        "{% elif m.role == 'assistant' %}<|open|>assistant\n" + answer + "<|shut|>\n{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|open|>assistant\n" + prompt + "{% endif %}"
    )


_LATEST_THOUGHT = (
    _THOUGHT + "{% if loop.index0 > ns.user %}<think>\n{{ thought | trim }}\n</think>\n\n{% endif %}{{ said }}"
)
_NO_THOUGHT = "{% if enable_thinking is false %}<think>\n\n</think>\n\n"

FAMILIES = {
    # It skips roles that it does not know, has no place for reasoning, and applies `tojson` to arguments.
    "qwen2.5": Family(_chatml("{{ m.content }}" + _JSON_CALLS), ("<|shut|>",)),
    # Only the turns after the last question keep their reasoning.
    "qwen3": Family(_chatml(_LATEST_THOUGHT + _JSON_CALLS, _NO_THOUGHT + "{% endif %}"), ("<|shut|>",)),
    # The prompt opens the reasoning, and arguments must be an object.
    "qwen3.5": Family(
        _chatml(_LATEST_THOUGHT + _KEYED_CALLS, _NO_THOUGHT + "{% else %}<think>\n{% endif %}"), ("<|shut|>",)
    ),
    # The prompt opens the reasoning, and no turn keeps it.
    "r1": Family(_chatml(_THOUGHT + "{{ said }}" + _JSON_CALLS, "<think>\n"), ("<|shut|>",)),
    # It writes the date and its first token, trims, and calls a result's role `ipython`.
    "llama3": Family(
        "{{ bos_token }}<|head|>system<|body|>Today: {{ date_string or strftime_now('%d %b %Y') }}"
        "{% for t in tools or [] %}{{ t | tojson }}{% endfor %}<|turn_end|>{% for m in messages %}"
        "<|head|>{{ 'ipython' if m.role in ['tool', 'ipython'] else m.role }}<|body|>\n\n{% if m.tool_calls %}"
        "{{ raise_exception('one call at a time') if m.tool_calls | length > 1 }}"
        "{{ m.tool_calls[0].function | tojson }}<|message_end|>{% else %}"
        "{{ m.content | tojson if m.role == 'tool' else m.content | trim }}<|turn_end|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|head|>assistant<|body|>\n\n{% endif %}",
        ("<|turn_end|>", "<|message_end|>"),
        one_call=True,
        mute_calls=True,
    ),
    # The system message is written only with a question that is still open, and ids must have nine characters.
    "mistral": Family(
        _LAST_USER + "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}"
        "{{ '<|tools|>' ~ tools | tojson if tools and loop.index0 == ns.user }}<|ask|>"
        "{{ messages[0].content ~ '\n\n' if loop.last and messages[0].role == 'system' }}{{ m.content }}<|asked|>"
        "{% elif m.tool_calls %}<|calls|>{% for c in m.tool_calls %}"
        "{{ raise_exception('bad id') if c.id | length != 9 }}{{ c.function | tojson }}{{ c.id }}{% endfor %}</s>"
        "{% elif m.role == 'tool' %}{{ raise_exception('bad id') if m.tool_call_id | length != 9 }}"
        "<|result|>{{ m.content }} {{ m.tool_call_id }}"
        "{% elif m.role == 'assistant' %} {{ m.content | trim }}</s>{% endif %}{% endfor %}",
        ("</s>",),
        mute_calls=True,
    ),
    # A call, its result and the answer are one turn, and only a call keeps its reasoning.
    "gemma4": Family(
        _LAST_USER + "{{ bos_token }}{% for t in tools or [] %}<|tool|>{{ t.function.name }}{% endfor %}"
        "{% for m in messages %}{% set is_first = loop.first or messages[loop.index0 - 1].role != 'tool' %}"
        "{% if m.role == 'tool' %}{{ '<|response|>' if not is_first }}{{ m.content }}<|responded|>{% else %}"
        "{{ '<|turn|>' ~ ('model' if m.role == 'assistant' else m.role) ~ '\n' if is_first }}"
        "{% if m.reasoning and m.tool_calls and loop.index0 > ns.user %}"
        "<|channel>thought\n{{ m.reasoning }}\n<channel|>{% endif %}{{ m.content | trim }}"
        + _KEYED_CALLS
        + "{{ '<|response|>' if m.tool_calls else '<|turned|>\n' }}{% endif %}{% endfor %}"
        "{{ '<|turn|>model\n' if add_generation_prompt and messages[-1].role != 'tool' }}",
        ("<|turned|>", "<|response|>"),
    ),
    # No turn is closed: the model stops at the token that opens the next.
    "glm": Family(
        _LAST_USER + "<|begin|>{{ '<|system|>' ~ tools | tojson if tools }}{% for m in messages %}"
        "{% if m.role == 'assistant' %}" + _THOUGHT + "<|assistant|>\n"
        "<think>{{ thought | trim if loop.index0 > ns.user }}</think>{{ said }}" + _KEYED_CALLS + ""
        "{% elif m.role == 'tool' %}<|observation|>{{ m.content }}"
        "{% elif m.role in ['user', 'system'] %}{{ '<|user|>' if m.role == 'user' else '<|system|>' }}{{ m.content }}"
        "{% endif %}{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}",
        ("<|user|>", "<|observation|>"),
    ),
    # Reasoning is `thinking`, only the last answer ends on a stop token, and a second call is dropped in silence.
    "gpt-oss": Family(
        "<|start|>system<|message|>{{ strftime_now('%Y-%m-%d') }} {{ reasoning_effort or 'medium' }}"
        "{% for t in tools or [] %} {{ t.function.name }}{% endfor %}<|end|>{% for m in messages %}"
        "{% if m.role == 'assistant' %}{% set is_last = loop.last and not add_generation_prompt %}"
        "{% if m.thinking and is_last %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>"
        "{% endif %}<|start|>assistant{% if m.tool_calls %} to={{ m.tool_calls[0].function.name }}<|message|>"
        "{{ m.tool_calls[0].function.arguments | tojson }}<|call|>{% else %}<|channel|>final<|message|>"
        "{{ m.content }}{{ '<|return|>' if is_last else '<|end|>' }}{% endif %}"
        "{% elif m.role in ['user', 'tool'] or loop.first %}"
        "<|start|>{{ 'developer' if m.role == 'system' else m.role }}<|message|>{{ m.content }}<|end|>{% endif %}"
        "{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}",
        ("<|return|>", "<|call|>"),
        one_call=True,
        mute_calls=True,
    ),
}


@cache
def tokenizer_of(template):
    """Return a tokenizer of bytes that merges two line breaks, as real ones do. Its end token is `</s>`."""
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"]
    core = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, [("Ċ", "Ċ")]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<s>", "</s>", *sorted(set(re.findall(r"<\|\w+\|>", template)))])
    core.add_tokens(["<think>", "</think>", "<call>", "</call>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template
    )
