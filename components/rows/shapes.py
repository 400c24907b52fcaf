"""Readers that turn the usual shapes of rows into prompts, demonstrations and preference pairs."""

import math
import re
from contextlib import suppress
from decimal import Decimal
from typing import Any

from pawl.components.config.data import RowSettings
from pawl.components.errors import RowError
from pawl.components.records import Row
from pawl.components.rows import columns as names
from pawl.components.rows.columns import Columns, find, matches, nested, optional, plain_name
from pawl.components.rows.messages import (
    IMAGE_MARK,
    SYSTEM_ROLES,
    Conversation,
    Message,
    is_prefill,
    read_messages,
    say,
    shared_start,
    truth,
)
from pawl.components.rows.tool_calls import from_json_text, read_tools

_GYM = "responses_create_params"
_VERL_ANSWER = "reward_model.ground_truth"
_JSON_MESSAGES = re.compile(r'\[\s*\{\s*"(role|from|content)"\s*:')  # As a CSV cell holds them.


class UnwantedError(RowError):
    """A row's label says that it must not be trained on. The row is left out, and is not reported as malformed."""


def has_prompt(row: Row, columns: Columns) -> bool:
    if columns.prompt_key:
        return bool(matches(row, (plain_name(columns.prompt_key),))) or nested(row, columns.prompt_key) is not None
    return _GYM in row or optional(row, names.PROMPT) is not None


def read_prompt(row: Row, columns: Columns, needs_answer: bool = False) -> Conversation:
    """Return the prompt to sample from. A final assistant turn is left out if it is the answer, or kept as a prefill.

    With `needs_answer`, that turn is always taken as the answer if no column has one.
    """
    column, messages = _prompt_column(row, columns.prompt_key)
    if messages[-1]["role"] != "assistant":
        return _conversation(row, messages, [])
    answer = _stated_answer(row, columns)
    prompt, prefill = _without_answer(row, column, messages, answer)
    return _conversation(row, prompt, [], "" if needs_answer and answer is None else prefill)


def read_answer(row: Row, columns: Columns) -> str:
    """Return the row's expected result as text."""
    key, value = find_answer(row, columns)
    text = _number_as_text(value)
    if not isinstance(text, str) or not text.strip():
        raise RowError(f"{key!r} must be a number or text that is not empty, not {value!r:.60}")
    return text


def find_answer(row: Row, columns: Columns) -> tuple[str, Any]:
    """Return the name of the column that holds the row's result, and its value as it is stored."""
    given, wanted = columns.answer_key, names.RESULT
    if not given and optional(row, wanted) is None:
        if nested(row, _VERL_ANSWER) is not None:
            given = _VERL_ANSWER
        elif optional(row, names.WORKING) is not None:
            wanted = names.WORKING
        elif has_prompt(row, columns):
            last = _prompt_column(row, columns.prompt_key)[1][-1]
            if last["role"] == "assistant" and last["content"].strip():
                return "the last turn", last["content"]
    return find(row, given, wanted, "answer")


def read_demonstration(row: Row, columns: Columns, may_be_empty: bool = False) -> Conversation:
    """Return a row's conversation for supervised training, from messages, a prompt with its answer, or plain text."""
    has_answer = bool(columns.answer_key) or optional(row, names.COMPLETION) is not None
    prompt_key = columns.prompt_key
    if not has_answer and not prompt_key:
        if len(whole := matches(row, names.CONVERSATION)) == 1 and row[whole[0]] is not None:
            prompt_key = whole[0]  # A `prompt` beside it has no answer, so there is only this reading.
        elif not has_prompt(row, columns) and isinstance(text := optional(row, ("text",)), str):
            return _require_answers(_running_text("", text))
    _require_wanted(row, columns)
    column, messages = _prompt_column(row, prompt_key)
    ends_on_answer = messages[-1]["role"] == "assistant"
    if ends_on_answer and not columns.answer_key:
        stated = optional(row, names.COMPLETION)
        is_other_text = isinstance(stated, str) and stated.strip() not in messages[-1]["content"]
        if not (is_other_text or isinstance(stated, list)) or not _ends_on_prefill(row, column, messages, stated):
            if is_other_text and optional(row, ("completion",)) is not None:
                raise RowError(
                    "the answer could be 'completion' or the prompt's last turn; choose with data.answer_key, or "
                    'give that turn "prefix": true if the completion continues it'
                )
            return _require_answers(_conversation(row, [], messages), may_be_empty)
    elif not columns.answer_key and len(messages) > 1 and not has_answer:
        return _require_answers(_conversation(row, [], messages), may_be_empty)
    answer = _answer_messages(*find(row, columns.answer_key, names.COMPLETION, "answer"))
    prompt, prefill = _without_answer(row, column, messages, answer[-1]["content"])
    if answer[: len(prompt)] == prompt:  # As the `chosen` of many preference datasets does.
        answer = answer[len(prompt) :]
    if len(answer) == 1 and (reasoning := optional(row, ("reasoning_content",))) and isinstance(reasoning, str):
        answer = [{"reasoning_content": reasoning} | answer[0]]
    return _require_answers(_conversation(row, prompt, answer, prefill), may_be_empty)


