"""Readers for Parquet and Arrow files, which hold only one batch in memory at a time."""

import base64
import json
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pawl.components.core.text import open_bytes
from pawl.components.errors import InputError, brief

BATCH_ROWS = 512


def columnar_rows(path: Path, name: str, is_parquet: bool) -> Iterator[tuple[int, bytes]]:
    """Yield the rows of a Parquet file, or of an Arrow file in the file format or the stream format of `datasets`."""
    import pyarrow.parquet

    try:
        with open_bytes(path) as file:
            if is_parquet:
                parquet = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
                yield from numbered(parquet.iter_batches(BATCH_ROWS, use_threads=False))
            elif file.peek(6).startswith(b"ARROW1"):
                whole = pyarrow.ipc.open_file(file)
                yield from numbered(map(whole.get_batch, range(whole.num_record_batches)))
            else:
                yield from numbered(pyarrow.ipc.open_stream(file))
    except (OSError, EOFError, zlib.error, ValueError, pyarrow.ArrowException) as error:
        raise InputError(f"{name}: not readable as {'Parquet' if is_parquet else 'Arrow'} ({brief(error)})") from None


def numbered(batches: Iterable[Any], first: int = 1) -> Iterator[tuple[int, bytes]]:
    """Return the JSON of each row of these record batches, with its number."""
    encode = json.JSONEncoder(ensure_ascii=False, default=_as_text).encode
    rows = (row for batch in batches for row in restored_rows(batch))
    return ((number, encode(row).encode()) for number, row in enumerate(rows, first))


def restored_rows(batch: Any) -> list[dict[str, Any]]:
    rows = batch.to_pylist(maps_as_pydicts="strict")
    for field in batch.schema:
        if field.type.num_fields or _is_json(field.type):
            for row in rows:
                row[field.name] = _restored(row[field.name], field.type)
    return rows


def _restored(value: Any, kind: Any) -> Any:
    """Drop the null keys that Arrow adds to make a column's objects alike, since a template would render them."""
    if value is None:
        return None
    if _is_json(kind):  # How `datasets` stores objects that differ from row to row.
        return json.loads(value)
    if isinstance(value, list):
        return [_restored(item, kind.value_type) for item in value]
    if isinstance(value, dict) and hasattr(kind, "fields"):
        return {key: _restored(item, kind[key].type) for key, item in value.items() if item is not None}
    return value


def _is_json(kind: Any) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.json"


def _as_text(value: object) -> str:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)
