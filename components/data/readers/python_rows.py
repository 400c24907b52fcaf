"""Turns a list, a `Dataset` or a DataFrame into JSON rows, which are the same whichever of them held the rows."""

import base64
import datetime
import json
import math
import os
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from decimal import Decimal
from enum import Enum
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from pawl.components.data.readers.arrow_rows import BATCH_ROWS, restored_rows
from pawl.components.data.readers.splits import choose
from pawl.components.errors import InputError, RowError, brief
from pawl.components.records import Row

_FORMER_INDEX = "__index_level_0__"  # What `Dataset.from_pandas` makes of an index that has no name.
_AS_TEXT = (datetime.date, datetime.time, datetime.timedelta, Decimal, uuid.UUID)
_Rows = tuple[Iterable[Any], Callable[[], Iterable[Any]]]  # The columns' names, and a function that reads the rows.


def is_a(value: Any, module: str, *names: str) -> bool:
    """Return whether a value is of one of a library's classes, without importing the library."""
    return module in sys.modules and isinstance(value, tuple(getattr(sys.modules[module], name) for name in names))


def json_rows_of(container: Any, key: str, split: str | None, held_out: bool) -> Iterator[tuple[int, bytes]]:
    """Yield the number and the JSON of each row. Every row has every column, as a table's rows do.

    `split` and `held_out` choose from a `DatasetDict`.
    """
    parts = [container]
    if is_a(container, "datasets", "DatasetDict"):
        terms = choose(key, list(map(str, container)), split, held_out)
        parts = [container[x.split].select(x.rows(len(container[x.split]), key)) for x in terms]
    opened = [_opened(part, key) for part in parts]
    columns = {name: None for names, _ in opened for name in map(str, names) if name != _FORMER_INDEX}
    for number, row in enumerate(chain.from_iterable(read() for _, read in opened), 1):
        plain = dict.fromkeys(sorted(columns))
        for name, value in row.items():
            try:
                if name != _FORMER_INDEX:
                    plain[str(name)] = _plain(value)
            except (RowError, RecursionError) as error:
                problem = error if isinstance(error, RowError) else "contains itself, or is nested too deeply"
                raise InputError(f"{key}, row {number}: the column {name!r} {problem}") from None
        try:
            yield number, json.dumps(plain, ensure_ascii=False).encode()
        except UnicodeEncodeError:
            raise InputError(f"{key}, row {number}: its text has half of a surrogate pair") from None


def _opened(container: Any, key: str) -> _Rows:
    if is_a(container, "datasets", "IterableDataset", "IterableDatasetDict") or isinstance(container, Iterator):
        problem = f"a {type(container).__name__} may have no end, and a run needs all of its rows"
        raise InputError(problem, key=key, hint="Give a list of them, such as list(itertools.islice(rows, 10000)).")
    if is_a(container, "datasets", "Dataset"):
        return _of_dataset(container, key)
    if is_a(container, "pandas", "DataFrame"):
        return _of_frame(container, key)
    if is_a(container, "pyarrow", "Table"):
        return container.column_names, lambda: chain.from_iterable(map(restored_rows, container.to_batches(BATCH_ROWS)))
    if isinstance(container, Mapping):
        if len({len(column) for column in container.values()}) > 1:
            raise InputError("its columns differ in length", key=key)
        return container, lambda: (dict(zip(container, x, strict=True)) for x in zip(*container.values(), strict=True))
    if not isinstance(container, list | tuple):
        problem = f"must be a file's name, a list of dicts, a Dataset or a DataFrame, not a {type(container).__name__}"
        raise InputError(problem, key=key)
    for number, row in enumerate(container, 1):
        if not isinstance(row, Mapping):
            raise InputError(f'{key}, row {number}: must be a dict such as {{"prompt": "..."}}, not {row!r:.60}')
    return {name for row in container for name in row}, lambda: container


def _of_dataset(dataset: Any, key: str) -> _Rows:
    from datasets.table import embed_table_storage

    shown = dataset.format
    if shown["type"] == "custom":  # Only iterating applies what `with_transform` was given.
        return (), lambda: dataset
    if not shown["output_all_columns"]:
        dataset = dataset.with_format(None).select_columns(shown["columns"])

    def read() -> Iterator[Row]:
        for batch in dataset.with_format("arrow").iter(BATCH_ROWS):
            try:  # An image column may hold only the paths of its files.
                yield from restored_rows(embed_table_storage(batch))
            except OSError as error:
                raise InputError(f"one of its files cannot be read ({brief(error)})", key=key) from None

    return dataset.column_names, read


def _of_frame(frame: Any, key: str) -> _Rows:
    if named := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(named)
    if frame.columns.has_duplicates:
        raise InputError(f"it has two columns called {frame.columns[frame.columns.duplicated()][0]!r}", key=key)
    # pandas holds a column of integers as floats once one of them is missing.
    gapped = (name for name, x in frame.items() if x.dtype.kind == "f" and x.hasnans)
    whole = {name for name in gapped if all(float(x).is_integer() for x in frame[name].dropna())}

    def as_row(values: tuple[Any, ...]) -> dict[Any, Any]:
        row = dict(zip(frame.columns, values, strict=True))
        return row | {name: int(row[name]) for name in whole if _plain(row[name]) is not None}

    return frame.columns, partial(map, as_row, frame.itertuples(index=False, name=None))


def _plain(value: Any) -> Any:
    """Return a value as JSON holds it. All the ways of saying that it is missing become None."""
    if value is None or type(value) in (str, int, bool):
        return value
    if isinstance(value, float):
        return None if math.isnan(value) else float(value)
    if isinstance(value, Mapping):
        if value.keys() <= {"bytes", "path"} and isinstance(value.get("bytes"), bytes):  # An image of `datasets`.
            return {"bytes": _plain(value["bytes"])}
        return {str(name): _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, bytes | bytearray):
        return base64.b64encode(value).decode()
    if "pandas" in sys.modules and (value is sys.modules["pandas"].NA or value is sys.modules["pandas"].NaT):
        return None
    if is_a(value, "numpy", "datetime64"):  # With nanoseconds, it would become an integer.
        return _plain(value.astype("datetime64[us]").item())
    if is_a(value, "PIL.Image", "Image"):
        return {"bytes": _plain(_image_file(value))}
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    if isinstance(value, Enum):
        return _plain(value.value)
    if isinstance(value, (str, os.PathLike, *_AS_TEXT)):
        return str(value)
    raise RowError(f"holds a {type(value).__name__}, which JSON cannot. Convert it to text, numbers, lists or dicts.")


def _image_file(image: Any) -> bytes:
    """Return an image's own file while its pixels are unread, and so unchanged. Otherwise encode it without loss."""
    from pawl.components.images.decoding import as_png

    is_unread = getattr(image, "tile", None) and getattr(image, "filename", None) and not image.tell()
    return Path(os.fsdecode(image.filename)).read_bytes() if is_unread else as_png(image)
