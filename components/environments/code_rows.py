"""Reading a row's tests, in the shapes of the usual datasets. Faults are `ValueError`s."""

import ast
import re
import warnings
from dataclasses import dataclass
from typing import Any

from pawl.components.data.columns import optional
from pawl.components.data.messages import from_json_text
from pawl.components.records import Row

_TESTS = ("test_list", "test", "tests", "test_cases", "input_output")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


@dataclass(frozen=True)
class UnitTests:
    code: str
    prelude: str  # A prompt that is itself code. It runs before the solution, and before the tests.
    names: list[str]  # All that the tests might take from the solution.
    entry_names: list[str]  # Those that come from the solution even if Python or the prelude has them too.


@dataclass(frozen=True)
class Case:
    stdin: str
    stdout: str


def read_tests(row: Row) -> UnitTests | list[Case]:
    if optional(row, ("inputs",)) is not None and optional(row, ("outputs",)) is not None:
        return _cases("inputs", {name: from_json_text(optional(row, (name,)), name) for name in ("inputs", "outputs")})
    key = next((key for key in _TESTS if optional(row, (key,)) is not None), None)
    if key is None:
        raise ValueError(f"no tests: it needs one of {', '.join(_TESTS)}. The row has: {', '.join(row)[:300]}")
    value = optional(row, (key,))
    if isinstance(value, str) and (key == "input_output" or value.lstrip().startswith(("[", "{"))):
        value = from_json_text(value, key)
    if isinstance(value, dict) or (isinstance(value, list) and any(isinstance(item, dict) for item in value)):
        return _cases(key, value)
    return _unit_tests(row, key, _lines(value, key))


def _cases(key: str, value: Any) -> list[Case]:
    if isinstance(value, list):
        pairs = [(x.get("input"), x.get("output")) if isinstance(x, dict) else (None, None) for x in value]
    elif value.get("fn_name"):
        raise ValueError(f"{key!r} has an fn_name; write calls of a function as asserts in a test_list")
    else:
        inputs, outputs = value.get("inputs", value.get("input")), value.get("outputs", value.get("output"))
        if not isinstance(inputs, list) or not isinstance(outputs, list) or len(inputs) != len(outputs):
            raise ValueError(f'{key!r} needs "inputs" and "outputs" that are lists of the same length')
        pairs = list(zip(inputs, outputs, strict=True))
    cases = [Case(*(_lines(x, f"{key}: a case's input and output") for x in pair)) for pair in pairs]
    if not any(case.stdout.strip() for case in cases):
        raise ValueError(f"{key!r} expects no output, so an empty program would pass")
    return cases


def _unit_tests(row: Row, key: str, tests: str) -> UnitTests:
    setup = [_lines(optional(row, (name,)) or "", name) for name in ("test_imports", "test_setup_code")]
    code, entry = "\n".join([*setup, tests]), optional(row, ("entry_point",))
    tree = _parsed(code, key)
    if entry is not None and not (isinstance(entry, str) and re.fullmatch(r"[^\W\d]\w*(\(\))?(\.\w+)?", entry)):
        raise ValueError(f"'entry_point' must be the name of a function, not {entry!r:.60}")
    names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    if "check" not in names and any(isinstance(x, ast.FunctionDef) and x.name == "check" for x in tree.body):
        if not entry:
            raise ValueError(f"{key!r} defines check() and never calls it; the row needs an 'entry_point'")
        code += f"\ncheck({entry})"
        tree = _parsed(code, key)
    _require_checks(tree, key)
    used = (x.id if isinstance(x, ast.Name) else getattr(x, "attr", getattr(x, "name", None)) for x in ast.walk(tree))
    # MBPP names no entry point, but its reference solution shows that one task's function is called `sum`.
    reference = "" if entry else optional(row, ("code",))
    defined = re.findall(r"^def (\w+)", reference, re.MULTILINE) if isinstance(reference, str) else []
    entry_names = [re.split(r"\W", entry)[0]] if entry else defined
    return UnitTests(code, _prelude(row) if entry else "", sorted({x for x in used if x}), entry_names)


def _require_checks(tree: ast.Module, key: str) -> None:
    """Tests that cannot fail, or that are never run, would reward anything."""
    nodes = list(ast.walk(tree))
    attributes = [node.attr for node in nodes if isinstance(node, ast.Attribute)]
    is_checking = any(name.startswith(("assert", "raises")) for name in attributes)
    if not is_checking and not any(isinstance(node, ast.Assert | ast.Raise) for node in nodes):
        raise ValueError(f"{key!r} asserts nothing")
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    unused = [node for node in tree.body if isinstance(node, _FUNCTIONS) and node.name not in used]
    for node in unused:
        if node.name.startswith("test") and (node.args.args or isinstance(node, ast.AsyncFunctionDef)):
            raise ValueError(f"{key!r}: {node.name} is async or takes arguments, and nothing calls it")
    idle = [node for node in unused if not node.name.startswith("test")]
    if all(node in idle or isinstance(node, ast.Import | ast.ImportFrom) for node in tree.body):
        raise ValueError(f"{key!r} only defines functions; call them, or begin their names with test")
    for statement in tree.body:
        is_guard = isinstance(statement, ast.If) and "__name__" in ast.unparse(statement.test)
        if is_guard and not re.search(r"\b(def test|class Test|TestCase\b)", ast.unparse(tree)):
            raise ValueError(f"{key!r} is not run as __main__, so its tests must not depend on that")


def _prelude(row: Row) -> str:
    prompt = optional(row, ("prompt",))
    if not isinstance(prompt, str) or not re.search(r"^(def|class|import|from) ", prompt, re.MULTILINE):
        return ""
    for completed in (prompt, f"{prompt.rstrip()}\n    pass\n"):  # It may end on a bare signature.
        try:
            _parsed(completed, "prompt")
        except ValueError:
            continue
        return completed
    return ""


def _parsed(code: str, key: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):  # Of invalid escapes, which datasets are full of.
            return ast.parse(code)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise ValueError(f"{key!r} is not valid Python: {error}") from None


def _lines(value: Any, key: str) -> str:
    if isinstance(value, list) and all(isinstance(line, str) for line in value):
        return "\n".join(value)
    if not isinstance(value, str):
        raise ValueError(f"{key!r} must be text or a list of lines, not {value!r:.60}")
    return value
