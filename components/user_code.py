"""Functions from the user's own files, named as `file.py:name` or `package.module:name`."""

import hashlib
import importlib
import importlib.util
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pawl.components.errors import InputError, PawlError, brief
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


def code_digest(name: str, imported: set[str]) -> str | None:
    """The SHA-256 of the function's file, followed by the user's modules beside it that it imported."""
    paths = {
        other: Path(file) for other in {name, *imported} if (file := getattr(sys.modules[other], "__file__", None))
    }
    if name not in paths:
        return None
    folder = paths[name].parent
    installed = [Path(prefix) for prefix in (sys.prefix, sys.base_prefix) if Path(prefix).is_relative_to(folder)]
    beside = (path for other, path in sorted(paths.items()) if other != name and path.is_relative_to(folder))
    own = [path for path in beside if path.is_file() and not any(map(path.is_relative_to, installed))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in (paths[name], *own))).hexdigest()


def described(error: BaseException, role: str) -> str:
    """The error with the line of the user's own file that led to it."""
    frames = traceback.walk_tb(error.__traceback__)
    own = [(x, line) for x, line in frames if x.f_globals.get("__name__", "").startswith(f"pawl_user_{role}")]
    place = f" ({Path(own[-1][0].f_code.co_filename).name}, line {own[-1][1]})" if own else ""
    return (str(error) if isinstance(error, PawlError) else brief(error)) + place


def _search_also(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
