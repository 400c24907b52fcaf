"""What a compiled function does, in a form that is the same wherever it was written."""

import dis
import inspect
from bisect import bisect_left
from collections.abc import Iterator
from types import CodeType
from typing import Any

# These depend on the layout of the lines, or on whether a module was imported in the same cell as its use.
_WITHOUT_MEANING = {"NOP", "EXTENDED_ARG", "PUSH_NULL", "RESUME", "NOT_TAKEN"}
_SAME_AS = {"LOAD_METHOD": "LOAD_ATTR"}
_KIND_FLAGS = (
    inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_GENERATOR | inspect.CO_COROUTINE
) | inspect.CO_ASYNC_GENERATOR


def behaviour(code: CodeType) -> list[Any]:
    """Return the parameters, instructions and exception handlers, without a file's name or any line number."""
    kept = [x for x in dis.get_instructions(code) if x.opname not in _WITHOUT_MEANING]
    offsets = [x.offset for x in kept]

    def argument(index: int, instruction: dis.Instruction) -> Any:
        if instruction.opcode in dis.hasjrel or instruction.opcode in dis.hasjabs:
            return bisect_left(offsets, instruction.argval)
        if any(x.opname == "STORE_NAME" and x.argval == "__firstlineno__" for x in kept[index + 1 : index + 2]):
            return None
        if instruction.opcode in dis.hasconst:  # In Python 3.11, `dis` does not look up the names of a call's keywords.
            return code.co_consts[instruction.arg or 0]
        is_name = instruction.opcode in (*dis.hasname, *dis.haslocal, *dis.hasfree)
        return instruction.argval if is_name else instruction.arg

    steps = [(_SAME_AS.get(x.opname, x.opname), argument(index, x)) for index, x in enumerate(kept)]
    entries = getattr(dis.Bytecode(code), "exception_entries", ())
    handlers = [[bisect_left(offsets, at) for at in (x.start, x.end, x.target)] for x in entries]
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
    return [counts, code.co_flags & _KIND_FLAGS, code.co_varnames, steps, [x for x in handlers if x[0] < x[1]]]


def nested(code: CodeType) -> Iterator[CodeType]:
    """Yield the code, and that of the functions, classes and comprehensions within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def global_names(code: CodeType) -> set[str]:
    instructions = (x for each in nested(code) for x in dis.get_instructions(each))
    return {x.argval for x in instructions if x.opname in ("LOAD_GLOBAL", "LOAD_NAME")}


def imported_packages(code: CodeType, package: str) -> set[str]:
    """Return the top-level packages that the code imports when it runs. `package` is that of its own module."""
    found = set()
    for each in nested(code):
        steps = [x for x in dis.get_instructions(each) if x.opname not in _WITHOUT_MEANING]
        for level, step in zip(steps, steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":
                found.add((package if level.argval else step.argval).partition(".")[0])
    return found - {""}
