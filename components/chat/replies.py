"""The reasoning at the start of a sampled reply, found in its token ids.

gpt-oss and Gemma 4 mark their reasoning with special tokens, which decoding drops. It must therefore be taken apart
from the answer before then, and go into the message's own field, from which the template keeps or drops it.
"""

import re
from bisect import bisect_left
from collections.abc import Sequence
from typing import Any, NamedTuple

from pawl.components.rows.reasoning import MARKS, Marks

_OPENING_TOKENS = 16  # A tag that opens the reasoning for the model lies within this many of a prompt's last tokens.
_CHANNEL_MARKS = tuple(marks for marks in MARKS if marks.opener.startswith("<|channel>"))
_START, _BODY = "<|start|>", "<|message|>"
_MESSAGE = re.compile(r"<\|message\|>(.*?)(?:<\|end\|>|\Z)", re.DOTALL)


class Reasoning(NamedTuple):
    text: str = ""
    tokens: int = 0  # How many of the reply's ids come before the answer. Unclosed reasoning takes them all.


def reasoning_in(tokenizer: Any, prompt_ids: Sequence[int], ids: list[int], in_any_tags: bool) -> Reasoning:
    """Return the reasoning that special tokens mark or, with `in_any_tags`, that tags such as `<think>` mark too."""
    text = tokenizer.decode(ids)
    if _BODY in text and _BODY in tokenizer.get_added_vocab():
        return _in_channels(tokenizer, ids)
    prompt_end = tokenizer.decode(list(prompt_ids[-_OPENING_TOKENS:])).rstrip()
    for marks in MARKS if in_any_tags else _CHANNEL_MARKS:
        if prompt_end.endswith(marks.opener) or text.lstrip().startswith(marks.opener):
            return _between(marks, tokenizer, ids)
    return Reasoning()


def _between(marks: Marks, tokenizer: Any, ids: list[int]) -> Reasoning:
    count = bisect_left(range(len(ids)), True, key=lambda count: marks.closer in tokenizer.decode(ids[:count]))
    return Reasoning(tokenizer.decode(ids).partition(marks.closer)[0].lstrip().removeprefix(marks.opener), count)


def _in_channels(tokenizer: Any, ids: list[int]) -> Reasoning:
    """Split a reply of gpt-oss, which is several messages. All but the last are reasoning, as its template has it."""
    names = tokenizer.convert_ids_to_tokens(ids)
    body = max((index + 1 for index, name in enumerate(names) if name == _BODY), default=0)
    start = max((index for index, name in enumerate(names[:body]) if name == _START), default=0)
    header = tokenizer.decode(ids[start:body])
    # A call keeps its header, which names the tool.
    count = start if "to=" in header else len(ids) if "analysis" in header else body
    return Reasoning("\n".join(filter(None, _MESSAGE.findall(tokenizer.decode(ids[:count])))), count)
