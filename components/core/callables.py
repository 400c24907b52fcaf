"""Callables that are given from Python in place of `file.py:name`.

A recipe names one as `python-code-HASH:name`, where the hash covers its code and all that it uses. The callable itself
is only in the memory of the process that was given it, and of the processes that this one sends it to.
"""

import pickle
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Any

from pawl.components.errors import InputError

if TYPE_CHECKING:
    from pawl.components.core.capture.packing import Packed

_PREFIX = "python-code-"
_SOURCE = re.compile(rf"{_PREFIX}[0-9a-f]{{32}}")
_packed: dict[str, "Packed"] = {}  # By source, which is the part of a reference before the colon.


def register(values: Sequence[Any], key: str) -> list[str]:
    """Return a reference for each callable, or list of them. Raise `InputError` if workers cannot be given them."""
    from pawl.components.core.capture.packing import pack

    named: dict[str, Any] = {}
    for index, value in enumerate(values):
        name = _name_of(value)
        named[f"{name}_{index}" if name in named else name] = value
    try:
        packed = pack(named)
    except InputError as error:
        hint = (
            "Workers get a copy of the callable and of all that it uses. Make this value inside a function with "
            "@functools.cache, or put the code in a file and name it as file.py:name."
        )
        raise InputError(error.message, key=key, hint=hint) from None
    source = _PREFIX + packed.digest[:32]
    _packed[source] = packed
    return [f"{source}:{name}" for name in named]


def _name_of(value: Any) -> str:
    if isinstance(value, list | tuple):
        return "functions"
    name = getattr(value, "__name__", None) or getattr(getattr(value, "func", None), "__name__", type(value).__name__)
    return name if (name := str(name).strip("<>")).isidentifier() and not name.startswith("__") else "function"


def is_callable_source(source: str) -> bool:
    return bool(_SOURCE.fullmatch(source))


def sources_in(*values: object) -> list[str]:
    """Return the sources of the callables that recipes or their sections name."""
    return list(dict.fromkeys(_SOURCE.findall(repr(values))))


def absent_from(*values: object) -> list[str]:
    """Return those of `sources_in` that this process has not been given."""
    return [source for source in sources_in(*values) if source not in _packed]


def digest(source: str) -> str:
    return source.removeprefix(_PREFIX)


def source_text(reference: str) -> str | None:
    """Return the source code of a callable and its helpers, with secrets masked, or None if this process has none."""
    packed = _packed.get(reference.partition(":")[0])
    return packed.source if packed else None


def is_their_file(name: str) -> bool:
    """Return whether a traceback's file or cell is that of a callable."""
    return any(name in packed.files for packed in _packed.values())


def module_of(reference: str) -> ModuleType:
    """Return a module that has a new copy of the referenced callable under its name.

    The process that was given the callable uses a copy too, since the original may have changed since it was hashed.
    """
    source, _, name = reference.rpartition(":")
    if source not in _packed:
        raise InputError(
            "it was given as a Python object, and a run stores only its hash and its source",
            hint=f"Pass {name} again from Python, in the recipe or in a dict of overrides. Or put it in a file, and "
            f"name that with an override such as environment.function=my_file.py:{name}. The source is in the run's "
            f"inputs/{source}.txt.",
        )
    sys.path += [folder for folder in _packed[source].import_folders if folder not in sys.path]
    module = ModuleType(source)
    vars(module).update(pickle.loads(_packed[source].pickled))
    return module


@dataclass(frozen=True)
class WithCallables:
    """A message for another process, which unpickles as `message` and gives that process the callables of `sources`."""

    message: Any
    sources: Sequence[str]

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (self.message, {source: _packed[source] for source in self.sources if source in _packed})


def _received(message: Any, packed: dict[str, "Packed"]) -> Any:
    _packed.update(packed)
    return message
