"""Rows from Parquet and Arrow files and Hub datasets, a batch at a time."""

import base64
import gzip
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pawl.components.data.spool import NumberedRows, Piece
from pawl.components.data.text import GZIP_MARK
from pawl.components.errors import InputError, brief
from pawl.components.recipe.data import DataSource

_BATCH_ROWS = 512


def parquet_rows(path: Path, name: str) -> Iterator[tuple[int, bytes]]:
    import pyarrow
    import pyarrow.parquet

    try:
        with path.open("rb") as file:
            stream = gzip.open(file) if file.peek(2).startswith(GZIP_MARK) else file  # noqa: SIM115 (closes with it)
            parquet = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
            yield from _numbered(parquet.iter_batches(_BATCH_ROWS, use_threads=False))
    except (OSError, EOFError, ValueError, pyarrow.ArrowException) as error:
        raise InputError(f"{name}: not readable as Parquet ({brief(error)})") from None


def arrow_rows(path: Path, name: str) -> Iterator[tuple[int, bytes]]:
    """In the stream format that `datasets` writes, or in the file format."""
    import pyarrow

    try:
        with path.open("rb") as file:
            if file.peek(6).startswith(b"ARROW1"):
                whole = pyarrow.ipc.open_file(file)
                yield from _numbered(map(whole.get_batch, range(whole.num_record_batches)))
            else:
                yield from _numbered(pyarrow.ipc.open_stream(file))
    except (OSError, EOFError, ValueError, pyarrow.ArrowException) as error:
        raise InputError(f"{name}: not readable as Arrow ({brief(error)})") from None


def hub_rows(source: DataSource, held_out: bool) -> tuple[Piece, NumberedRows]:
    import datasets

    try:
        splits = datasets.load_dataset(source.name, source.subset, revision=source.revision)
    except Exception as error:  # `datasets` raises many types for one fault: it could not get the data.
        raise InputError(f"{source.name}: no such file, and not loadable from the Hub ({brief(error)})") from None
    wanted = [source.split] if source.split else ["validation", "test"] if held_out else ["train"]
    split = next((split for split in wanted if split in splits), None)
    if split is None:
        raise InputError(f"{source.name}: has no split {' or '.join(wanted)}, only {', '.join(splits)}")
    origin = {"hub": source.name, "subset": source.subset, "split": split, "revision": source.revision}
    return Piece(f"{source.name} ({split})", "row", origin), _numbered(
        splits[split].with_format("arrow").iter(_BATCH_ROWS)
    )


def _numbered(batches: Iterable[Any]) -> Iterator[tuple[int, bytes]]:
    encode = json.JSONEncoder(ensure_ascii=False, default=_as_text).encode
    rows = (row for batch in batches for row in _restored_rows(batch))
    return ((number, encode(row).encode()) for number, row in enumerate(rows, 1))


def _restored_rows(batch: Any) -> list[dict[str, Any]]:
    rows = batch.to_pylist(maps_as_pydicts="strict")
    for field in batch.schema:
        if field.type.num_fields or _is_json(field.type):
            for row in rows:
                row[field.name] = _restored(row[field.name], field.type)
    return rows


def _restored(value: Any, kind: Any) -> Any:
    """Arrow gives each object in a column the keys of all the others, as nulls, which a template would write out."""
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
