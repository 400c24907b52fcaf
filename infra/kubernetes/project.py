"""The user's project, packed for a ConfigMap, and a recipe's paths as the pods will see them."""

import gzip
import io
import os
import re
import tarfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pawl.components.cargo import project_files
from pawl.components.data.paths import is_pattern, matching_paths
from pawl.components.errors import InputError
from pawl.infra.secrets import require_no_secret

MOST_BYTES = 700_000  # A ConfigMap takes 1 MiB, and the recipe needs some of it.
_NO_PATH = re.compile(r"python$|prompt|stop_strings|options|kwargs|pattern")
_MOST_UNPACKED = 20 * MOST_BYTES
_ADVICE = "Put large files on a volume, or the whole project with code: {source: path, path: FOLDER}."


def portable(value: Any, project: Path, mounts: Sequence[str], found: list[Path], key: str = "") -> Any:
    """A recipe's mapping with the paths in the project made relative. Those are added to `found`."""
    if isinstance(value, dict):
        return {
            name: portable(item, project, mounts, found, f"{key}.{name}".lstrip(".")) for name, item in value.items()
        }
    if isinstance(value, list):
        return [portable(item, project, mounts, found, f"{key}.{index}") for index, item in enumerate(value)]
    if not isinstance(value, str) or not value.startswith("/") or _NO_PATH.search(key):
        return value
    path = Path(os.path.normpath(value.rpartition(":")[0] if ".py:" in value else value))
    if any(path.is_relative_to(mount) for mount in mounts):
        return value
    if path.is_relative_to(project):
        found.append(path)
        return f"./{os.path.relpath(value, project)}"
    if os.path.exists(path) or (is_pattern(value) and matching_paths(value)):  # noqa: PTH110 (Path.exists raises on long text)
        raise InputError(f"{key}: {path} is neither in the project, {project}, nor on one of the job's volumes")
    return value


def packed(project: Path, needed: Sequence[Path]) -> bytes:
    """All its visible files. The same files give the same bytes."""
    sizes = dict(project_files(project))
    for path in needed:
        if path.is_file():
            sizes[path.relative_to(project)] = path.stat().st_size
        elif path.is_dir() and not any((project / file).is_relative_to(path) for file in sizes):
            raise InputError(f"{path} is hidden or within a run, and so is not uploaded. {_ADVICE}")
    largest = max(sizes, key=sizes.__getitem__, default="")
    too_large = InputError(f"{project} is too large to upload; its largest file is {largest}. {_ADVICE}")
    if sum(sizes.values()) > _MOST_UNPACKED:
        raise too_large
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for file in sorted(sizes):
            require_no_secret(content := (project / file).read_bytes(), str(project / file))
            entry = tarfile.TarInfo(str(file))
            entry.size, entry.mode = len(content), 0o755 if os.access(project / file, os.X_OK) else 0o644
            archive.addfile(entry, io.BytesIO(content))
    if len(code := gzip.compress(buffer.getvalue(), mtime=0)) > MOST_BYTES:
        raise too_large
    return code
