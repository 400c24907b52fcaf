"""Reading calls in each template's format, running functions as tools, and the shipped ones."""

import asyncio
import enum
import importlib.util
import json
import random
import threading
from typing import Annotated, Literal

import pytest
from transformers.utils import get_json_schema

from pawl.components.chat.rendering import Renderer
from pawl.components.core.shipped_versions import SHIPPED_VERSIONS
from pawl.components.data.generators.tool_tasks import GENERATORS, generate
from pawl.components.episodes.shipped import EPISODES, TOOLS
from pawl.components.episodes.shipped.calculator import calculator
from pawl.components.episodes.shipped.guess_number import GuessNumber
from pawl.components.episodes.shipped.python_call import run_for_model
from pawl.components.episodes.tool_calls import CallFormat
from pawl.components.episodes.toolbox import Tool, Toolbox
from pawl.components.episodes.turns import ToolCall
from pawl.components.errors import InputError, PawlError, RowError
from tests.tiny import tiny_tokenizer

_JSON = "{{ {'name': f.name, 'arguments': f.arguments} | tojson }}"
_EACH = "{%% for k, v in f.arguments.items() %%}%s{%% endfor %%}"
_VALUE = "{{ v if v is string else v | tojson }}"
# How each family writes one call, `f`.
WRITINGS = {
    "hermes": f"<tool_call>\n{_JSON}\n</tool_call>",
    "granite": f"<|tool_call|>[{_JSON}]",
    "llama": _JSON.replace("'arguments':", "'parameters':"),
    "mistral": "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}",
    "qwen-coder": "<tool_call>\n<function={{ f.name }}>\n"
    + _EACH % f"<parameter={{{{ k }}}}>\n{_VALUE}\n</parameter>\n"
    + "</function>\n</tool_call>",
    "glm": "<tool_call>{{ f.name }}"
    + _EACH % f"<arg_key>{{{{ k }}}}</arg_key><arg_value>{_VALUE}</arg_value>"
    + "</tool_call>",
}


def search(text: str, limit: int = 3, tags: list[str] | None = None) -> list:
    """Look something up.

    Args:
        text: What to look for.
        limit: How many results.
        tags: Only those with these.
    """
    return [text, limit, tags]


SCHEMAS = Toolbox([search]).schemas
CALLS = [
    ToolCall("search", {"text": '    if a < b:\n  "é" }', "limit": 2}),
    ToolCall("search", {"text": "7", "tags": ["x"]}),
]


def renderer_for(writing):
    calls = "{% for call in m.tool_calls or [] %}{% set f = call.function %}" + writing + "{% endfor %}"
    turns = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}" + calls + "</s>{% endfor %}"
    return Renderer(
        tiny_tokenizer("{{ tools | tojson }}" + turns + "{{ '<|assistant|>' * add_generation_prompt }}"), {}
    )


def written(renderer, calls):
    message = {"role": "assistant", "content": "", "tool_calls": [{"function": vars(call)} for call in calls]}
    text = renderer.tokenizer.apply_chat_template([message], tokenize=False)
    return text.partition("<|assistant|>")[2].removesuffix("</s>")


@pytest.mark.parametrize("family", WRITINGS)
class TestEachFormat:
    def test_parallel_calls_read_back_as_the_template_wrote_them(self, family):
        renderer = renderer_for(WRITINGS[family])
        parse, text = CallFormat.of(renderer).parse, written(renderer, CALLS)
        assert parse(text, SCHEMAS) == ("", CALLS)
        assert parse(f"<think>{text}</think>So.", SCHEMAS).calls == []
        assert parse('It is {"name": 1}.', SCHEMAS) == ('It is {"name": 1}.', [])

    def test_a_call_that_is_cut_off_is_an_error_and_no_text_raises(self, family):
        renderer = renderer_for(WRITINGS[family])
        parse, text, chooser = CallFormat.of(renderer).parse, written(renderer, CALLS[:1]), random.Random(0)
        (call,) = parse(text[: text.index("limit")], SCHEMAS).calls
        assert "could not be read" in call.error
        for _ in range(300):
            start, end = sorted(chooser.choices(range(len(text)), k=2))
            damaged = text[:start] + chooser.choice(["", "{", '"', "[" * 5000, "\\ud800", text]) + text[end:]
            calls = parse(damaged, SCHEMAS).calls
            assert len(asyncio.run(Toolbox([search]).run(calls))) == len(calls)