def read_pair(row: Row, columns: Columns) -> tuple[Conversation, Conversation]:
    """Return the chosen and the rejected conversation, which have the same prompt."""
    prompt_key, prefill = columns.prompt_key, ""
    if not columns.chosen_key and optional(row, names.CHOSEN) is None and optional(row, ("completions",)) is not None:
        chosen, rejected = _ranked(optional(row, ("completions",)))
        prompt_key = prompt_key or ("context" if matches(row, ("context",)) else None)
    else:
        chosen = _answer_messages(*find(row, columns.chosen_key, names.CHOSEN, "chosen"))
        rejected = _answer_messages(*find(row, columns.rejected_key, names.REJECTED, "rejected"))
    if chosen == rejected:
        raise RowError("the chosen and the rejected answer are the same")
    if chosen[0]["role"] != "assistant" or rejected[0]["role"] != "assistant":  # Each is a whole conversation.
        shared = min(shared_start(chosen, rejected), len(chosen) - 1, len(rejected) - 1)
        prompt, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
        if chosen[0]["role"] != "assistant" or rejected[0]["role"] != "assistant":
            raise RowError("the chosen and the rejected conversation must be the same up to an assistant's turn")
    elif prompt_key or has_prompt(row, columns):
        column, messages = _prompt_column(row, prompt_key)
        is_repeated = messages[-1]["content"] == rejected[-1]["content"]
        prompt, prefill = _without_answer(row, column, messages, (rejected if is_repeated else chosen)[-1]["content"])
        is_lost = len(prompt) < len(messages) and not prefill
        if is_lost and messages[-1]["content"] not in ("", chosen[-1]["content"], rejected[-1]["content"]):
            raise RowError(
                f"{column!r} ends on an answer that is neither the chosen nor the rejected one. Take it out, or "
                'give it "prefix": true if they continue it'
            )
    else:
        return _split_texts(row, chosen, rejected)
    pair = _conversation(row, prompt, chosen, prefill), _conversation(row, prompt, rejected, prefill)
    return _require_answers(pair[0]), _require_answers(pair[1], may_be_empty=True)


def framed(conversation: Conversation, settings: RowSettings) -> Conversation:
    """Apply the recipe's prompt template and system prompt to a conversation."""
    if settings.prompt_template is None and settings.system_prompt is None:
        return conversation
    if conversation.is_text:
        raise RowError("the row is running text, with no prompt for data.system_prompt or prompt_template to act on")
    messages, given = list(conversation.messages), conversation.given
    if settings.prompt_template is not None:
        last = max(index for index, message in enumerate(conversation.prompt()) if message["role"] == "user")
        whole = messages[last]["content"]
        text = whole.lstrip(IMAGE_MARK) if "images" in messages[last] else whole  # Images at the start stay there.
        content = whole.removesuffix(text) + settings.prompt_template.replace("{prompt}", text)
        messages[last] = messages[last] | {"content": content}
    if settings.system_prompt is not None and messages[0]["role"] not in SYSTEM_ROLES:
        messages.insert(0, say("system", settings.system_prompt))
        given += bool(given)
    return conversation._replace(messages=messages, given=given)


