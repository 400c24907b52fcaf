"""Hashes a callable by what it does: its instructions, and the values, functions and classes that it uses.

A pickle cannot serve as the hash, since it holds file names, line numbers, addresses, and sets in a random order.
"""

import contextlib
import hashlib
import os
import re
import sys
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle

from pawl.components.core.capture import bytecode, origins, sources
from pawl.components.errors import InputError, brief
from pawl.components.secrets import KNOWN_TOKENS, LONG_ENOUGH, SECRET_NAME, is_path

MAX_BYTES = 512 * 2**20
_TOKEN = re.compile("|".join(KNOWN_TOKENS.values()))
_TALLY_TYPES = (int, float, list, dict, set, deque)
# A class's other special attributes are derived, or hold addresses and line numbers, as a dataclass's `__doc__` may.
_CLASS_DATA = ("__annotations__", "__slots__", "__pydantic_fields__")


class Fingerprint:
    """One walk over everything that a value uses. It raises `InputError` for what no other process could get."""

    def __init__(self, value: Any, tallies: Collection[str] = ()) -> None:
        self.functions: dict[FunctionType, dict[str, Any]] = {}  # The user's, each with the variables that it uses.
        self.modules: set[str] = set()  # The modules of all that is hashed by content.
        self._tallies, self._size = tallies, 0
        self._path: list[str] = []  # The variables and attributes that lead to the present value.
        self._open: dict[int, int] = {}  # The depth of each value that is being hashed, by its id.
        self._done: dict[int, tuple[Any, bytes]] = {}  # The value is kept so that its id is not used again.
        secrets = (text for name, text in os.environ.items() if SECRET_NAME.search(name) and not is_path(text))
        self._secrets = {text for text in secrets if len(text) >= LONG_ENOUGH}
        try:
            self.digest = self._hash(value).hex()
        except RecursionError:
            del self._path[3:]
            raise self._refusal("which is nested too deeply to be copied") from None

    def _hash(self, value: Any) -> bytes:
        kind = type(value)
        if value is None or value is ... or kind in (bool, float, complex):
            return self._counted(repr(value).encode())
        if kind is int:
            return self._counted(hex(value).encode())
        if kind is str:  # A key that is replaced leaves the function as it was, and no hash gives it away.
            is_secret = value in self._secrets or _TOKEN.fullmatch(value)
            return b"secret" if is_secret else self._counted(b"'" + value.encode(errors="surrogatepass"))
        if kind in (bytes, bytearray):
            return hashlib.sha256(self._counted(value)).digest()
        if id(value) in self._done:
            return self._done[id(value)][1]
        if id(value) in self._open:
            return b"cycle %d" % (len(self._open) - self._open[id(value)])
        self._open[id(value)] = len(self._open)
        digest = hashlib.sha256()
        for part in self._parts(value):
            digest.update(b"%d:%b" % (len(part), part))
        del self._open[id(value)]
        self._done[id(value)] = value, digest.digest()
        return digest.digest()

    def _parts(self, value: Any) -> list[bytes]:
        kind = type(value)
        if kind in (list, tuple):
            return [kind.__name__.encode(), *map(self._hash, value)]
        if kind in (set, frozenset):
            return [b"set", *sorted(map(self._hash, value))]
        if kind is dict:
            return [b"dict", *self._items(value)]
        if kind is CodeType:
            return [b"code", self._hash(bytecode.behaviour(value))]
        if kind is FunctionType:
            return [b"function", *self._function(value)]
        if isinstance(value, type):
            return [b"class", *self._class(value)]
        if isinstance(value, ModuleType) and not origins.is_users_module(value.__name__):
            return [b"module", value.__name__.encode()]
        return [b"object", *self._object(value)]

    def _items(self, mapping: Mapping[Any, Any]) -> Iterator[bytes]:
        """Equal dicts have one hash whatever their order, which may come from a set's."""
        for key, item in sorted(((self._hash(key), item) for key, item in mapping.items()), key=lambda pair: pair[0]):
            yield from (key, self._hash(item))

    def _named(self, values: Mapping[str, Any], skips_tallies: bool = True) -> Iterator[bytes]:
        for name in sorted(values):
            if not (skips_tallies and name in self._tallies and isinstance(values[name], _TALLY_TYPES)):
                self._path.append(name)
                yield from (name.encode(), self._hash(values[name]))
                self._path.pop()

    def _function(self, function: FunctionType) -> Iterator[bytes]:
        code, is_users = function.__code__, origins.is_users_function(function)
        if not is_users:
            yield f"{function.__globals__.get('__name__')}.{code.co_qualname}".encode()
            if origins.is_importable(function):
                return
        self.modules.add(function.__module__)
        positional = reversed(code.co_varnames[: code.co_argcount])
        defaults = dict(zip(positional, reversed(function.__defaults__ or ()), strict=False))
        defaults |= function.__kwdefaults__ or {}
        variables = {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                variables[name] = cell.cell_contents
        if is_users:
            used = bytecode.global_names(code) & function.__globals__.keys() - {"__name__", "__file__", "__builtins__"}
            variables |= {name: function.__globals__[name] for name in used}
            variables = sources.hinted_globals(function) | variables
            self.functions[function] = variables | defaults
            packages = bytecode.imported_packages(code, function.__globals__.get("__package__") or "")
            yield self._hash([code, function.__name__, function.__doc__, function.__annotations__])
            yield self._hash({name: origins.imported_code(name) for name in packages})
        for values in (defaults, variables, vars(function)):
            yield from (*self._named(values, is_users), b"end")

    def _class(self, kind: type) -> Iterator[bytes]:
        if not origins.is_users_class(kind):
            yield f"{kind.__module__}.{kind.__qualname__}".encode()
            return
        self.modules.add(kind.__module__)
        yield self._hash([kind.__name__, type(kind), kind.__bases__])
        code = (FunctionType, staticmethod, classmethod, property)
        members = {name: x for name, x in vars(kind).items() if name != "_abc_impl" and name != "__annotate_func__"}
        special = {name for name, x in members.items() if name.startswith("__") and not isinstance(x, code)}
        yield from self._named({name: x for name, x in members.items() if name not in special or name in _CLASS_DATA})

    def _object(self, value: Any) -> Iterator[bytes]:
        """Hash the parts from which pickle would rebuild an object."""
        kind, torch, numpy = type(value), sys.modules.get("torch"), sys.modules.get("numpy")
        is_tensor = torch is not None and isinstance(value, torch.Tensor) and value.layout == torch.strided
        if is_tensor or (numpy is not None and isinstance(value, numpy.ndarray)):
            self._require_room(value.nbytes)
        if torch is not None and is_tensor:  # Its pickle holds the address of its storage.
            flat = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8)
            yield self._hash([str(value.dtype), tuple(value.shape), flat.numpy().tobytes()])
            return
        try:
            reducer = cloudpickle.Pickler.dispatch_table.get(kind)
            reduced = origins.substitute(value) or (reducer(value) if reducer else value.__reduce_ex__(4))
        except Exception as error:  # An object's own `__reduce__` may raise anything.
            raise self._refusal(f"a {kind.__name__}, which cannot be copied ({brief(error)})") from None
        if isinstance(reduced, str):
            yield f"{getattr(value, '__module__', None)}.{reduced}".encode()
            return
        build, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
        if isinstance(value, set | frozenset):
            arguments = set(value)
        yield self._hash([build, arguments, list(items or ())])
        yield from self._items(dict(pairs)) if isinstance(value, dict) and pairs else [self._hash(list(pairs or ()))]
        if type(state) is dict and all(type(name) is str for name in state):
            yield from self._named(state, kind is SimpleNamespace or origins.is_users_class(kind))
        else:
            yield self._hash(state)

    def _counted(self, content: bytes) -> bytes:
        self._require_room(len(content))
        self._size += len(content)
        return content

    def _require_room(self, size: int) -> None:
        if self._size + size > MAX_BYTES:
            raise self._refusal(f"which makes it larger than the {MAX_BYTES >> 20} MiB that each worker may be sent")

    def _refusal(self, problem: str) -> InputError:
        return InputError(f"it uses {' -> '.join(self._path) or 'a value'}, {problem}")
