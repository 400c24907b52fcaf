"""Rows from files, from the Hub and from the built-in generator, each with the place that it came from."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from pawl.components.data import word_problems
from pawl.components.data.text import read_text
from pawl.components.errors import InputError, brief
from pawl.components.recipe.data import DataSource
from pawl.components.records import Row

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_OTHER_FORMATS = (".csv", ".tsv", ".parquet", ".gz", ".zip", ".xlsx", ".arrow")
_FILE_SUFFIXES = (".jsonl", ".json", ".ndjson", ".txt", *_OTHER_FORMATS)


@dataclass(frozen=True)
class Table:
    """Rows are kept as JSON text, which is compact and leaves every value as it was written."""

    name: str
    texts: Sequence[str]
    line_numbers: Sequence[int] | None = None
    origin: dict[str, str | None] | None = None  # For rows from a repository: which commit and file they are.

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, index: int) -> Row:
        try:
            row = json.loads(self.texts[index])
        except json.JSONDecodeError as error:
            raise InputError(f"{self.where(index)}: not valid JSON: {error.msg} at column {error.colno}") from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"{self.where(index)}: not valid JSON: {error}") from None
        if not isinstance(row, dict):
            raise InputError(f'{self.where(index)}: a row must be a JSON object, such as {{"prompt": "..."}}')
        return row

    def __iter__(self) -> Iterator[Row]:
        return (self[index] for index in range(len(self)))

    def where(self, index: int) -> str:
        return f"{self.name}, " + (f"line {self.line_numbers[index]}" if self.line_numbers else f"row {index + 1}")

    def digest(self) -> str:
        """A hash of the rows' content, the same however the file is encoded or spaced."""
        digest = hashlib.sha256()
        for row in self:
            digest.update(json.dumps(row, sort_keys=True).encode())
        return digest.hexdigest()


RepositoryReader = Callable[[DataSource], Table]


def open_table(source: DataSource, held_out: bool, read_repository: RepositoryReader | None = None) -> Table:
    if source.name is None:
        if read_repository is None:
            raise InputError(f"{source.repo}: data in a repository is read through pawl.pipelines")
        return read_repository(source)
    path = Path(source.name).expanduser()
    if source.name == word_problems.NAME and not path.exists():
        split = source.split or ("validation" if held_out else "train")
        if source.subset or split not in word_problems.SPLITS:
            raise InputError(f"{source.name} has no subsets, and its splits are {' and '.join(word_problems.SPLITS)}")
        return _table_of(source.name, word_problems.generate(split))
    if not path.exists() and _HUB_ID.fullmatch(source.name) and path.suffix.lower() not in _FILE_SUFFIXES:
        return _load_from_hub(source.name, source, held_out)
    if source.subset or source.split:
        raise InputError(f"{path}: subset and split are for Hub datasets, not files")
    return read_table(path)


def read_table(path: Path) -> Table:
    """A file of one JSON object per line, or of one JSON array."""
    if path.suffix.lower() in _OTHER_FORMATS and path.exists():
        raise InputError(f"{path}: {path.suffix} files cannot be read; convert it to JSONL")
    text = read_text(path)
    if text.lstrip().startswith("["):
        try:
            return _table_of(str(path), json.loads(text))
        except json.JSONDecodeError as error:
            raise InputError(f"{path}, line {error.lineno}: not a valid JSON array: {error.msg}") from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}: not a valid JSON array: {error}") from None
    # Not `splitlines`, which also cuts at separators that JSON allows inside a string.
    lines = {number: line.lstrip("\ufeff") for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    if not lines:
        raise InputError(f"{path}: has no rows")
    return Table(str(path), list(lines.values()), list(lines))


def _table_of(name: str, rows: Iterable[object]) -> Table:
    texts = [json.dumps(row, default=str) for row in rows]
    if not texts:
        raise InputError(f"{name}: has no rows")
    return Table(name, texts)


def _load_from_hub(name: str, source: DataSource, held_out: bool) -> Table:
    import datasets

    try:
        splits = datasets.load_dataset(name, source.subset)
    except Exception as error:  # `datasets` raises many types for one fault: it could not get the data.
        raise InputError(f"{name}: no such file, and not loadable from the Hub ({brief(error)})") from None
    wanted = [source.split] if source.split else ["validation", "test"] if held_out else ["train"]
    for split in wanted:
        if split in splits:
            return _table_of(f"{name} ({split})", splits[split])
    raise InputError(f"{name}: has no split {' or '.join(wanted)}, only {', '.join(splits)}")