def _prompt_column(row: Row, given: str | None) -> tuple[str, list[Message]]:
    """Return the name of the prompt's column, and its messages."""
    if not given and _GYM in row:
        given = f"{_GYM}.input"
    if not given and (alpaca := _alpaca(row)):
        return "instruction", alpaca
    key, value = find(row, given, names.PROMPT, "prompt")
    if isinstance(value, dict) and "messages" in value:  # The `input` of OpenAI's preference files.
        value = value["messages"]
    if plain_name(key) in names.CONVERSATION:
        value = from_json_text(value, key)
    elif isinstance(value, str) and _JSON_MESSAGES.match(value):
        with suppress(ValueError):  # A question may also begin by quoting some.
            value = from_json_text(value, key)
    return key, [say("user", value)] if isinstance(value, str) else read_messages(value, key)


def _alpaca(row: Row) -> list[Message] | None:
    """Read an Alpaca row: an instruction, the input or context that it is about, and earlier exchanges."""
    instruction = optional(row, ("instruction",))
    if not isinstance(instruction, str):
        return None
    if any(plain_name(key) not in ("instruction", "input") for key in matches(row, names.PROMPT)):
        return None
    subject = _number_as_text(optional(row, ("input",)) if matches(row, ("input",)) else optional(row, ("context",)))
    if not isinstance(subject, str | None):
        raise RowError(f"the input beside an instruction must be text, not {subject!r:.60}")
    history = from_json_text(optional(row, ("history",)) or [], "history")
    if not isinstance(history, list) or not all(isinstance(x, list) and [*map(type, x)] == [str, str] for x in history):
        raise RowError("'history' must be a list of [question, answer] pairs")
    earlier = [say(role, text) for pair in history for role, text in zip(("user", "assistant"), pair, strict=True)]
    return [*earlier, say("user", "\n\n".join(part for part in (instruction, subject) if part and part.strip()))]


def _conversation(row: Row, prompt: list[Message], rest: list[Message], prefill: str = "") -> Conversation:
    """Build a conversation, adding the columns that any row may have: a system message, tools and template kwargs."""
    messages, given = prompt + rest, len(prompt)
    if not any(message["role"] == "user" and message["content"].strip() for message in prompt or rest):
        raise RowError("the prompt is empty")
    system = _system_text(row)
    if system.strip() and not any(x["role"] in SYSTEM_ROLES and system.strip() in x["content"] for x in messages):
        messages.insert(0, say("system", system))
        given += bool(given)
    if prefill and rest and rest[0]["role"] != "assistant":
        raise RowError("the prompt ends on the start of an answer, so an assistant's turn must follow it")
    if prefill and rest:  # Some datasets repeat the prefill at the start of the answer.
        messages[given] = rest[0] | {"content": rest[0]["content"].removeprefix(prefill)}
    return Conversation(messages, _tools(row), given, prefill=prefill, template_kwargs=_template_kwargs(row))


def _system_text(row: Row) -> str:
    system = optional(row, names.SYSTEM)
    if isinstance(system, list):  # Anthropic's parts.
        return read_messages({"role": "system", "content": system}, "system")[0]["content"]
    return system if isinstance(system, str) else ""


def _tools(row: Row) -> list[Any] | None:
    if tools := optional(row, ("tools",)) or nested(row, f"{_GYM}.tools") or nested(row, "input.tools"):
        return read_tools(tools, "tools") or None
    functions = optional(row, ("functions",))
    # `functions` is OpenAI's older name for tools, but a dataset of code may use it for something else.
    if functions and re.match(r"""\s*\[?\s*["']?\{""", str(functions)[:100]):
        return read_tools(functions, "functions") or None
    return None


def _template_kwargs(row: Row) -> dict[str, Any] | None:
    if not (value := row.get("chat_template_kwargs")):
        return None
    if not isinstance(value := from_json_text(value, "chat_template_kwargs"), dict):
        raise RowError("'chat_template_kwargs' must be an object")
    return {name: item for name, item in value.items() if item is not None} or None


def _require_wanted(row: Row, columns: Columns) -> None:
    """Raise `UnwantedError` for a bad answer in a KTO file, which a label distinguishes from the good ones."""
    for key in matches(row, names.LABEL):
        if truth(row[key]) is False and plain_name(key) != plain_name(columns.answer_key or ""):
            if str(row[key]).strip().lower() == "false" or plain_name(key) == "kto_tag":
                raise UnwantedError(f"its {key!r} is false")
            if matches(row, ("completion", *names.CONVERSATION)):
                raise RowError(
                    f"its {key!r} is 0, which could be a class or mark a bad answer. Write false to leave the row out, "
                    "or give the column another name"
                )


