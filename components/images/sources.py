"""The reader that turns an image's source (a path, a URL, base64, bytes or a reference) into its bytes."""

import base64
import hashlib
import os
import re
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from PIL import Image

from pawl.components.config.images import ImageSettings
from pawl.components.errors import DamagedError, RowError, brief
from pawl.components.images.decoding import as_png, decode, upright_size
from pawl.components.images.store import ImageStore, is_hash

_FETCH_SECONDS = 60
_BASE64 = re.compile(r"[A-Za-z0-9+/]{22,}={0,2}")  # Binary columns are read as base64. No image is shorter.


@dataclass(frozen=True)
class Picture:
    content: bytes
    sha256: str
    width: int
    height: int
    inline: str | None  # The base64 text or data URL that the image was given as, if it was.

    @property
    def reference(self) -> dict[str, Any]:
        """Return the mapping that a message holds in place of the image."""
        return {"sha256": self.sha256, "width": self.width, "height": self.height}


@dataclass(frozen=True)
class ImageReader:
    """A callable that reads an image from any kind of source, and checks it against the limits."""

    limits: ImageSettings
    store: ImageStore  # Where references are looked up.
    folders: tuple[Path, ...] = ()  # Where a relative path is tried, in order. If empty, every path is refused.
    downloads: "Downloads | None" = None
    decodes: bool = True  # If false, damage beyond the file's header may go unnoticed.

    def __call__(self, source: object) -> Picture:
        source = _unwrapped(source)
        try:
            content, inline = self._content(source)
            self._require_small(len(content))
            size = upright_size(content, self.limits.max_pixels)
            if self.decodes:
                decode(content)
        except ValueError as error:
            raise RowError(f"the image {_named(source)} {error}") from None
        return Picture(content, hashlib.sha256(content).hexdigest(), *size, inline)

    def _content(self, source: Any) -> tuple[bytes, str | None]:
        if isinstance(source, Image.Image):
            return as_png(source), None
        if isinstance(source, bytes | bytearray | memoryview):
            return bytes(source), None
        if isinstance(source, dict) and is_hash(source.get("sha256")):
            try:
                return self.store.read(source["sha256"]), None
            except DamagedError:
                raise RowError("is not among the run's images") from None
        if isinstance(source, dict) and isinstance(source.get("bytes"), str):
            return _from_base64(source["bytes"]), source["bytes"]
        if not isinstance(source, str | os.PathLike) or not (text := os.fspath(source).strip()):
            raise RowError("must be a path, a URL or bytes")
        if text[:5].lower() == "data:":
            return _from_base64(text.partition(",")[2]), text
        if text.lower().startswith(("http://", "https://")):
            return self._remote(text), None
        if _BASE64.fullmatch(text) and not any(os.path.isfile(folder / text) for folder in self.folders):  # noqa: PTH113 (Path raises on a long name)
            return _from_base64(text), text
        return self._local(unquote(urlsplit(text).path) if text.startswith("file://") else text), None

    def _local(self, name: str) -> bytes:
        if not self.folders:
            raise RowError("is a path, which is not allowed here: send a data URL")
        spellings = dict.fromkeys((os.path.expanduser(name), name.replace("\\", "/")))  # noqa: PTH111 (Path raises on "~text")
        candidates = (folder / spelling for folder in self.folders for spelling in spellings)
        path = next(filter(os.path.isfile, candidates), None)
        if path is None:
            where = "" if Path(name).is_absolute() else f" in {' or '.join(dict.fromkeys(map(str, self.folders)))}"
            raise RowError(f"is missing: there is no such file{where}")
        try:
            self._require_small(path.stat().st_size)
            return path.read_bytes()
        except OSError as error:
            raise RowError(f"cannot be read: {error.strerror}") from None

    def _remote(self, url: str) -> bytes:
        if not self.limits.allow_remote:
            raise RowError("is a remote URL. To fetch such images, set data.images.allow_remote=true")
        if self.downloads is None:
            return self._fetch(url)
        if url not in self.downloads.hashes:
            self.downloads.hashes[url] = self.downloads.store.add(self._fetch(url))
        return self.downloads.store.read(self.downloads.hashes[url])

    def _fetch(self, url: str) -> bytes:
        import httpx

        content, deadline = bytearray(), time.monotonic() + _FETCH_SECONDS
        try:
            with httpx.stream("GET", url, timeout=_FETCH_SECONDS, follow_redirects=True) as response:
                if not response.is_success:
                    raise RowError(f"cannot be fetched: the server answers {response.status_code}")
                for chunk in response.iter_bytes():
                    content += chunk
                    self._require_small(len(content))
                    if time.monotonic() > deadline:
                        raise RowError(f"takes more than {_FETCH_SECONDS} seconds to fetch")
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise RowError(f"cannot be fetched ({brief(error)})") from None
        return bytes(content)

    def _require_small(self, size: int) -> None:
        if size > self.limits.max_mb * 2**20:
            raise RowError(f"is larger than data.images.max_mb ({self.limits.max_mb:g})")


class Downloads:
    """The images that a process has fetched, so that checking a row and later drawing it ask the server once."""

    def __init__(self) -> None:
        self.store, self.hashes = ImageStore(), dict[str, str]()


def inline_pictures(value: Any, hashes: Collection[str]) -> Iterator[Picture]:
    """Yield the images with these hashes that a row holds as base64 text or data URLs. They are not measured."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from inline_pictures(item, hashes)
    elif isinstance(value, str):
        with suppress(RowError):
            content = _from_base64((text := value.strip()).partition(",")[2] or text)
            if (sha256 := hashlib.sha256(content).hexdigest()) in hashes:
                yield Picture(content, sha256, 0, 0, text)


def _unwrapped(source: object) -> object:
    """Return the source inside OpenAI's `{url}` or the `datasets` library's `{bytes, path}`."""
    if not isinstance(source, dict) or isinstance(source.get("bytes"), str) or "sha256" in source:
        return source
    return next((source[key] for key in ("bytes", "url", "path") if source.get(key) is not None), source)


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode("".join(unquote(text).split()).rstrip("=") + "==", altchars=b"-_")
    except ValueError:
        raise RowError("is not valid base64") from None


def _named(source: object) -> str:
    """Describe a source for an error message."""
    if isinstance(source, os.PathLike) or (
        isinstance(source, str) and source[:5].lower() != "data:" and not _BASE64.fullmatch(source)
    ):
        text = os.fspath(source)
        if "://" in text:  # Credentials and signatures stay out of logs.
            text = re.sub(r"(?<=://)[^/]*@|\?.*", "", text)
        return f"{text!r:.200}"
    is_bytes = isinstance(source, str | bytes | Image.Image) or (isinstance(source, dict) and "bytes" in source)
    return "that is given as bytes" if is_bytes else f"{source!r:.100}"
