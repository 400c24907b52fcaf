"""Prepares callables for other processes: their hash, their source for the record, and a copy to send."""

import io
import marshal
import sys
from collections.abc import Collection, Iterator, Mapping, Sized
from contextlib import ExitStack
from dataclasses import dataclass
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
from cloudpickle.cloudpickle import _make_skeleton_class, _make_skeleton_enum

from pawl.components.core.capture import origins, sources
from pawl.components.core.capture.fingerprint import Fingerprint
from pawl.components.errors import InputError, brief
from pawl.components.secrets import masked

_HEADING = """\
# The source of {names}, given from Python. This file is a record, and Pawl never runs it.
# Of the values that the code uses, only numbers are shown, since others may be secrets."""


@dataclass(frozen=True)
class Packed:
    digest: str
    source: str
    pickled: bytes  # Only ever in memory, and on its way to the run's own processes.
    files: frozenset[str]  # The names that tracebacks give to the files and cells of the code.
    import_folders: list[str]


def pack(objects: Mapping[str, Any]) -> Packed:
    """Pack named objects together, so that their copies share what the originals share."""
    fingerprint = Fingerprint(dict(objects))
    if tallies := sources.tallies(fingerprint.functions):
        fingerprint = Fingerprint(dict(objects), tallies)
    text = "\n\n\n".join([_HEADING.format(names=", ".join(objects)), *_described(objects, fingerprint)]) + "\n"
    files = frozenset(function.__code__.co_filename for function in fingerprint.functions)
    pickled = _pickled(dict(objects), fingerprint.modules)
    return Packed(fingerprint.digest, masked(text), pickled, files, origins.import_folders())


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # cloudpickle would drop the name of its file, which tracebacks need.
            return marshal.loads, (marshal.dumps(value),)
        reduced = origins.substitute(value) or super().reducer_override(value)
        if reduced is NotImplemented:
            return reduced
        build, arguments, *rest = reduced
        if build in (_make_skeleton_class, _make_skeleton_enum):
            # Given the class's id, cloudpickle would overwrite the original, or an earlier copy, and return that.
            return build, (*arguments[:-2], None, arguments[-1]), *rest
        if isinstance(value, FunctionType) and origins.is_users_function(value):
            rest[0][1]["__globals__"] |= sources.hinted_globals(value)  # It has only those that the body uses.
        return reduced


def _pickled(value: Any, modules: Collection[str]) -> bytes:
    """Pickle the user's own modules by value, so that workers run what was hashed even if they lack the files."""
    own = {name for name in modules if name in sys.modules and origins.is_users_module(name)}
    with ExitStack() as stack, io.BytesIO() as buffer:
        for name in own - cloudpickle.list_registry_pickle_by_value():
            if sys.modules[name].__name__ == name:
                cloudpickle.register_pickle_by_value(sys.modules[name])
                stack.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        try:
            _Pickler(buffer).dump(value)
        except Exception as error:
            raise InputError(f"it uses something that cannot be copied ({brief(error)})") from None
        return buffer.getvalue()


def _described(objects: Mapping[str, Any], fingerprint: Fingerprint) -> Iterator[str]:
    for name, value in objects.items():
        if not isinstance(value, FunctionType | type):
            state = getattr(value, "keywords", None) or getattr(getattr(value, "__self__", value), "__dict__", {})
            yield "\n".join([f"# {name} is a {type(value).__name__}", *_value_lines(state)])
    by_source: dict[str, dict[str, Any]] = {}
    for function, variables in fingerprint.functions.items():
        if (source := sources.source_of(function)) or not function.__name__.startswith("__"):
            by_source.setdefault(source or f"# Python has no source of {function.__name__}.", {}).update(variables)
    for source, variables in by_source.items():
        yield "\n".join([*_value_lines(variables), source])


def _value_lines(variables: Mapping[str, Any]) -> Iterator[str]:
    for name, value in sorted(variables.items()):
        if value is None or type(value) in (bool, float) or (type(value) is int and value.bit_length() < 64):
            yield f"# {name} = {value}"
        elif isinstance(value, ModuleType):
            yield f"# {name}: the module {value.__name__}"
        elif not isinstance(value, FunctionType | type):
            is_counted = type(value) in (list, tuple, dict, set, frozenset) and isinstance(value, Sized)
            yield f"# {name}: {type(value).__name__}" + (f" of {len(value)}" if is_counted else "")
