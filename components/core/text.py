"""Readers for text files in the encodings that editors save."""

import gzip
import io
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from pawl.components.errors import InputError, brief


@contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    """Open a file, decompressing it if its content is gzip. Names mislead: pandas writes a plain `rows.parquet.gz`."""
    with path.open("rb") as file, gzip.open(file) if file.peek(2).startswith(b"\x1f\x8b") else file as stream:
        yield stream


@contextmanager
def open_text(path: Path, name: object) -> Iterator[TextIO]:
    """Open a text file, perhaps in gzip, as UTF-8 or as its byte-order mark says, with universal newlines.

    Bytes that are not UTF-8 come through as surrogates, so that `encoded` can report their line.
    """
    try:
        with open_bytes(path) as stream:
            start = stream.peek(1024)[:1024]
            encoding = json.detect_encoding(start)
            if b"\0" in start and encoding not in ("utf-16", "utf-32"):
                line = start.count(b"\n", 0, start.index(b"\0")) + 1
                raise InputError(
                    f"{name}, line {line}: holds NUL bytes; it is not text, or is UTF-16 without a byte-order mark"
                )
            with io.TextIOWrapper(stream, encoding, "surrogateescape") as text:
                yield text
    except (gzip.BadGzipFile, zlib.error, EOFError, UnicodeDecodeError) as error:
        raise InputError(f"{name}: is damaged or cut short ({brief(error)})") from None
    except OSError as error:
        raise InputError(f"{name}: {error.strerror}") from None


def encoded(text: str, name: object, line: int) -> bytes:
    """Encode text that starts at this line of a file as UTF-8, or raise an error that names the unreadable line."""
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        line += text.count("\n", 0, error.start)
        raise InputError(f"{name}, line {line}: not readable as text; save the file as UTF-8") from None


def read_text(path: Path, max_characters: int = 2**24) -> str:
    with open_text(path, path) as stream:
        text = stream.read(max_characters + 1)
    if len(text) > max_characters:
        raise InputError(f"{path}: too large: it may have {max_characters:,} characters")
    encoded(text, path, 1)
    return text
