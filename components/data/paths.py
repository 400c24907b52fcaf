"""Which files a name stands for, and what kind each is."""

import glob
import re
from pathlib import Path

from pawl.components.errors import InputError

JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
CSV_SUFFIXES = (".csv", ".tsv", ".tab")
PARQUET_SUFFIXES = (".parquet", ".pq")
ARROW_SUFFIX = ".arrow"  # Not looked for in folders, where `datasets` keeps its caches under it.
UNREADABLE_SUFFIXES = (".zip", ".xlsx", ".xls", ".ods", ".zst", ".bz2", ".xz")
_ROW_SUFFIXES = JSON_SUFFIXES + CSV_SUFFIXES + PARQUET_SUFFIXES
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def format_suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_pattern(name: str) -> bool:
    return any(sign in name for sign in "*?[")


def is_hub_id(name: str) -> bool:
    path = Path(name)
    is_file_name = path.suffix.lower() in (*_ROW_SUFFIXES, *UNREADABLE_SUFFIXES, ARROW_SUFFIX, ".gz", ".txt")
    return bool(_HUB_ID.fullmatch(name)) and not is_file_name and not path.exists()


def matching_paths(pattern: str) -> list[Path]:
    return sorted(map(Path, glob.glob(pattern, recursive=True)))  # noqa: PTH207 (Path.glob takes no absolute pattern)


def row_files(path: Path) -> list[Path]:
    """The file itself, the files of rows at any depth in a folder, or the files that match a pattern, by name."""
    if path.is_dir():
        inside = matching_paths(f"{glob.escape(str(path))}/**/*")  # Which leaves out hidden files and folders.
        # Spark's and Excel's own files begin like this.
        found = [x for x in inside if format_suffix(x) in _ROW_SUFFIXES and not x.name.startswith(("_", "~$"))]
        fault = f"the folder has no {', '.join(_ROW_SUFFIXES)} files"
    elif is_pattern(str(path)) and not path.exists():
        found, fault = matching_paths(str(path)), "no file matches"
    else:
        return [path]
    if files := [file for file in found if not file.is_dir()]:
        return files
    raise InputError(f"{path}: {fault}")
