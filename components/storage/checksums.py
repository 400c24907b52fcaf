"""`checksums.jsonl`: hashes of the files that have no room for one of their own. A path's last line counts."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from pawl.components.storage import files
from pawl.components.storage.lines import Lines


class Checksums(Lines):
    def record(self, paths: Iterable[Path]) -> None:
        for path in paths:
            self.add({"path": self._name(path), "sha256": files.hash_file(path)})

    def forget(self, paths: Iterable[Path]) -> None:
        """Before the files are changed or removed on purpose."""
        for path in paths:
            self.add({"path": self._name(path), "sha256": None})

    def current(self) -> dict[str, str]:
        latest = {line["path"]: line["sha256"] for line in self.read()}
        return {name: digest for name, digest in latest.items() if digest}

    def faults(self, *folders: Path) -> Iterator[str]:
        """Of the files in these folders, or of all."""
        starts = tuple(f"{self._name(folder)}/" for folder in folders) or ""
        for name, digest in self.current().items():
            if name.startswith(starts) and (fault := file_fault(self.path.parent / name, digest)):
                yield fault

    def _name(self, path: Path) -> str:
        return path.relative_to(self.path.parent).as_posix()


def file_fault(path: Path, sha256: str) -> str | None:
    if not path.is_file():
        return f"{path} is missing"
    return None if files.hash_file(path) == sha256 else f"{path} does not match its hash"
