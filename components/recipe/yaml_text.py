"""Parsing a recipe's YAML, strictly and within limits."""

import copy
from typing import Any

import yaml

from pawl.components.errors import InputError

MAX_CHARACTERS = 1_000_000
MAX_VALUES = 10_000
MAX_DEPTH = 32


def parse_yaml(text: str, name: str) -> Any:
    try:
        return yaml.load(text, _RecipeLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        kind = "too large" if isinstance(error, _LimitError) else "not valid YAML"
        raise InputError(f"{name}{line}: {kind}: {error.problem}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{name}: not valid YAML: {error}") from None


class _LimitError(yaml.MarkedYAMLError):
    pass


class _RecipeLoader(yaml.SafeLoader):
    _depth = _values = _characters = 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        """Count an alias at its full size, and copy it so that an override changes only one occurrence."""
        is_alias, mark = self.check_event(yaml.AliasEvent), self.peek_event().start_mark
        self._depth += 1
        self._count(None, self._depth, mark)
        node = super().compose_node(parent, index)
        self._depth -= 1
        if is_alias:
            self._count(node, self._depth + 1, mark)
            return copy.deepcopy(node)
        self._characters += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        return node

    def _count(self, node: yaml.Node | None, depth: int, mark: Any) -> None:
        self._values += 1
        self._characters += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        is_open = node is not None and node.end_mark is None  # A recursive alias: its node has no end yet.
        if is_open or depth > MAX_DEPTH or self._values > MAX_VALUES or self._characters > MAX_CHARACTERS:
            limits = f"{MAX_VALUES:,} values, {MAX_CHARACTERS:,} characters and {MAX_DEPTH} levels of nesting"
            raise _LimitError(problem=f"with its aliases written out, a recipe may have {limits}", problem_mark=mark)
        if isinstance(node, yaml.CollectionNode):
            for item in node.value:
                for child in item if isinstance(item, tuple) else (item,):
                    self._count(child, depth + 1, mark)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Refuse a repeated key. PyYAML would silently keep the last one, and so drop a whole section."""
        seen = set()
        for key_node, _ in node.value:
            if str(key_node.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key_node.value} is given twice", problem_mark=key_node.start_mark)
            seen.add(str(key_node.value))
        return super().construct_mapping(node, deep)

    def construct_whole_number(self, node: yaml.ScalarNode) -> int | str:
        """Keep a value such as 1:00:00:00 as text. YAML would read it in base 60, but a day has 24 hours."""
        return node.value if ":" in node.value else self.construct_yaml_int(node)


_RecipeLoader.add_constructor("tag:yaml.org,2002:int", _RecipeLoader.construct_whole_number)
