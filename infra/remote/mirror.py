"""A copy of the run directory in an S3-compatible bucket, from which another machine can continue the run.

`mirror.json` lists the files of one consistent state and is written after them, so a copy that was cut short leaves
the state before it. `owner` names the process that may write: the last one to have continued the run.
"""

import contextlib
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import Any

from pawl.components.core import files
from pawl.components.errors import DamagedError, InputError, PawlError, brief
from pawl.components.storage.outputs import RUN_ENTRIES
from pawl.components.storage.run_directory import RunDirectory

Listing = dict[str, list[int]]  # Size and time of change, by path.
_INDEX, _OWNER = "mirror.json", "owner"
_FOLDERS = ("journal", "inputs", "images", "checkpoints", "rollouts", "validation", "curriculum", "model", "adapter")
_TRANSFERS = 8
_KEY = "checkpoint.mirror"


class _TakenOverError(PawlError):
    """Another process has become the owner of the mirror."""


class Mirror:
    """A run's mirror. Credentials, region and endpoint come from boto3's usual sources, such as `AWS_ENDPOINT_URL`."""

    def __init__(self, url: str, directory: RunDirectory, notify: Callable[[str], None]) -> None:
        import boto3

        self._url = url.replace("{name}", directory.path.name).rstrip("/")
        self._bucket, _, self._prefix = self._url.removeprefix("s3://").partition("/")
        self._directory, self._notify = directory, notify
        self._staging = directory.path / ".mirroring"
        self._append_only = (directory.metrics.path, directory.checksums.path)
        self._token = uuid.uuid4().hex.encode()
        self._uploaded: Listing = {}
        self._step = 0  # The last step that the mirror had when this process found it.
        self._sender = ThreadPoolExecutor(1, "pawl-mirror")
        self._sending: Future[None] | None = None
        self._failure: BaseException | None = None
        with self._as_input_error():
            self._s3 = boto3.client("s3")

    def fetch_if_needed(self) -> None:
        """Fill an empty directory from the mirror. Refuse a mirror that has steps which this run would overwrite."""
        directory = self._directory
        with self._as_input_error():
            content = self._get(_INDEX)
            index = files.parse_record(content, f"{self._url}/{_INDEX}") if content else None
            if index is None:
                if directory.restoring_file.exists():
                    raise InputError(f"{directory.path} was being fetched from a mirror, and {self._url} holds none.")
                self._refuse_foreign_objects()
                return
            self._uploaded = index["files"]
            if directory.restoring_file.exists() or not directory.lineage_file.exists():
                self._notify(f"Fetching the run from {self._url}, where it has {index['step']} steps.")
                self._download()
            elif index["step"] and index["run_id"] != directory.read_lineage().run_id:
                raise InputError(f"{self._url} holds another run", key=_KEY, hint="Choose another prefix.")
            self._step = index["step"]
        self._refuse_to_go_back()

    @contextlib.contextmanager
    def following(self) -> Iterator[Callable[[], None]]:
        """Become the mirror's owner, and yield a function that starts an upload. On exit, wait for a last upload."""
        self._refuse_to_go_back()  # Again, since damage may have taken the directory back.
        with self._as_input_error():
            self._s3.put_object(Bucket=self._bucket, Key=self._key(_OWNER), Body=self._token)
            # The previous owner may have deleted files since its index was read.
            present = set(self._list_keys())
            self._uploaded = {name: stamp for name, stamp in self._uploaded.items() if self._key(name) in present}
        try:
            yield self._push
        finally:
            self._collect()
            self._push()
            self._collect()
            self._sender.shutdown()
        if isinstance(self._failure, _TakenOverError):
            raise PawlError(
                f"The run is finished here, but another process has continued it from {self._url}. "
                "The same command would replace that process's copy with this one."
            )
        if self._failure:
            raise PawlError(f"The run is finished, but {self._url} is behind. The same command copies the rest.")

    def _refuse_foreign_objects(self) -> None:
        """Refuse a prefix that Pawl has never written to if it holds objects with the names of a run's files."""
        if len(self._get(_OWNER) or b"") == len(self._token):
            return
        names = {key.removeprefix(self._key("")).rstrip("/") for key in self._list_keys(Delimiter="/")}
        if taken := names & {_OWNER, *RUN_ENTRIES}:
            problem = f"{self._url}/{min(taken)} exists, and Pawl did not write it"
            raise InputError(problem, key=_KEY, hint="Choose another prefix.")

    def _list_keys(self, **options: str) -> Iterator[str]:
        paginator = self._s3.get_paginator("list_objects_v2")
        for page in paginator.paginate(Bucket=self._bucket, Prefix=self._key(""), **options):
            yield from (item["Key"] for item in page.get("Contents", []))
            yield from (item["Prefix"] for item in page.get("CommonPrefixes", []))

    def _refuse_to_go_back(self) -> None:
        if self._step > self._directory.last_trained_step():
            raise InputError(
                f"{self._url} has {self._step} steps and {self._directory.path} has fewer that are sound. "
                "To go on from the mirror, choose an empty --run-dir."
            )

    def _push(self) -> None:
        if self._sending is None or self._sending.done():
            self._collect()
            try:
                self._sending = self._sender.submit(self._upload, self._stage())
            except OSError as error:
                self._sending = Future()
                self._sending.set_exception(error)

    def _collect(self) -> None:
        if self._sending is not None:
            error, self._sending = self._sending.exception(), None
            if error and not self._failure:
                self._notify(f"The mirror {self._url} is behind, but the run goes on: {error}")
            self._failure = error

    def _stage(self) -> dict[str, Any]:
        """Link the changed files into a staging folder, where pruning cannot delete them, and return the new index."""
        directory, listing = self._directory, {}
        shutil.rmtree(self._staging, ignore_errors=True)
        self._staging.mkdir()
        records = (directory.lineage_file, directory.recipe_file, directory.state_file, *self._append_only)
        stored = (path for folder in _FOLDERS for path in files.files_in(directory.path / folder))
        for path in (*filter(Path.exists, records), *stored):
            name, details = path.relative_to(directory.path).as_posix(), path.stat()
            listing[name] = [details.st_size, details.st_mtime_ns]
            if self._uploaded.get(name) != listing[name]:
                (shutil.copy2 if path in self._append_only else files.link_or_copy)(path, self._staging / name)
        return {"run_id": directory.read_lineage().run_id, "step": directory.last_trained_step(), "files": listing}

    def _upload(self, index: dict[str, Any]) -> None:
        def send(path: Path) -> None:
            self._s3.upload_file(str(path), self._bucket, self._key(path.relative_to(self._staging).as_posix()))

        self._require_ownership()
        staged = files.files_in(self._staging)
        with ThreadPoolExecutor(_TRANSFERS) as threads:
            # The top-level records replace those of the previous state, so they go after all other files.
            list(threads.map(send, [path for path in staged if path.parent != self._staging]))
            self._require_ownership()
            list(threads.map(send, [path for path in staged if path.parent == self._staging]))
            self._s3.put_object(Bucket=self._bucket, Key=self._key(_INDEX), Body=files.record_text(index).encode())
            gone, self._uploaded = self._uploaded.keys() - index["files"].keys(), index["files"]
            list(threads.map(lambda name: self._s3.delete_object(Bucket=self._bucket, Key=self._key(name)), gone))
        shutil.rmtree(self._staging)

    def _download(self) -> None:
        def fetch(name: str) -> None:
            if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
                raise DamagedError(f"{self._url}/{_INDEX} names a file outside the run: {name}")
            path, (size, changed) = self._directory.path / name, self._uploaded[name]
            path.parent.mkdir(parents=True, exist_ok=True)
            self._s3.download_file(self._bucket, self._key(name), str(path))
            if path in self._append_only and path.stat().st_size > size:  # An interrupted upload made it longer.
                os.truncate(path, size)
            os.utime(path, ns=(changed, changed))

        self._directory.restoring_file.touch()
        with ThreadPoolExecutor(_TRANSFERS) as threads:
            list(threads.map(fetch, self._uploaded))
        self._directory.restoring_file.unlink()

    def _require_ownership(self) -> None:
        if self._get(_OWNER) != self._token:
            raise _TakenOverError("another process has continued the run from it")

    def _get(self, name: str) -> bytes | None:
        try:
            return self._s3.get_object(Bucket=self._bucket, Key=self._key(name))["Body"].read()
        except self._s3.exceptions.NoSuchKey:
            return None

    def _key(self, name: str) -> str:
        return f"{self._prefix}/{name}"

    @contextlib.contextmanager
    def _as_input_error(self) -> Iterator[None]:
        from boto3.exceptions import Boto3Error
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            yield
        except (Boto3Error, BotoCoreError, ClientError, ValueError) as error:
            raise InputError(f"cannot use {self._url} ({brief(error)})", key=_KEY) from None
