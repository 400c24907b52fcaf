"""Getting files to the nodes that lack them, by way of the run directory, which is all that the nodes must share.

.shipped/start-1f0c.../     code and rows, for one start of the run: the next start takes them as they are then
.shipped/model-9a41.../     a model, kept until the run has finished
"""

import contextlib
import shutil
from collections.abc import Callable
from pathlib import Path
from uuid import uuid4

from pawl.components.cargo import PROJECT_MB, Cargo
from pawl.components.errors import InputError
from pawl.components.storage.files import digest_of, replacing_folder, stamps
from pawl.components.storage.run_directory import RunDirectory
from pawl.infra.reservation import Reservation
from pawl.infra.stop import Stop


class Shipment:
    def __init__(
        self, directory: RunDirectory, list_cargo: Callable[[], list[Cargo]], stop: Stop, note: Callable[[str], None]
    ) -> None:
        self.places: dict[str, Path] = {}  # For `relocated`.
        self.working_folder = Path.cwd()  # The workers' too, so that module names and relative paths mean the same.
        self._root = directory.path / ".shipped"
        self.folder = self._root / f"start-{uuid4().hex}"
        self._directory, self._list_cargo, self._stop, self._note = directory, list_cargo, stop, note
        self._in_place: list[Cargo] | None = None  # What every node so far has had.

    def __enter__(self) -> "Shipment":
        self._remove("start-*")
        self.folder.mkdir(parents=True)
        return self

    def __exit__(self, *_: object) -> None:
        self._remove("*" if self._directory.is_finished() else "start-*")
        with contextlib.suppress(OSError):
            self._root.rmdir()

    def supply(self, reservation: Reservation) -> None:
        """Copy what any of these nodes lacks. All workers then use the copy."""
        if not reservation.remote_nodes:
            return
        if self._in_place is None:
            self._in_place = self._list_cargo()
        questions = [(x.folder, x.compared, not x.is_immutable) for x in self._in_place]
        answers = reservation.ask_remote_nodes(stamps, [(self.folder, [Path()], False), *questions])
        if blind := [address for address, found in answers.items() if found[0] is None]:
            raise InputError(
                f"Node {blind[0]} cannot see {self._directory.path}. Choose a --run-dir on storage that every node "
                "has at the same path."
            )
        for index, (cargo, ours) in enumerate(zip(list(self._in_place), stamps(questions), strict=True), 1):
            folder = cargo.folder
            if lacking := [address for address, found in answers.items() if found[index] != ours]:
                folder = self._copy(cargo, digest_of(str(folder), ours)[:16], lacking[0])
                self._in_place.remove(cargo)
            self.places |= {name: folder / file for name, file in cargo.names.items()}

    def _copy(self, cargo: Cargo, key: str, node: str) -> Path:
        target = self._root / f"model-{key}" if cargo.kind == "model" else self.folder / key
        if not target.exists():
            what = cargo.folder / cargo.files[0] if len(cargo.files) == 1 else cargo.folder
            self._note(
                f"Node {node} lacks {what}, or has another version: the workers get a copy in the run directory."
            )
            if cargo.left_out:
                self._note(f"The copy has room for {PROJECT_MB} MB, so it lacks the {cargo.left_out} largest files.")
            with replacing_folder(target) as partial:
                for file in cargo.files:
                    self._stop.check()
                    (partial / file).parent.mkdir(parents=True, exist_ok=True)
                    with contextlib.suppress(FileNotFoundError):  # A project has files that come and go.
                        shutil.copy(cargo.folder / file, partial / file)
        if cargo.kind == "code" and cargo.folder == self.working_folder:
            self.working_folder = target
        return target

    def _remove(self, pattern: str) -> None:
        for folder in self._root.glob(pattern):
            shutil.rmtree(folder, ignore_errors=True)
