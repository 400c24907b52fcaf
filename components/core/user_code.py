"""Loads the user's functions, which a recipe names as `file.py:name` or `package.module:name`, or was given."""

import hashlib
import importlib
import importlib.util
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pawl.components.core import callables
from pawl.components.core.relocation import relocated
from pawl.components.core.shipped_versions import SHIPPED_VERSIONS
from pawl.components.errors import InputError, PawlError, brief
from pawl.components.secrets import masked


def is_reference(text: str) -> bool:
    source, _, name = text.rpartition(":")
    return bool(source) and name.isidentifier()


def module_name(reference: str, role: str) -> str:
    source = reference.rpartition(":")[0]
    # A prefixed name, so that a file called math.py does not replace the module of that name.
    return f"pawl_user_{role}" if source.endswith(".py") else source


def load_function(reference: str, role: str) -> Callable[..., Any]:
    function = load_object(reference, role)
    if not callable(function):
        raise InputError(f"there is no function {reference.rpartition(':')[2]} in it")
    return function


def load_object(reference: str, role: str) -> Any:
    """Run the reference's file or import its module, and return the named object, or None if there is none."""
    source, _, name = reference.rpartition(":")
    if callables.is_callable_source(source):
        module = sys.modules[source] = callables.module_of(reference)
    elif source.endswith(".py"):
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
    return getattr(module, name, None)


def code_digest(name: str, imported: set[str]) -> str | None:
    """Return the SHA-256 of a module's file and of the user's modules beside it that it `imported`."""
    if name in SHIPPED_VERSIONS:
        return SHIPPED_VERSIONS[name]
    if callables.is_callable_source(name):
        return callables.digest(name)
    paths = {
        other: Path(file) for other in {name, *imported} if (file := getattr(sys.modules[other], "__file__", None))
    }
    if name not in paths:
        return None
    folder = paths[name].parent
    installed = [Path(prefix) for prefix in (sys.prefix, sys.base_prefix) if Path(prefix).is_relative_to(folder)]
    beside = (path for other, path in sorted(paths.items()) if other != name and path.is_relative_to(folder))
    helpers = [path for path in beside if path.is_file() and not any(map(path.is_relative_to, installed))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in (paths[name], *helpers))).hexdigest()


def own_digest(name: str) -> str:
    """Return the SHA-256 of a loaded module's file alone, or the hash of a callable that was given from Python."""
    if callables.is_callable_source(name):
        return callables.digest(name)
    return hashlib.sha256(Path(str(sys.modules[name].__file__)).read_bytes()).hexdigest()


def described(error: BaseException, role: str) -> str:
    """Return the error's message, with the line of the user's file that led to it."""
    where = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__", "").startswith(f"pawl_user_{role}"):
            where = f" ({Path(frame.f_code.co_filename).name}, line {line})"
        elif callables.is_their_file(frame.f_code.co_filename):  # A cell's file has a name that tells its user nothing.
            where = f" ({frame.f_code.co_name}, line {line})"
    return (masked(str(error)) if isinstance(error, PawlError) else brief(error)) + where


def _search_also(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
