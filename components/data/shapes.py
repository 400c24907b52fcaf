"""Reading the usual shapes of rows as prompts, demonstrations and pairs. Faults are `ValueError`s."""

import math
from decimal import Decimal
from typing import Any

from pawl.components.data import columns as names
from pawl.components.data.columns import Columns, find, matches, nested, optional, plain_name
from pawl.components.data.messages import (
    IMAGE_MARK,
    Conversation,
    Message,
    from_json_text,
    read_messages,
    say,
    shared_start,
)
from pawl.components.recipe.data import RowSettings
from pawl.components.records import Row

_GYM = "responses_create_params"
_VERL_ANSWER = "reward_model.ground_truth"


def has_prompt(row: Row, columns: Columns) -> bool:
    if columns.prompt_key:
        return bool(matches(row, (plain_name(columns.prompt_key),))) or nested(row, columns.prompt_key) is not None
    return _GYM in row or optional(row, names.PROMPT) is not None


def read_prompt(row: Row, columns: Columns) -> Conversation:
    """What the model continues. A final assistant turn is the answer, and is left out."""
    messages = _without_answer(_prompt_messages(row, columns.prompt_key))
    return _conversation(row, messages, [])


def read_answer(row: Row, columns: Columns) -> str:
    """The result that a grader compares with."""
    given, wanted = columns.answer_key, names.RESULT
    if not given and optional(row, wanted) is None:
        if nested(row, _VERL_ANSWER) is not None:
            given = _VERL_ANSWER
        elif optional(row, names.WORKING) is not None:
            wanted = names.WORKING
        elif has_prompt(row, columns):
            last = _prompt_messages(row, columns.prompt_key)[-1]
            if last["role"] == "assistant" and last["content"].strip():
                return last["content"]
    key, value = find(row, given, wanted, "answer")
    text = _number_as_text(value)
    if not isinstance(text, str) or not text.strip():
        raise ValueError(f"{key!r} must be a number or text that is not empty, not {value!r:.60}")
    return text


def read_demonstration(row: Row, columns: Columns) -> Conversation:
    has_answer = bool(columns.answer_key) or optional(row, names.COMPLETION) is not None
    prompt_key = columns.prompt_key
    if not has_answer and not prompt_key:
        if len(whole := matches(row, names.CONVERSATION)) == 1 and row[whole[0]] is not None:
            prompt_key = whole[0]  # A `prompt` beside it has no answer, so there is only this reading.
        elif not has_prompt(row, columns) and isinstance(text := optional(row, ("text",)), str):
            return _with_answers(Conversation([say("user", ""), say("assistant", text)], given=1, is_text=True))
    messages = _prompt_messages(row, prompt_key)
    ends_on_answer = messages[-1]["role"] == "assistant"
    if ends_on_answer and not columns.answer_key and optional(row, ("completion",)) is not None:
        raise ValueError("the answer could be 'completion' or the prompt's last turn; choose with data.answer_key")
    if not columns.answer_key and (ends_on_answer or (len(messages) > 1 and not has_answer)):
        return _with_answers(_conversation(row, [], messages))
    answer = _answer_messages(*find(row, columns.answer_key, names.COMPLETION, "answer"))
    prompt = _without_answer(messages)
    repeats_prompt = answer[: len(prompt)] == prompt  # As the `chosen` of many preference datasets does.
    return _with_answers(_conversation(row, prompt, answer[len(prompt) :] if repeats_prompt else answer))


def read_pair(row: Row, columns: Columns) -> tuple[Conversation, Conversation]:
    """The chosen and the rejected conversation, which have the same prompt."""
    prompt_key = columns.prompt_key
    if not columns.chosen_key and optional(row, names.CHOSEN) is None and optional(row, ("completions",)) is not None:
        chosen, rejected = _ranked(optional(row, ("completions",)))
        prompt_key = prompt_key or ("context" if matches(row, ("context",)) else None)
    else:
        chosen = _answer_messages(*find(row, columns.chosen_key, names.CHOSEN, "chosen"))
        rejected = _answer_messages(*find(row, columns.rejected_key, names.REJECTED, "rejected"))
    if chosen == rejected:
        raise ValueError("the chosen and the rejected answer are the same")
    if chosen[0]["role"] != "assistant" or rejected[0]["role"] != "assistant":  # Each is a whole conversation.
        shared = min(shared_start(chosen, rejected), len(chosen) - 1, len(rejected) - 1)
        prompt, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
        if chosen[0]["role"] != "assistant" or rejected[0]["role"] != "assistant":
            raise ValueError("the chosen and the rejected conversation must be the same up to an assistant's turn")
    elif prompt_key or has_prompt(row, columns):
        prompt = _prompt_messages(row, prompt_key)
    else:
        return _split_texts(row, chosen, rejected)
    pair = _conversation(row, prompt, chosen), _conversation(row, prompt, rejected)
    return _with_answers(pair[0]), _with_answers(pair[1], may_be_empty=True)


def framed(conversation: Conversation, settings: RowSettings) -> Conversation:
    """With the recipe's prompt template and system prompt."""
    if settings.prompt_template is None and settings.system_prompt is None:
        return conversation
    if conversation.is_text:
        raise ValueError("the row is running text, with no prompt for data.system_prompt or prompt_template to act on")
    messages, given = list(conversation.messages), conversation.given
    if settings.prompt_template is not None:
        last = max(index for index, message in enumerate(conversation.prompt()) if message["role"] == "user")
        whole = messages[last]["content"]
        text = whole.lstrip(IMAGE_MARK) if "images" in messages[last] else whole  # Images at the start stay there.
        content = whole.removesuffix(text) + settings.prompt_template.replace("{prompt}", text)
        messages[last] = messages[last] | {"content": content}
    if settings.system_prompt is not None and messages[0]["role"] != "system":
        messages.insert(0, say("system", settings.system_prompt))
        given += bool(given)
    return Conversation(messages, conversation.tools, given)


