"""Hashes, checksummed JSON records, and atomic writes that survive a crash of the process or the machine."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pawl.components.errors import DamagedError, InputError

if TYPE_CHECKING:
    import numpy as np

FORMAT_VERSION = 1


def step_name(step: int) -> str:
    return f"step-{step:06d}"


def steps_in(folder: Path) -> list[int]:
    return sorted(int(path.name[5:]) for path in folder.glob("step-*") if path.name[5:].isdigit())


def digest_of(*values: Any) -> str:
    """Return the SHA-256 of JSON values, ranges and records that have a `hash_fields` method."""
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=_hash_form).encode()).hexdigest()


def _hash_form(value: Any) -> Any:
    if isinstance(value, range):
        return list(value)
    if not hasattr(value, "hash_fields"):  # Hashing by field names would let a rename change stored hashes.
        raise TypeError(f"A {type(value).__name__} cannot be hashed: it is not JSON and has no hash_fields method.")
    return value.hash_fields()


def arrays_digest(arrays: Mapping[str, "np.ndarray"]) -> str:
    digest = hashlib.sha256()
    for key, array in sorted(arrays.items()):
        digest.update(f"{key} {array.dtype.str} {array.shape}".encode() + array.tobytes())
    return digest.hexdigest()


def hash_file(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def files_in(folder: Path) -> list[Path]:
    """List a folder's files at any depth, except the hidden ones, which are locks and unfinished writes."""
    found = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        found += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(found)


def stamps(folders: Iterable[tuple[Path, Iterable[Path], bool]]) -> list[str | None]:
    """For each `(folder, names, timed)`, hash the files' sizes and, if `timed`, their times. None if one is missing."""

    def stamp(folder: Path, names: Iterable[Path], timed: bool) -> str | None:
        try:
            found = [(folder / name).stat() for name in names]
        except OSError:
            return None
        return digest_of([(x.st_size, x.st_mtime_ns if timed else None) for x in found])

    return [stamp(*folder) for folder in folders]


def link_or_copy(source: Path, target: Path) -> None:
    """Hard-link a file, or copy it if that fails. Use this only for files that are never edited in place."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def partial_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def write_atomically(path: Path, content: bytes, sync_folder: bool = True) -> None:
    """Write a whole file or none. Without `sync_folder`, it survives a power cut only after a later sync."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = partial_path(path)
    try:
        partial.write_bytes(content)
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    if sync_folder:
        sync(path.parent)


def write_lines(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    write_atomically(path, json_lines(rows))


def json_lines(rows: Iterable[dict[str, Any]]) -> bytes:
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def record_text(record: dict[str, Any], indent: int | None = None) -> str:
    """Return a record of plain JSON values as text, with the format number and a checksum added."""
    record = {"format": FORMAT_VERSION, **record}
    return json.dumps(record | {"checksum": digest_of(record)}, indent=indent)


def write_record(path: Path, record: dict[str, Any]) -> None:
    write_atomically(path, record_text(record, indent=1).encode())


def read_record(path: Path) -> dict[str, Any] | None:
    """Return the record that `write_record` stored, or None if there is no such file."""
    try:
        return parse_record(path.read_bytes(), path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def parse_record(text: str | bytes, path: Path | str) -> dict[str, Any]:
    try:
        record = json.loads(text)
        is_intact = record.pop("checksum") == digest_of(record)
        version = record.pop("format")
    except (ValueError, KeyError, TypeError, AttributeError):
        is_intact = False
    if not is_intact:
        raise DamagedError(f"{path} is damaged, or was not written by Pawl")
    if version != FORMAT_VERSION:
        raise InputError(f"{path} has format {version}, and this Pawl reads {FORMAT_VERSION}: upgrade Pawl")
    return record


@contextmanager
def replacing_folder(folder: Path) -> Iterator[Path]:
    """Yield an empty folder to fill, which replaces `folder` only if the block succeeds.

    This deletes what `folder` held, so it is for Pawl's own folders. `outputs.py` writes to those that a user chose.
    """
    partial = partial_path(folder)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        for path in [*partial.rglob("*"), partial]:
            sync(path)
        remove_folder(folder)
        partial.rename(folder)
        sync(folder.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def remove_folder(folder: Path) -> None:
    """Delete a folder. It is renamed first, so that a half-deleted folder is never taken for a whole one."""
    doomed = folder.with_name(".removed")
    shutil.rmtree(doomed, ignore_errors=True)
    if folder.exists():
        shutil.rmtree(folder.rename(doomed))


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