def test_a_malformed_call_does_not_cost_its_neighbours():
    renderer = renderer_for(WRITINGS["hermes"])
    first, second = (written(renderer, [call]) for call in CALLS)
    content, calls = CallFormat.of(renderer).parse(f"Well {first}<tool_call>{{oops}}</tool_call>{second}", SCHEMAS)
    assert (content, calls[::2]) == ("Well", CALLS) and "invalid JSON" in calls[1].error


def test_a_template_whose_calls_cannot_be_read_is_refused():
    with pytest.raises(ValueError, match="writes a tool call as 'call pawl_probe'"):
        CallFormat.of(renderer_for("call {{ f.name }}"))


def test_a_schema_is_the_one_that_transformers_makes():
    theirs = get_json_schema(search)
    del theirs["function"]["return"]
    assert [theirs] == SCHEMAS


class Colour(enum.Enum):
    RED = "red"


def paint(colour: Colour, coats: Annotated[Literal[1, 2], "How many."] = 1, area: float = 1.0) -> str:
    if area < 0:
        raise ValueError("a negative area")
    return f"{colour.name} {coats} {area!r}"


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (ToolCall("paint", {"colour": "red", "area": 2}), "RED 1 2.0"),
        (ToolCall("search", {"text": "a", "limit": 2.0}), '["a", 2, null]'),
        (ToolCall("sing", {}), "Error: there is no tool 'sing'. The tools are: paint, search"),
        (ToolCall("paint", {}), "Error: paint needs the argument 'colour'"),
        (ToolCall("paint", {"colour": "red", "size": 1}), "Error: paint has no argument 'size'"),
        (ToolCall("paint", {"colour": "red", "coats": True}), "Error: 'coats' of paint must match"),
        (ToolCall("search", {"text": "a", "limit": "2"}), "Error: 'limit' of search must match"),
        (ToolCall("paint", {"colour": "red", "area": -1}), "Error: ValueError: a negative area"),
    ],
)
def test_the_model_sees_the_result_or_what_it_did_wrong(call, text):
    (result,) = asyncio.run(Toolbox([paint, search]).run([call]))
    assert result.text.startswith(text) and result.is_error == text.startswith("Error")


def tool_of(hint, docstring=None):
    def tool(x): ...

    tool.__annotations__, tool.__doc__ = {"x": hint}, docstring
    return Tool(tool)


@pytest.mark.parametrize(
    ("hint", "schema", "accepted", "refused"),
    [
        (int | float, '{"type": ["integer", "number"]}', [(3, 3), (3.0, 3.0)], [True, "3"]),
        (float | None, '{"type": "number", "nullable": true}', [(3, 3.0), (None, None)], [10**400, False]),
        (list[int], '{"type": "array", "items": {"type": "integer"}}', [([1.0], [1])], [[1.5], {}, "1"]),
        (
            dict[str, Colour],
            '{"type": "object", "additionalProperties": {"type": "string", "enum": ["red"]}}',
            [({"a": "red"}, {"a": Colour.RED})],
            [{"a": "RED"}, []],
        ),
    ],
)
def test_the_schemas_text_and_the_conversion_of_arguments(hint, schema, accepted, refused):
    tool = tool_of(hint)
    assert json.dumps(tool.schema["function"]["parameters"]["properties"]["x"]) == schema
    for given, converted in accepted:
        assert repr(tool.arguments({"x": given})["x"]) == repr(converted)
    for given in refused:
        with pytest.raises(RowError, match="must match"):
            tool.arguments({"x": given})


