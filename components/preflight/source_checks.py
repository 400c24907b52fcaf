"""Reads the source of a reward or an episode for signs of errors, without running it."""

import ast
import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pawl.components.config.data import EnvironmentSettings
from pawl.components.config.section import as_mapping, flatten
from pawl.components.core.callables import source_text
from pawl.components.core.user_code import is_reference
from pawl.components.episodes.shipped import EPISODES
from pawl.components.records import Row

_ROW_NAMES = ("row", "example", "extra_info", "kwargs")
_Function = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass(frozen=True)
class Source:
    """The files or callables that an environment names, with the modules beside the files that they import."""

    nodes: list[ast.AST]
    functions: list[_Function]  # The functions that the environment names.

    @classmethod
    def of(cls, settings: EnvironmentSettings) -> "Source":
        nodes, functions = list[ast.AST](), list[_Function]()
        for reference in _references([flatten(as_mapping(x)) for x in settings.single_rewards() or [settings]]):
            location, _, name = reference.rpartition(":")
            file, text = _file(location), source_text(reference)
            nodes += (parsed := _nodes(file) if file else _parsed(text or ""))
            functions += [x for x in parsed if isinstance(x, _Function) and x.name == name]
            if file:
                nodes += (
                    x for module in _imports(parsed) for x in _nodes(file.parent / f"{module.replace('.', '/')}.py")
                )
        return cls(nodes, functions)

    def component_names(self) -> set[str]:
        """Return what could name a component: the source's keys, keyword arguments and function names."""
        keys: list[ast.AST | None] = [key for node in self.nodes if isinstance(node, ast.Dict) for key in node.keys]
        keys += [node.slice for node in self.nodes if isinstance(node, ast.Subscript) and type(node.ctx) is ast.Store]
        keys += [x for node in self.nodes if isinstance(node, ast.Tuple | ast.List) for x in node.elts]
        keys += [x for node in self.nodes if isinstance(node, ast.Call) for x in node.args[:1]]
        texts = {key.value for key in keys if isinstance(key, ast.Constant) and isinstance(key.value, str)}
        keywords = {node.arg for node in self.nodes if isinstance(node, ast.keyword) and node.arg}
        # An environment that names no function may name a list of them, each of which gives a component.
        listed = {x.name for x in self.nodes if isinstance(x, _Function | ast.alias)}
        return texts | keywords | (set() if self.functions else listed)

    def words(self) -> set[str]:
        """Return the source's strings and the names of its keyword arguments, functions, attributes and variables."""
        found = (getattr(node, part, None) for node in self.nodes for part in ("value", "arg", "name", "attr", "id"))
        return {word for word in found if isinstance(word, str)}

    def may_lack_column(self, row: Row) -> bool:
        """Return whether the source looks up, in what seems to be the row, a key that the row has at no depth."""
        names = {*_ROW_NAMES, *(x.args.args[2].arg for x in self.functions if len(x.args.args) > 2)}
        keys = {
            node.slice.value
            for node in self.nodes
            if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant)
            if isinstance(node.ctx, ast.Load) and _root(node.value) in names and isinstance(node.slice.value, str)
        }
        return bool(keys - set(_keys(row)))

    def may_return_nothing(self) -> bool:
        """Return whether a named function lacks any statement that returns a value."""
        return any(not any(map(_gives_a_value, ast.walk(function))) for function in self.functions)


def _references(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            if key.partition(".")[0] not in ("options", "tools", "request", "url", "agents"):
                yield from _references(item)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _references(item)
    elif isinstance(value, str) and is_reference(reference := EPISODES.get(value, value)):
        yield reference


def _file(location: str) -> Path | None:
    if location.endswith(".py"):
        return Path(location).expanduser()
    stems = (Path(folder, *location.split(".")) for folder in ("", *sys.path))
    return next((x for stem in stems for x in (stem.with_suffix(".py"), stem / "__init__.py") if x.is_file()), None)


def _nodes(file: Path) -> list[ast.AST]:
    with contextlib.suppress(OSError):
        return _parsed(file.read_bytes())
    return []


def _parsed(source: str | bytes) -> list[ast.AST]:
    with contextlib.suppress(SyntaxError, ValueError):
        return list(ast.walk(ast.parse(source)))
    return []


def _imports(nodes: list[ast.AST]) -> set[str]:
    plain = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    return plain | {node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module}


def _root(node: ast.AST) -> str | None:
    """Return `row` for `row`, `self.row` and `row["a"]`."""
    return _root(node.value) if isinstance(node, ast.Subscript) else getattr(node, "id", getattr(node, "attr", None))


def _keys(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        yield from value
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _keys(item)


def _gives_a_value(node: ast.AST) -> bool:
    if not isinstance(node, ast.Return) or node.value is None:
        return False
    value = node.value.left if isinstance(node.value, ast.BinOp) else node.value  # As in `[None] * len(completions)`.
    items = [value.elt] if isinstance(value, ast.ListComp) else value.elts if isinstance(value, ast.List) else [value]
    return not all(isinstance(item, ast.Constant) and item.value is None for item in items)
