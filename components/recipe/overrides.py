"""Overrides that are given as dicts, and their conversion to the `key=value` text that the command line takes."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import yaml

from pawl.components.config.data import DataSource
from pawl.components.errors import InputError
from pawl.components.recipe.keys import alternatives, sections
from pawl.components.recipe.python_values import as_plain, field_of

Override = str | Mapping[str, Any]  # "train.steps=20", {"train.steps": 20} or {"train": {"steps": 20}}.
_PAWL_PREFIX = "pawl."  # Marks Pawl's own keys among the overrides of a NeMo RL file.


def override_texts(overrides: Iterable[Override]) -> tuple[str, ...]:
    """Return the overrides as `key=value` texts. Rows and callables become names that this process can look up."""
    texts: list[str] = []
    for override in [overrides] if isinstance(overrides, str | Mapping) else overrides:
        if isinstance(override, str):
            texts.append(override)
        elif isinstance(override, Mapping):
            texts += (text for key, value in override.items() for text in _texts(_checked(key), value))
        else:
            raise InputError(f"{override!r:.80} is not an override: give 'train.steps=20' or {{'train.steps': 20}}")
    return tuple(texts)


def _checked(key: object) -> str:
    if not isinstance(key, str) or "=" in key:
        raise InputError(f"{key!r:.80} is not a key: write it as in {{'train.steps': 20}}")
    return key


def _texts(key: str, given: Any) -> Iterator[str]:
    dotted = key.removeprefix(_PAWL_PREFIX)
    field, value = field_of(dotted), as_plain(given, dotted)
    if isinstance(given, Mapping) and isinstance(value, dict) and _is_merged(dotted, value):
        for name, item in value.items():
            yield from _texts(f"{key}.{name}", item)
    elif isinstance(value, str) and value not in ("null", "") and field and str in alternatives(field):
        yield f"{key}={value}"  # The loader takes the rest of such an override as it is.
    else:
        yield f"{key}={_as_yaml(key, value)}"


def _is_merged(dotted: str, value: dict[Any, Any]) -> bool:
    """Return whether a dict sets its keys one by one, and so leaves the other keys of its section as they are."""
    field = field_of(dotted)
    kinds = sections(field) if field else []
    if DataSource in kinds and value.keys() & {"name", "repo"}:  # Another dataset does not keep the old one's split.
        return False
    if not value:  # It switches an optional section on, such as `model.lora`.
        return bool(field and kinds and type(None) not in alternatives(field))
    is_free_form = field is not None and not kinds
    return all(isinstance(x, str | int) and "=" not in str(x) for x in value) and not (
        is_free_form and not all(isinstance(x, str) and x.isidentifier() for x in value)
    )


def _as_yaml(key: str, value: Any) -> str:
    try:  # Within a list, since YAML ends a lone scalar with a line of dots.
        text = yaml.safe_dump([value], default_flow_style=True, sort_keys=False, allow_unicode=True, width=math.inf)
    except yaml.representer.RepresenterError as error:
        raise InputError(f"takes no {type(error.args[1]).__name__}", key=key) from None
    return text.strip()[1:-1]
