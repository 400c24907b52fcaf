"""Gets files to the nodes that lack them through the run directory, the only storage that the nodes must share.

.shipped/start-1f0c.../     code and rows, for one start of the run: the next start takes them as they are then
.shipped/model-9a41.../     a model, kept until the run has finished
"""

import contextlib
import shutil
from collections.abc import Callable
from pathlib import Path
from uuid import uuid4

from pawl.components.core.files import digest_of, replacing_folder, stamps
from pawl.components.errors import InputError
from pawl.components.runs.file_bundles import PROJECT_MB, FileBundle
from pawl.components.storage.run_directory import RunDirectory
from pawl.infra.cluster.reservation import Reservation
from pawl.infra.process.stop import Stop


class FileStager:
    """Copies code, templates and models into the run directory for the nodes that lack them."""

    def __init__(
        self, directory: RunDirectory, bundles: Callable[[], list[FileBundle]], stop: Stop, note: Callable[[str], None]
    ) -> None:
        self.locations: dict[str, Path] = {}  # Where the workers find each file that the recipe names.
        self.working_folder = Path.cwd()  # Workers use it too, so that module names and relative paths agree.
        self._root = directory.path / ".shipped"
        self.folder = self._root / f"start-{uuid4().hex}"
        self._directory, self._list_bundles, self._stop, self._notify = directory, bundles, stop, note
        self._not_copied: list[FileBundle] | None = None  # The bundles that no node has lacked so far.

    def __enter__(self) -> "FileStager":
        self._remove("start-*")
        self.folder.mkdir(parents=True)
        return self

    def __exit__(self, *_: object) -> None:
        self._remove("*" if self._directory.is_finished() else "start-*")
        with contextlib.suppress(OSError):
            self._root.rmdir()

    def supply(self, reservation: Reservation) -> None:
        """Copy each bundle that a reserved node lacks or has in another version. All workers then use the copy."""
        if not reservation.remote_nodes:
            return
        if self._not_copied is None:
            self._not_copied = self._list_bundles()
        queries = [(x.folder, x.compared, not x.is_immutable) for x in self._not_copied]
        answers = reservation.ask_remote_nodes(stamps, [(self.folder, [Path()], False), *queries])
        if blind := [address for address, found in answers.items() if found[0] is None]:
            hint = "Choose a --run-dir on storage that every node has at the same path."
            raise InputError(f"Node {blind[0]} cannot see {self._directory.path}.", hint=hint)
        for index, (bundle, ours) in enumerate(zip(list(self._not_copied), stamps(queries), strict=True), 1):
            folder = bundle.folder
            if lacking := [address for address, found in answers.items() if found[index] != ours]:
                folder = self._copy(bundle, digest_of(str(folder), ours)[:16], lacking[0])
                self._not_copied.remove(bundle)
            self.locations |= {name: folder / file for name, file in bundle.names.items()}

    def _copy(self, bundle: FileBundle, key: str, node: str) -> Path:
        target = self._root / f"model-{key}" if bundle.kind == "model" else self.folder / key
        if bundle.problems:
            raise InputError(f"Node {node} needs a copy of {bundle.folder}. {' '.join(bundle.problems)}")
        if not target.exists():
            what = bundle.folder / bundle.files[0] if len(bundle.files) == 1 else bundle.folder
            self._notify(f"Node {node} lacks {what}, or has another version: workers get a copy in the run directory.")
            if bundle.left_out:
                self._notify(f"The copy has room for {PROJECT_MB} MB, so it lacks the {bundle.left_out} largest files.")
            if keys := ", ".join(map(str, bundle.key_files)):
                self._notify(f"The copy lacks {keys}, since key files are not shared.")
            with replacing_folder(target) as partial:
                for file in bundle.files:
                    self._stop.check()
                    (partial / file).parent.mkdir(parents=True, exist_ok=True)
                    with contextlib.suppress(FileNotFoundError):  # A project has files that come and go.
                        shutil.copy(bundle.folder / file, partial / file)
        if bundle.kind == "code" and bundle.folder == self.working_folder:
            self.working_folder = target
        return target

    def _remove(self, pattern: str) -> None:
        for folder in self._root.glob(pattern):
            shutil.rmtree(folder, ignore_errors=True)