def _prompt_messages(row: Row, given: str | None) -> list[Message]:
    if not given and _GYM in row:
        given = f"{_GYM}.input"
    if not given and (alpaca := _alpaca(row)):
        return alpaca
    key, value = find(row, given, names.PROMPT, "prompt")
    if plain_name(key) in names.CONVERSATION:
        value = from_json_text(value, key)
    return [say("user", value)] if isinstance(value, str) else read_messages(value, key)


def _alpaca(row: Row) -> list[Message] | None:
    """An instruction, the input or context that it is about, and earlier exchanges."""
    instruction = optional(row, ("instruction",))
    if not isinstance(instruction, str):
        return None
    if any(plain_name(key) not in ("instruction", "input") for key in matches(row, names.PROMPT)):
        return None
    subject = _number_as_text(optional(row, ("input",)) if matches(row, ("input",)) else optional(row, ("context",)))
    if not isinstance(subject, str | None):
        raise ValueError(f"the input beside an instruction must be text, not {subject!r:.60}")
    history = from_json_text(optional(row, ("history",)) or [], "history")
    if not isinstance(history, list) or not all(isinstance(x, list) and [*map(type, x)] == [str, str] for x in history):
        raise ValueError("'history' must be a list of [question, answer] pairs")
    earlier = [say(role, text) for pair in history for role, text in zip(("user", "assistant"), pair, strict=True)]
    return [*earlier, say("user", "\n\n".join(part for part in (instruction, subject) if part and part.strip()))]


def _conversation(row: Row, prompt: list[Message], rest: list[Message]) -> Conversation:
    """With the columns that may stand beside any shape: a system message, and tools."""
    messages, given = prompt + rest, len(prompt)
    for message in prompt or rest:
        if message["role"] == "user" and message["content"].strip():
            break
    else:
        raise ValueError("the prompt is empty")
    system = optional(row, names.SYSTEM)
    if isinstance(system, str) and system.strip() and messages[0]["role"] != "system":
        messages.insert(0, say("system", system))
        given += bool(given)
    tools = optional(row, ("tools",)) or (nested(row, f"{_GYM}.tools") if _GYM in row else None)
    tools = from_json_text(tools, "tools") if tools else None
    if tools and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise ValueError("'tools' must be a list of objects")
    return Conversation(messages, tools or None, given)


def _without_answer(messages: list[Message]) -> list[Message]:
    if messages[-1]["role"] != "assistant":
        return messages
    if len(messages) == 1:
        raise ValueError("the prompt is empty")
    return messages[:-1]


def _with_answers(conversation: Conversation, may_be_empty: bool = False) -> Conversation:
    answers = conversation.answers()
    if not answers:
        raise ValueError("it has no assistant turn to learn from")
    if answers[0] == 0:
        raise ValueError('it begins with an assistant turn, which answers nothing; give that turn "weight": 0')
    for index in () if may_be_empty else answers:
        turn = conversation.messages[index]
        if not turn["content"].strip() and "tool_calls" not in turn:
            raise ValueError("an answer is empty")
    return conversation


def _answer_messages(key: str, value: Any) -> list[Message]:
    value = _number_as_text(value)
    return [say("assistant", value)] if isinstance(value, str) else read_messages(value, key)


def _ranked(completions: Any) -> tuple[list[Message], list[Message]]:
    """NeMo RL's pair, in which the lower rank is preferred."""
    items = from_json_text(completions, "completions")
    ranks = [x.get("rank") if isinstance(x, dict) else None for x in items] if isinstance(items, list) else []
    if len(ranks) != 2 or not all(type(rank) in (int, float) for rank in ranks):
        raise ValueError('\'completions\' must be exactly two objects, each with a "rank" and a "completion"')
    if ranks[0] == ranks[1]:
        raise ValueError("the two completions have the same rank")
    best, worst = sorted(items, key=lambda item: item["rank"])
    return _answer_messages("completion", best.get("completion")), _answer_messages(
        "completion", worst.get("completion")
    )


def _split_texts(row: Row, *sides: list[Message]) -> tuple[Conversation, Conversation]:
    """Two texts that begin alike. The prompt is what they share, up to a whole word."""
    texts = [side[0]["content"] for side in sides]
    shared = texts[0][: shared_start(*texts)]
    word_start = max(shared.rfind(" "), shared.rfind("\n"))
    prompt = shared[:word_start].rstrip() if word_start >= 0 else shared
    # Any other text in the row may be the real prompt, and two answers may begin alike by chance.
    others = [value for value in row.values() if isinstance(value, str) and " " in value and value not in texts]
    if not prompt or any(len(side) > 1 for side in sides) or any(len(other) > len(prompt) for other in others):
        find(row, None, (), "prompt")
    chosen, rejected = (
        Conversation([say("user", prompt), say("assistant", text[len(prompt) :])], given=1, is_text=True)
        for text in texts
    )
    return chosen, rejected


def _number_as_text(value: Any) -> Any:
    is_number = type(value) is int or (type(value) is float and math.isfinite(value))
    return format(Decimal(str(value)), "f") if is_number else value
