"""Writes that are whole or absent, whenever the process or the machine dies."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pawl.components.errors import InputError

FORMAT_VERSION = 1


def step_name(step: int) -> str:
    return f"step-{step:06d}"


def steps_in(folder: Path) -> list[int]:
    return sorted(int(path.name[5:]) for path in folder.glob("step-*") if path.name[5:].isdigit())


def digest_of(*values: Any) -> str:
    """A hash of JSON values and dataclasses."""
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=asdict).encode()).hexdigest()


def write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    partial.write_bytes(content)
    _sync(partial)
    partial.replace(path)
    _sync(path.parent)


def write_lines(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    write_atomically(path, "".join(json.dumps(row) + "\n" for row in rows).encode())


def write_record(path: Path, record: dict[str, Any]) -> None:
    write_atomically(path, json.dumps({"format": FORMAT_VERSION, **record}, indent=1, default=asdict).encode())


def read_record(path: Path) -> dict[str, Any] | None:
    """What `write_record` wrote, or None if it has not."""
    try:
        return parse_record(path.read_bytes(), path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def parse_record(text: str | bytes, path: Path) -> dict[str, Any]:
    try:
        record = json.loads(text)
        version = record.pop("format")
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{path} is damaged, or was not written by Pawl") from None
    if version != FORMAT_VERSION:
        raise InputError(f"{path} has format {version}, and this Pawl reads {FORMAT_VERSION}: upgrade Pawl")
    return record


@contextmanager
def replacing_folder(folder: Path) -> Iterator[Path]:
    """Yields an empty folder to fill, which takes the place of `folder` only if the block ends well."""
    partial = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        for path in [*partial.rglob("*"), partial]:
            _sync(path)
        remove_folder(folder)
        partial.rename(folder)
        _sync(folder.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def remove_folder(folder: Path) -> None:
    """Renames it first, so that a half-deleted folder is never taken for a whole one."""
    doomed = folder.with_name(".removed")
    shutil.rmtree(doomed, ignore_errors=True)
    if folder.exists():
        shutil.rmtree(folder.rename(doomed))


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
