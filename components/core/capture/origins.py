"""Tells the user's own code, which is hashed and copied, from installed libraries, which are only named."""

import functools
import importlib
import importlib.util
import os
import sys
import sysconfig
import threading
from collections.abc import Callable
from pathlib import Path
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

from pawl.components.core.files import digest_of, hash_file

_LOCKS = {type(threading.Lock()): threading.Lock, type(threading.RLock()): threading.RLock}
_CACHED: Any = type(functools.cache(len))
_PROCESS_WIDE = (("sys", "stdout"), ("sys", "stderr"), ("os", "environ"))


def is_installed(path: Path) -> bool:
    is_standard = path.is_relative_to(sysconfig.get_path("stdlib"))
    return is_standard or not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


def is_users_module(name: str | None) -> bool:
    """Return whether a module is a notebook, a script, or Python files that are not installed."""
    top = (name or "__main__").partition(".")[0]
    if top == "pawl":
        return False
    if top == "__main__" or top not in sys.modules:
        return True
    if file := getattr(sys.modules[top], "__file__", None):
        return file.endswith(".py") and not is_installed(Path(file))
    if folders := list(getattr(sys.modules[top], "__path__", ())):
        return not is_installed(Path(folders[0]))
    return top not in sys.stdlib_module_names


def is_users_function(function: FunctionType) -> bool:
    """A function is judged by its globals, since a library's decorator gives its wrapper the user's `__module__`."""
    return is_users_module(function.__globals__.get("__name__"))


def is_users_class(kind: type) -> bool:
    if kind.__module__ in sys.modules and is_users_module(kind.__module__):
        return True
    is_named = is_importable(kind)
    return not is_named and any(isinstance(x, FunctionType) and is_users_function(x) for x in vars(kind).values())


def is_importable(value: Any) -> bool:
    """Return whether a library has this function or class under its own name."""
    found: Any = sys.modules.get(value.__module__)
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is value and not is_users_module(value.__module__)


def imported_code(name: str) -> str | None:
    """Return a hash of the files of a top-level module or package, if they are the user's own."""
    try:
        spec = None if name == "pawl" else importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return None
    if spec is None:
        return None
    places = [Path(x) for x in spec.submodule_search_locations or ([str(spec.origin)] if spec.has_location else [])]
    own = [place for place in places if not is_installed(place)]
    files = [file for place in own for file in (sorted(place.rglob("*.py")) if place.is_dir() else [place])]
    return digest_of(list(map(hash_file, files))) if files else None


def import_folders() -> list[str]:
    """Return the folders from which this process imports the user's own modules."""
    folders = (Path(entry).absolute() for entry in sys.path)
    return [str(folder) for folder in folders if folder.is_dir() and not is_installed(folder)]


def substitute(value: Any) -> tuple[Any, ...] | None:
    """Return how to rebuild an object in another process, as `__reduce__` does, if pickle's own way would be wrong."""
    kind = type(value)
    if kind in _LOCKS:
        return _LOCKS[kind], ()
    if isinstance(value, _CACHED) and is_users_module(value.__module__):  # Pickle would look for it by name.
        return _cached, (value.__wrapped__, value.cache_parameters())
    if isinstance(value, ModuleType) and is_users_module(value.__name__):
        return ModuleType, (value.__name__,), {name: x for name, x in vars(value).items() if not name.startswith("__")}
    if isinstance(value, MethodType | BuiltinMethodType):  # Such as `random.choice`, which has the module's state.
        module, name = type(value.__self__).__module__, value.__name__
        if getattr(sys.modules.get(module), name, None) is value and not is_users_module(module):
            return _attribute, (module, name)
    if any(value is x for x in (sys.stdout, sys.stderr, os.environ)):
        return _attribute, next(x for x in _PROCESS_WIDE if _attribute(*x) is value)
    return None


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Callable[..., Any]:
    return functools.lru_cache(**parameters)(function)


def _attribute(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)
