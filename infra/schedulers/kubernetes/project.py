"""Packing of the user's project for a ConfigMap, and rewriting of a recipe's paths as the pods will see them."""

import gzip
import io
import os
import re
import tarfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pawl.components.config.schema import Recipe
from pawl.components.core import paths
from pawl.components.core.secret_checks import require_no_secret
from pawl.components.errors import InputError
from pawl.components.runs.project_files import MODEL_SUFFIXES, code_files, ignored_needs, project_files

_MAX_BYTES = 700_000  # A ConfigMap holds 1 MiB, and the recipe needs some of that.
_NO_PATH = re.compile(r"python$|prompt|stop_strings|options|kwargs|pattern")  # The keys whose text is never rewritten.
_ROW_SUFFIXES = (*paths.JSON_SUFFIXES, *paths.CSV_SUFFIXES, *paths.PARQUET_SUFFIXES, paths.ARROW_SUFFIX)
_MAX_UNPACKED_BYTES = 20 * _MAX_BYTES
_ADVICE = "Put large files on a volume, or the whole project with code: {source: path, path: FOLDER}."


def with_pod_paths(value: Any, project: Path, mounts: Sequence[str], found: dict[str, Path], key: str = "") -> Any:
    """Return a recipe's mapping with paths inside the project made relative, and add those to `found` by key."""
    if isinstance(value, dict):
        prefix = f"{key}." if key else ""
        return {name: with_pod_paths(item, project, mounts, found, f"{prefix}{name}") for name, item in value.items()}
    if isinstance(value, list):
        return [with_pod_paths(item, project, mounts, found, f"{key}.{index}") for index, item in enumerate(value)]
    if not isinstance(value, str) or not value.startswith("/") or _NO_PATH.search(key):
        return value
    path = Path(os.path.normpath(value.rpartition(":")[0] if ".py:" in value else value))
    if any(path.is_relative_to(mount) for mount in mounts):
        return value
    if path.is_relative_to(project):
        found[key] = path
        return f"./{os.path.relpath(value, project)}"
    if os.path.exists(path) or (paths.is_pattern(value) and paths.matching_paths(value)):  # noqa: PTH110 (Path.exists raises on long text)
        raise InputError(f"{key}: {path} is neither in the project, {project}, nor on one of the job's volumes")
    return value


def pack(project: Path, named: Mapping[str, Path], recipe: Recipe) -> bytes:
    """Return a reproducible archive of the project files that git does not ignore, and those that the recipe names."""
    sizes = dict(project_files(project))
    needed = [file for key, path in named.items() for file in _named_files(key, path)]
    for file in (*needed, *(file for file in code_files(recipe).values() if file.is_relative_to(project))):
        sizes[file.relative_to(project)] = file.stat().st_size
    if problems := list(ignored_needs(project, sizes, recipe)):
        raise InputError("\n".join(problems))
    largest = max(sizes, key=sizes.__getitem__, default="")
    too_large = InputError(f"{project} is too large to upload; its largest file is {largest}. {_ADVICE}")
    if sum(sizes.values()) > _MAX_UNPACKED_BYTES:
        raise too_large
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for file in sorted(sizes):
            require_no_secret(content := (project / file).read_bytes(), str(project / file))
            entry = tarfile.TarInfo(str(file))
            entry.size, entry.mode = len(content), 0o755 if os.access(project / file, os.X_OK) else 0o644
            archive.addfile(entry, io.BytesIO(content))
    if len(code := gzip.compress(buffer.getvalue(), mtime=0)) > _MAX_BYTES:
        raise too_large
    return code


def _named_files(key: str, path: Path) -> Iterator[Path]:
    """Yield the files that a key's path stands for. From a folder, only data files or model files are taken."""
    if path.is_file():
        yield path
    elif not path.exists():
        yield from (file for file in paths.matching_paths(str(path)) if file.is_file())
    elif not key.endswith((".repo", ".cache")):
        suffixes = _ROW_SUFFIXES if key.startswith("data.") and not key.endswith(".model") else MODEL_SUFFIXES
        files = [path / file for file, _ in project_files(path, with_ignored=True)]
        yield from (file for file in files if paths.format_suffix(file) in suffixes)
