"""Finds the source of a function in its file or cell, and the names that the source only counts or logs into."""

import ast
import contextlib
import linecache
import textwrap
from collections.abc import Iterable, Iterator
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

from pawl.components.core.capture.bytecode import nested

_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_ADDERS = ("append", "appendleft", "extend", "add", "update")


def source_of(function: FunctionType) -> str | None:
    """Return the text that defines a function or, for a method, its class. It is None if Python has not kept it."""
    text, found = _definition(function.__code__)
    if found is None:
        return None
    classes = (x for x in ast.walk(_parsed(text)) if isinstance(x, ast.ClassDef) and found in x.body)
    node = next(classes, found)
    if isinstance(node, ast.Lambda):
        written = ast.get_source_segment(text, node) or ""
    else:
        written = textwrap.dedent("\n".join(text.split("\n")[_first_line(node) - 1 : node.end_lineno]))
    return written if _parsed(written).body else ast.unparse(node)


def hinted_globals(function: FunctionType) -> dict[str, Any]:
    """Return the globals that the function's type hints name as text. A tool's schema is made from these hints."""
    texts = (hint for hint in function.__annotations__.values() if isinstance(hint, str))
    names = {node.id for text in texts for node in ast.walk(_parsed(text)) if isinstance(node, ast.Name)}
    return {name: function.__globals__[name] for name in names & function.__globals__.keys()}


def tallies(functions: Iterable[FunctionType]) -> set[str]:
    """Return the variables and attributes that these functions add to, as in `calls += 1`, and never read.

    No result can depend on their values, so trying a function by hand between two runs need not change its hash.
    """
    added, read = set[str](), set[str]()
    for function in functions:
        if node := _definition(function.__code__)[1]:
            targets = set(_added_to(node))
            for part in ast.walk(node):
                if isinstance(part, ast.Constant) and isinstance(part.value, str):  # It may be for `getattr`.
                    read.add(part.value)
                elif isinstance(part, ast.Name | ast.Attribute) and (part in targets or type(part.ctx) is ast.Load):
                    (added if part in targets else read).add(part.id if isinstance(part, ast.Name) else part.attr)
        elif function.__name__ not in ("__init__", "__repr__", "__eq__", "wrapper"):  # A dataclass generates these.
            read |= {name for code in nested(function.__code__) for name in (*code.co_names, *code.co_freevars)}
    return added - read


def _added_to(definition: ast.AST) -> Iterator[ast.AST]:
    for node in ast.walk(definition):
        match node:
            case ast.AugAssign(target=target, op=ast.Add()):
                pass
            case ast.Expr(ast.Call(ast.Attribute(target, method))) if method in _ADDERS:
                pass
            case _:
                continue
        while isinstance(target, ast.Subscript):
            target = target.value
        yield target


def _definition(code: CodeType) -> tuple[str, _Definition | None]:
    """Return the text of the code's file or cell, and its definition there."""
    text = "".join(linecache.getlines(code.co_filename))
    found = [
        node
        for node in ast.walk(_parsed(text))
        if isinstance(node, _Definition)
        if _first_line(node) == code.co_firstlineno and getattr(node, "name", "<lambda>") == code.co_name
    ]
    if len(found) > 1:  # Of the lambdas on one line, it is the innermost whose body has all of its instructions.
        starts = [(line, left) for line, _, left, right in code.co_positions() if line and left is not None and right]
        found = [x for x in found if isinstance(x, ast.Lambda) and all(_holds(x.body, start) for start in starts)]
    return text, found[-1] if found else None


def _holds(node: ast.expr, position: tuple[int, int]) -> bool:
    return (node.lineno, node.col_offset) <= position <= (node.end_lineno or 0, node.end_col_offset or 0)


def _first_line(node: _Definition | ast.ClassDef) -> int:
    return min([node.lineno, *(x.lineno for x in getattr(node, "decorator_list", ()))])


@lru_cache(maxsize=64)
def _parsed(text: str) -> ast.Module:
    with contextlib.suppress(SyntaxError, ValueError):
        return ast.parse(text)
    return ast.Module([], [])
