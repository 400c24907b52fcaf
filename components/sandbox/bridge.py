"""Calls between tests and a solution, which run in separate sandboxes. It imports nothing of Pawl.

In one process, a solution could read the tests, forge their verdict or return an object that equals everything.
Here plain data is copied, and is compared where the tests are. Any other object stays where it is, and the other
side gets a `Remote`.
"""

import builtins
import collections
import json
import operator
import os
import sys
import types
from collections.abc import Callable

_SEQUENCES = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset, "deque": collections.deque}
_MAPPINGS = {"Counter": collections.Counter, "OrderedDict": collections.OrderedDict, "dict": dict}
_WRITTEN_AS_TEXT = {"Decimal": "decimal", "Fraction": "fractions"}
# A guarded side shows no attribute of these types, since even their public ones lead to the interpreter's internals.
_CLOSED = (types.GeneratorType, types.CoroutineType, types.AsyncGeneratorType, types.FrameType, types.ModuleType)
_OPERATIONS: dict[str, Callable] = {
    **{name: getattr(operator, name) for name in ("getitem", "setitem", "delitem", "contains", "add", "sub", "mul")},
    **{function.__name__: function for function in (iter, next, len, bool, str, repr, getattr, setattr)},
    "call": lambda function, keywords, *arguments: function(*arguments, **keywords),
}


class Remote:
    """An object on the other side. It equals only itself."""

    def __init__(self, bridge: "Bridge", number: int) -> None:
        vars(self).update(_bridge=bridge, _number=number)

    def __call__(self, /, *arguments: object, **keywords: object) -> object:
        return self._bridge.request("call", self, keywords, *arguments)

    def __getattr__(self, name: str):  # type: ignore[no-untyped-def]
        if name.startswith("__"):
            raise AttributeError(name)
        return self._bridge.request("getattr", self, name)

    def __sub__(self, other: object) -> object:
        # Otherwise `abs(result - expected) < 1e-6` would be the solution's to decide.
        return self._bridge.request("sub", self, other) if isinstance(other, Remote) else NotImplemented


def _forward(operation: str) -> Callable:
    return lambda self, *arguments: self._bridge.request(operation, self, *arguments)


for _name in _OPERATIONS.keys() - {"call", "getattr", "sub"}:
    setattr(Remote, f"__{_name}__", _forward(_name))


class Bridge:
    """One end of the connection. With `is_guarded`, it shows only the public attributes of its objects."""

    def __init__(self, descriptor: int, is_guarded: bool) -> None:
        self._reader, self._writer = os.fdopen(descriptor, "rb"), os.fdopen(os.dup(descriptor), "wb")
        self._is_guarded = is_guarded
        self._exported: dict[int, object] = {}
        self._remotes: dict[int, Remote] = {}

    def request(self, operation: str, *arguments: object) -> object:
        sent = [self._encode(argument) for argument in arguments]
        self._send("request", operation, sent)
        return self.serve(arguments)

    def send_value(self, value: object) -> None:
        """Send a value, which the other side's `serve` returns."""
        self._send("value", self._encode(value), [])

    def serve(self, arguments: tuple = ()) -> object:
        """Answer the other side until it sends a value or an error."""
        while True:
            try:
                kind, first, rest = json.loads(self._reader.readline())
                if kind == "value":
                    for index, changed in rest:
                        _refill(arguments[index], self._decode(changed))
                    return self._decode(first)
                if kind == "request":
                    self._answer(first, rest)
                    continue
                error = _rebuilt_error(first, str(rest))
            except BaseException:  # The other side ended or talks nonsense. No test may catch that and pass.
                os._exit(1)
            raise error

    def _answer(self, operation: str, sent: list) -> None:
        arguments = [self._decode(argument) for argument in sent]
        try:
            is_attribute = operation in ("getattr", "setattr")
            if self._is_guarded and is_attribute and (isinstance(arguments[0], _CLOSED) or arguments[1][0] == "_"):
                raise AttributeError(arguments[1])
            if not isinstance(sent[0], list) or sent[0][0] != "yours":
                raise TypeError("only an object that was handed over can be used")
            value = self._encode(_OPERATIONS[operation](*arguments))
            # A function may do its work in place.
            now = ((index, self._encode(x)) for index, x in enumerate(arguments) if isinstance(x, list | dict | set))
            changes = [[index, encoded] for index, encoded in now if encoded != sent[index]]
        except Exception as error:
            known = next(kind for kind in type(error).__mro__ if getattr(builtins, kind.__name__, None) is kind)
            self._send("error", known.__name__, str(error))
        else:
            self._send("value", value, changes)

    def _send(self, *message: object) -> None:
        line = json.dumps(message).encode() + b"\n"
        try:
            self._writer.write(line)
            self._writer.flush()
        except OSError:
            os._exit(1)

    def _encode(self, value: object) -> object:
        kind = type(value)
        if isinstance(value, Remote):
            return ["yours", value._number]
        if isinstance(value, int) and value.bit_length() > 64:  # Decimal digits are limited, and slow.
            return ["int", hex(value)]
        if value is None or isinstance(value, int | float | str):
            return value
        if isinstance(value, bytes | bytearray):
            return ["bytes", value.hex()]
        if isinstance(value, complex):
            return ["complex", [value.real, value.imag]]
        if isinstance(value, range | slice):
            return [kind.__name__, [self._encode(x) for x in (value.start, value.stop, value.step)]]
        if _WRITTEN_AS_TEXT.get(kind.__name__) == kind.__module__:
            return [kind.__name__, str(value)]
        if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.ndarray | numpy.generic):
            return ["array", self._encode(value.tolist())] if value.ndim else self._encode(value.item())
        for name, container in (_SEQUENCES | _MAPPINGS).items():
            if isinstance(value, container):
                items = (x for pair in value.items() for x in pair) if isinstance(value, dict) else value
                return [name, [self._encode(item) for item in items]]
        self._exported[id(value)] = value
        return ["mine", id(value)]

    def _decode(self, encoded: object):  # type: ignore[no-untyped-def]
        if not isinstance(encoded, list):
            return encoded
        kind, content = encoded
        if kind == "yours":
            return self._exported[content]
        if kind == "mine":
            return self._remotes.setdefault(content, Remote(self, content))
        if kind == "int":
            return int(content, 16)
        if kind == "bytes":
            return bytes.fromhex(content)
        if kind in _WRITTEN_AS_TEXT:
            return getattr(__import__(_WRITTEN_AS_TEXT[kind]), kind)(content)
        if kind == "array":
            return __import__("numpy").array(self._decode(content))
        items = [self._decode(item) for item in content]
        if kind in ("complex", "range", "slice"):
            return getattr(builtins, kind)(*items)
        if kind in _MAPPINGS:
            return _MAPPINGS[kind](dict(zip(items[::2], items[1::2], strict=True)))
        return _SEQUENCES[kind](items)


def is_from_other_side(error: BaseException) -> bool:
    return hasattr(error, "from_other_side")


def _rebuilt_error(name: str, message: str) -> Exception:
    kind = getattr(builtins, name)
    if not issubclass(kind, Exception):
        raise TypeError(name)
    error = kind.__new__(kind)  # Some take more than a message.
    error.args, error.from_other_side = (message,), True
    return error


def _refill(container: object, content: object) -> None:
    if isinstance(container, list) and isinstance(content, list):
        container[:] = content
    elif isinstance(container, dict | set) and isinstance(content, dict | set):
        container.clear()
        container.update(content)
