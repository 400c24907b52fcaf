"""Lists the files of rows in a folder or a pattern, leaving out metadata, and reads each by its suffix."""

import glob
import json
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from pawl.components.core import paths
from pawl.components.core.files import hash_file
from pawl.components.core.paths import ARROW_SUFFIX, ROW_SUFFIXES, format_suffix, is_pattern, matching_paths
from pawl.components.core.text import open_text, read_text
from pawl.components.data.readers.arrow_rows import columnar_rows
from pawl.components.data.readers.csv_rows import csv_rows
from pawl.components.data.readers.json_rows import json_rows
from pawl.components.errors import InputError, brief
from pawl.components.rows.columns import IMAGES, Columns, plain_name
from pawl.components.rows.row_store import NumberedRows, Origin, SourceFile

# What `datasets`, Kaggle and Frictionless keep beside the rows.
_METADATA = {
    *("readme.md", "config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json"),
    *("dataset-metadata.json", "datapackage.json", "croissant.json"),
}
_PERHAPS_METADATA = ("metadata", "meta", "manifest", "index", "stats", "statistics", "schema", "license")
_DESCRIPTION_BYTES = 2**20


def read_file(path: Path, name: str, origin: Origin, columns: Columns) -> tuple[SourceFile, NumberedRows]:
    """Open a file's rows. `name` and `origin` say what the file is a copy of, if it is one."""
    suffix = paths.format_suffix(path)
    try:  # A pipe can be read only once.
        origin = (origin or {"path": name}) | {"sha256": None if path.is_fifo() else hash_file(path)}
    except OSError as error:
        raise InputError(f"{name}: {error.strerror}") from None
    if suffix in paths.UNREADABLE_SUFFIXES:
        raise InputError(f"{name}: {suffix} files cannot be read; convert it to JSONL, CSV or Parquet")
    if suffix in (paths.ARROW_SUFFIX, *paths.PARQUET_SUFFIXES):
        return SourceFile(name, "row", origin), columnar_rows(path, name, is_parquet=suffix != paths.ARROW_SUFFIX)
    file = SourceFile(name, "line", origin)
    return file, _text_rows(path, file, columns)


def _text_rows(path: Path, file: SourceFile, columns: Columns) -> Iterator[tuple[int, bytes]]:
    suffix = paths.format_suffix(path)
    with open_text(path, file.name) as stream:
        if suffix in paths.CSV_SUFFIXES:
            yield from csv_rows(stream, file, columns.known_names(), tabs=suffix != ".csv")
        else:
            yield from json_rows(stream, file.name, may_be_wrapped=suffix == ".json")


class Listing(NamedTuple):
    """The files that a name stands for, in order of name."""

    rows: list[Path]
    descriptions: list[Path]  # The files that are judged by their content to be metadata.


def list_files(path: Path, columns: Columns) -> Listing:
    """List the file itself, the files at any depth in a folder, or those that match a pattern."""
    if path.is_dir():
        found, problem = _in_folder(path), f"the folder has no {', '.join(ROW_SUFFIXES)} or {ARROW_SUFFIX} files"
    elif is_pattern(str(path)) and not path.exists():
        found, problem = _files_among(matching_paths(str(path))), "no file matches"
    else:
        return Listing([path], [])
    if not found:
        raise InputError(f"{path}: {problem}")
    descriptions = {file for file in found if _is_description(file, columns)}
    if len(descriptions) == len(found):  # With no column that Pawl knows, they are for a transform or an episode.
        return Listing(found, [])
    return Listing([file for file in found if file not in descriptions], sorted(descriptions))


def matching_files(folder: Path, patterns: Iterable[str]) -> list[Path]:
    """Return the files in a folder that match each of these patterns in turn."""
    found = (path for pattern in patterns for path in matching_paths(f"{glob.escape(str(folder))}/{pattern}"))
    return _files_among(found)


def listed_in(file: Path, key: str) -> list[Any]:
    """Return a list from one of the JSON files that `save_to_disk` writes."""
    try:
        return list(json.loads(read_text(file))[key])
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{file}: is not as save_to_disk writes it ({brief(error)})") from None


def _in_folder(folder: Path) -> list[Path]:
    inside = matching_paths(f"{glob.escape(str(folder))}/**/*")  # This leaves out hidden files and folders.
    # Spark's, Delta Lake's and Excel's internal files begin like this.
    inside = [x for x in inside if not any(part.startswith(("_", "~$")) for part in x.relative_to(folder).parts)]
    files = _files_among([folder, *inside])
    rows = [x for x in files if format_suffix(x) in ROW_SUFFIXES or _is_saved_dataset(x.parent)]
    # Beside other files of rows, Arrow files are the caches that `datasets` made of them.
    return rows or [x for x in files if format_suffix(x) == ARROW_SUFFIX and not x.name.startswith("cache-")]


def _files_among(paths: Iterable[Path]) -> list[Path]:
    """Return the data files among these paths. Of a saved dataset, only listed files count: `map` leaves caches."""
    files: list[Path] = []
    for path in paths:
        if saved := next((x for x in (path, path.parent) if _is_saved_dataset(x)), None):
            listed = [saved / entry["filename"] for entry in listed_in(saved / "state.json", "_data_files")]
            files += [file for file in listed if path in (saved, file)]
        elif not path.is_dir() and path.name.lower() not in _METADATA:
            files.append(path)
    return list(dict.fromkeys(files))


def _is_saved_dataset(folder: Path) -> bool:
    return (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()


def _is_description(file: Path, columns: Columns) -> bool:
    """Return whether a file is a lone JSON object or is named as metadata is, and has no column that Pawl reads."""
    is_named = file.name.lower().partition(".")[0] in _PERHAPS_METADATA
    is_small_json = format_suffix(file) == ".json" and file.is_file() and file.stat().st_size <= _DESCRIPTION_BYTES
    if not (is_named or is_small_json):
        return False
    try:
        first = [json.loads(text) for _, text in islice(read_file(file, str(file), {}, columns)[1], 2)]
    except (InputError, ValueError, RecursionError):
        return False  # Reading the file as rows will report the error.
    if not first or not isinstance(first[0], dict):
        return is_named
    known = {name.partition(".")[0] for name in columns.known_names()} | {*IMAGES, "responses_create_params"}
    # Rows in a wrapper that cannot be read must be refused, and not skipped.
    wrapped = (x[0] for x in first[0].values() if isinstance(x, list) and x and isinstance(x[0], dict))
    return (is_named or len(first) == 1) and known.isdisjoint(map(plain_name, chain(first[0], *wrapped)))
