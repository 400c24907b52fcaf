"""The separation of a reply's answer from the reasoning before it."""

import re

# What models write around their reasoning: Qwen, DeepSeek and GLM; Mistral; Gemma 4; Seed; Kimi; Cohere; OpenThoughts.
_PAIRS = {
    "<think>": "</think>",
    "[THINK]": "[/THINK]",
    "<|channel>": "<channel|>",
    "<seed:think>": "</seed:think>",
    "◁think▷": "◁/think▷",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|begin_of_thought|>": "<|end_of_thought|>",
}
# gpt-oss writes to channels, and only the final one holds the answer.
_CHANNEL, _FINAL = "<|channel|>", r"<\|channel\|>\s*final\b(?:[^<]|<\|constrain\|>)*<\|message\|>"
_OPENING = re.compile("|".join(map(re.escape, [*_PAIRS, _CHANNEL])))
_CLOSING = re.compile("|".join([*map(re.escape, _PAIRS.values()), _FINAL]))
# These are also ordinary XML, so they mark reasoning only where a reply begins with them.
_WORD_TAG = re.compile(r"<(thinking|thought|reasoning)>")
_END_OF_TURN = re.compile(r"(?:<\|(?:return|end)\|>|<turn\|>)\s*\Z")

MARKERS = frozenset([*_PAIRS, *_PAIRS.values(), _CHANNEL, "<|message|>", "<|constrain|>"])


def answer_part(reply: str, prefix: str = "") -> str:
    """Return what follows the reply's reasoning, which is nothing if that reasoning never closed.

    `reply` must include the markers that are special tokens. `prefix` is the `open_reasoning` of its prompt.
    """
    text = _CLOSING.split(prefix + reply)[-1]
    if _OPENING.search(text):
        return ""
    if tag := _WORD_TAG.match(text.lstrip()):
        text = text.partition(f"</{tag[1]}>")[2]
    return _END_OF_TURN.sub("", text)


def open_reasoning(prompt_end: str) -> str:
    """Return the reasoning that a prompt has begun for the model, from its marker on, or else an empty string.

    `prompt_end` is what follows the last marker of a turn. A marker within a sentence is only being talked about.
    """
    text = _CLOSING.split(prompt_end)[-1]
    for found in reversed(list(re.finditer(f"{_OPENING.pattern}|{_WORD_TAG.pattern}", text))):
        line, rest = text[: found.start()].rpartition("\n")[2], text[found.end() :]
        is_closed = found[1] and f"</{found[1]}>" in rest
        if not is_closed and (line.strip() in ("", "assistant", "model") or not rest.strip()):
            return text[found.start() :]
    return ""
