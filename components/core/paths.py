"""Classification of a dataset's name as a kind of file, a glob pattern or a Hub id."""

import glob
import re
from pathlib import Path

JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
CSV_SUFFIXES = (".csv", ".tsv", ".tab")
PARQUET_SUFFIXES = (".parquet", ".pq")
ARROW_SUFFIX = ".arrow"
UNREADABLE_SUFFIXES = (".zip", ".xlsx", ".xls", ".ods", ".zst", ".bz2", ".xz")
ROW_SUFFIXES = JSON_SUFFIXES + CSV_SUFFIXES + PARQUET_SUFFIXES
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def format_suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_pattern(name: str) -> bool:
    return any(sign in name for sign in "*?[")


def is_hub_id(name: str) -> bool:
    path = Path(name)
    is_file_name = path.suffix.lower() in (*ROW_SUFFIXES, *UNREADABLE_SUFFIXES, ARROW_SUFFIX, ".gz", ".txt")
    return bool(_HUB_ID.fullmatch(name)) and not is_file_name and not path.exists()


def matching_paths(pattern: str) -> list[Path]:
    return sorted(map(Path, glob.glob(pattern, recursive=True)))  # noqa: PTH207 (Path.glob takes no absolute pattern)
