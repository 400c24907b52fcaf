"""Reading text files as editors save them."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TextIO

from pawl.components.errors import InputError, brief

GZIP_MARK = b"\x1f\x8b"
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


@contextmanager
def open_text(path: Path, name: object) -> Iterator[TextIO]:
    """UTF-8, or whatever a byte-order mark says, perhaps in gzip, with every kind of line end as a newline.

    Bytes that are not UTF-8 come through as surrogates, so that `encoded` can name their line.
    """
    try:
        with ExitStack() as stack:
            stream: Any = stack.enter_context(path.open("rb"))
            if stream.peek(2).startswith(GZIP_MARK):
                stream = stack.enter_context(gzip.open(stream))
            start = stream.peek(1024)[:1024]
            encoding = next((name for mark, name in _MARKS.items() if start.startswith(mark)), "utf-8-sig")
            if encoding == "utf-8-sig" and b"\0" in start:
                raise InputError(f"{name}: holds NUL bytes; it is not text, or is UTF-16 without a byte-order mark")
            yield stack.enter_context(io.TextIOWrapper(stream, encoding, "surrogateescape"))
    except (gzip.BadGzipFile, zlib.error, EOFError, UnicodeDecodeError) as error:
        raise InputError(f"{name}: is damaged or cut short ({brief(error)})") from None
    except OSError as error:
        raise InputError(f"{name}: {error.strerror}") from None


def encoded(text: str, name: object, line: int) -> bytes:
    """The UTF-8 of text that starts at this line of a file."""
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
