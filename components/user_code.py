"""Functions from the user's own files, named as `file.py:name` or `package.module:name`."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pawl.components.errors import InputError
from pawl.components.relocation import relocated


def is_reference(text: str) -> bool:
    source, _, name = text.rpartition(":")
    return bool(source) and name.isidentifier()


def module_name(reference: str, role: str) -> str:
    source = reference.rpartition(":")[0]
    # A name of our own, so that a file called math.py does not replace the module of that name.
    return f"pawl_user_{role}" if source.endswith(".py") else source


def load_function(reference: str, role: str) -> Callable[..., Any]:
    source, _, name = reference.rpartition(":")
    if source.endswith(".py"):
        path = relocated(source) or Path(source)
        spec = importlib.util.spec_from_file_location(module_name(reference, role), path)
        if spec is None or not path.is_file():
            raise InputError("no such file")
        _search_also(path.parent)  # For the modules beside it.
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        # Not through the loader, whose cache misses an edit of the same size within the same second.
        exec(compile(path.read_bytes(), path, "exec"), module.__dict__)
    else:
        _search_also(Path.cwd())
        module = importlib.import_module(source)
    function = getattr(module, name, None)
    if not callable(function):
        raise InputError(f"there is no function {name} in it")
    return function


def _search_also(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