@pytest.mark.parametrize(
    ("docstring", "description", "note"),
    [
        ("Do.\n\nArgs:\n    None", "Do.", None),
        ("Do.\n\nArgs:\nx (int): One\n  two.\n\nRaises:\n    If it fails.", "Do.", "One two."),
        ("Do.\n\n    indented\nmore", "Do.\n\n    indented\nmore", None),
    ],
)
def test_loosely_written_docstrings_keep_their_prompt_text(docstring, description, note):
    function = tool_of(int, docstring).schema["function"]
    assert (function["description"], function["parameters"]["properties"]["x"].get("description")) == (
        description,
        note,
    )


@pytest.mark.parametrize("reference", [*TOOLS.values(), *EPISODES.values()])
def test_each_shipped_tool_and_episode_exists_and_has_a_version(reference):
    module, _, name = reference.partition(":")
    spec = importlib.util.find_spec(module)  # Importing the Python tool would need bubblewrap.
    assert name in spec.loader.get_code(module).co_names and module in SHIPPED_VERSIONS


def test_parallel_calls_run_at_once_and_a_pawl_error_is_not_blamed_on_the_model():
    barrier = threading.Barrier(2, timeout=30)

    def meet(name: str) -> str:
        barrier.wait()
        return name

    async def broken() -> str:
        raise PawlError("the database is down")

    toolbox = Toolbox([meet, broken])
    assert [x.text for x in asyncio.run(toolbox.run([ToolCall("meet", {"name": x}) for x in "ab"]))] == ["a", "b"]
    with pytest.raises(PawlError, match="database"):
        asyncio.run(toolbox.run([ToolCall("broken", {})]))


@pytest.mark.parametrize(("tools", "message"), [([search, search], "two tools"), ([lambda: 1], "with a name")])
def test_unusable_tools_are_refused(tools, message):
    with pytest.raises(InputError, match=message):
        Toolbox(tools)


@pytest.mark.parametrize(
    ("expression", "result"),
    [
        ("0.1 + 0.2", "0.3"),
        ("2^10 - -1", "1025"),
        ("987654321 * 123456789", "121932631112635269"),
        ("sqrt(16) / 8", "0.5"),
    ],
)
def test_the_calculator_is_exact(expression, result):
    assert calculator(expression) == result


@pytest.mark.parametrize(
    "expression", ["9**9**9", "1/0", "open('a')", "x", "", "1e999", "(" * 400, "'a' * 9", "(-8)**.5"]
)
def test_the_calculator_refuses_the_rest(expression):
    with pytest.raises(ValueError, match=r"\w"):
        calculator(expression)


def test_halving_solves_every_puzzle_and_repeating_a_guess_does_not():
    for row in generate("secret-numbers", "validation"):
        game, stubborn = GuessNumber(row), GuessNumber(row)
        told, step = game.start(), None
        while not (step and step.done):
            low, _, high = told.removesuffix(".").split()[-3:]
            step = game.step(f"I say {(int(low) + int(high)) // 2}.")
            told = step.observation
        assert step.reward == 1
        assert [stubborn.step("0").done for _ in range(3)] == [False, False, True]


@pytest.mark.parametrize("name", GENERATORS)
def test_no_held_out_row_is_trained_on(name):
    train, held_out = ({str(row) for row in generate(name, split)} for split in ("train", "validation"))
    assert len(train) > len(held_out) > 60 and not train & held_out


@pytest.mark.usefixtures("bubblewrap")
def test_the_python_tool_shows_output_a_last_value_and_errors():
    assert run_for_model("print('é')\nx = 6; x * 7", isolated=True) == "é\n42"
    assert run_for_model("1 / 0", isolated=True).endswith("ZeroDivisionError: division by zero")
    assert "characters left out" in run_for_model("print('a' * 9999)", isolated=True)