def _stated_answer(row: Row, columns: Columns) -> Any:
    """Return what a column gives as the answer, or None."""
    if columns.answer_key:
        values = [optional(row, (plain_name(columns.answer_key),)), nested(row, columns.answer_key)]
    else:
        values = [optional(row, names.RESULT), nested(row, _VERL_ANSWER), optional(row, (*names.WORKING, "completion"))]
    return next((value for value in values if value is not None), None)


def _ends_on_prefill(row: Row, column: str, messages: list[Message], answer: object) -> bool:
    return bool(truth(row.get("continue_final_message"))) or is_prefill(messages[-1], column, answer)


def _without_answer(row: Row, column: str, messages: list[Message], answer: object) -> tuple[list[Message], str]:
    """Return the messages before a final assistant turn, and that turn's text if it is only the start of an answer."""
    if messages[-1]["role"] != "assistant":
        return messages, ""
    if len(messages) == 1:
        raise RowError("the prompt is empty")
    return messages[:-1], messages[-1]["content"] if _ends_on_prefill(row, column, messages, answer) else ""


def _require_answers(conversation: Conversation, may_be_empty: bool = False) -> Conversation:
    answers = conversation.answers()
    if not answers:
        raise RowError("it has no assistant turn to learn from")
    if answers[0] == 0:
        raise RowError('it begins with an assistant turn, which answers nothing; give that turn "weight": 0')
    for index in () if may_be_empty else answers:
        turn = conversation.messages[index]
        if not turn["content"].strip() and "tool_calls" not in turn:
            raise RowError("an answer is empty")
    return conversation


def _answer_messages(key: str, value: Any) -> list[Message]:
    value = _number_as_text(value)
    if isinstance(value, str) and _JSON_MESSAGES.match(value):
        with suppress(ValueError):
            if (messages := read_messages(from_json_text(value, key), key))[-1]["role"] == "assistant":
                return messages
    return [say("assistant", value)] if isinstance(value, str) else read_messages(value, key)


def _ranked(completions: Any) -> tuple[list[Message], list[Message]]:
    """Read NeMo RL's preference pair, in which the lower rank is preferred."""
    items = from_json_text(completions, "completions")
    ranks = [x.get("rank") if isinstance(x, dict) else None for x in items] if isinstance(items, list) else []
    if len(ranks) != 2 or not all(type(rank) in (int, float) for rank in ranks):
        raise RowError('\'completions\' must be exactly two objects, each with a "rank" and a "completion"')
    if ranks[0] == ranks[1]:
        raise RowError("the two completions have the same rank")
    best, worst = (item.get("completion") for item in sorted(items, key=lambda item: item["rank"]))
    return _answer_messages("completion", best), _answer_messages("completion", worst)


def _split_texts(row: Row, *sides: list[Message]) -> tuple[Conversation, Conversation]:
    """Make a pair from two texts with no prompt column. The prompt is their common prefix, up to a whole word."""
    texts = [side[0]["content"] for side in sides]
    shared = texts[0][: shared_start(*texts)]
    word_start = max(shared.rfind(" "), shared.rfind("\n"))
    prompt = shared[:word_start].rstrip() if word_start >= 0 else shared
    # Any other text in the row may be the real prompt, and two answers may begin alike by chance.
    others = [value for value in row.values() if isinstance(value, str) and " " in value and value not in texts]
    if not prompt or any(len(side) > 1 for side in sides) or any(len(other) > len(prompt) for other in others):
        find(row, None, (), "prompt")  # Raises the error for a missing prompt column.
    return _running_text(prompt, texts[0][len(prompt) :]), _running_text(prompt, texts[1][len(prompt) :])


def _running_text(prompt: str, answer: str) -> Conversation:
    return Conversation([say("user", prompt), say("assistant", answer)], given=1, is_text=True)


def _number_as_text(value: Any) -> Any:
    is_number = type(value) is int or (type(value) is float and math.isfinite(value))
    return format(Decimal(str(value)), "f") if is_number else value
