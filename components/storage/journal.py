"""The journal: a write-ahead log of each stage's output, under a name made from the stage's inputs and settings.

step-000003/generate-1f0c.../group-000017.safetensors    one prompt group, or one stage's annotations of it
step-000003/generate-1f0c.../done.json                   written last: the stage is finished
step-000003/trained.json                                 the step's updates were applied; never changed
ahead/generate-96-7be2.../                               asynchronous rollouts from draw 96 on, not yet in a step
"""

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from pawl.components.core import files
from pawl.components.core.handles import STAGES, Batch, Metrics, PackedBatch, Stage
from pawl.components.errors import DamagedError
from pawl.components.records import Annotation, Group, Plan, Sample
from pawl.components.storage import formats
from pawl.components.storage.formats import FinishedEntry, Json, StepRecord, Tensors

AHEAD = -1  # The step number of entries that were made ahead of their step.
_DONE = "done.json"


class Journal:
    """A run's `journal/` folder. An entry is one stage's output, and is named by its path within that folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def entry(self, step: int, stage: str, *inputs: Any) -> str:
        """Return the name of a stage's entry. `inputs` must be everything that the stage's output depends on."""
        return f"{self.step_folder(step).name}/{stage}-{files.digest_of(*inputs)[:16]}"

    def finish(self, entry: str, batch: Batch, metrics: Metrics | None = None) -> None:
        """Mark an entry as finished, once it has a file for each group of `batch`. `metrics` join the step's."""
        done = FinishedEntry([other for other in batch.entries if other != entry], batch.group_ids, metrics or {})
        files.write_record(self.folder / entry / _DONE, formats.encode_finished_entry(done))

    def write_plan(self, packed: PackedBatch, plan: Plan) -> None:
        done = FinishedEntry(packed.batch.entries, (), plan=plan)
        files.write_record(self.folder / packed.entry / _DONE, formats.encode_finished_entry(done))

    def result(self, entry: str) -> FinishedEntry | None:
        """Return the record of a finished entry, or None if its stage has not finished."""
        stored = files.read_record(self.folder / entry / _DONE)
        return formats.decode_finished_entry(stored) if stored else None

    def steps(self) -> list[int]:
        return files.steps_in(self.folder)

    def step_folder(self, step: int) -> Path:
        return self.folder / ("ahead" if step == AHEAD else files.step_name(step))

    def entries(self, step: int) -> list[str]:
        return sorted(f"{path.parent.name}/{path.name}" for path in self.step_folder(step).glob("[!.]*-*"))

    def entries_before(self, step: int, stage: Stage) -> list[str]:
        """Return the entries that stay valid when a step is run again from `stage`. A validation never does."""
        return [entry for entry in self.entries(step) if stage_of(entry) in STAGES[: STAGES.index(stage)]]

    def find_errors(self, step: int) -> Iterator[tuple[Path, str]]:
        """Yield the path and the error of a step's damaged entries, and then of all that was computed from them."""
        needs: dict[Path, set[str]] = {}
        intact: set[str] = set()
        for entry in self.entries(step):
            try:
                if done := self.result(entry):
                    self.require_intact(entry, done)
                    intact.add(entry)
                    needs[self.folder / entry] = set(done.needs)
            except DamagedError as error:
                yield self.folder / entry, str(error)
        try:
            if record := self.trained(step):
                needs[self.trained_file(step)] = set(record.trained.batch.entries)
        except DamagedError as error:
            yield self.trained_file(step), str(error)
        for path, needed in needs.items():
            if needed - intact:
                yield path, f"{self.folder / min(needed - intact)} is missing or damaged"

    def require_intact(self, entry: str, done: FinishedEntry) -> None:
        """Raise `DamagedError` if a file of a finished entry is missing or does not match its hash."""
        for group_id in done.group_ids:
            self._read(entry, group_id, with_teacher_outputs=True)

    def write_group(self, entry: str, group: Group) -> None:
        self._write(entry, group.id, *formats.encode_group(group))

    def samples_so_far(self, entry: str, group_id: int) -> tuple[Sample, ...]:
        """Return the samples of a group that an unfinished entry already has, or none if the file is damaged."""
        try:
            return formats.decode_group(*self._read(entry, group_id)).samples
        except DamagedError:
            return ()

    def media(self, entry: str) -> set[str]:
        """Return the hashes of the images that an entry's intact files refer to."""
        found: set[str] = set()
        for path in (self.folder / entry).glob("group-*.safetensors"):
            with contextlib.suppress(DamagedError):
                found |= formats.media_of(
                    self._read(entry, int(path.stem.removeprefix("group-")), with_routes=False)[0]
                )
        return found

    def take_over(self, source: str, entry: str, group_ids: Iterable[int]) -> None:
        """Link the groups' files from `source`, which was made ahead of its step, into `entry`."""
        for group_id in group_ids:
            self._group_file(entry, group_id).unlink(missing_ok=True)
            files.link_or_copy(self._group_file(source, group_id), self._group_file(entry, group_id))

    def write_annotations(self, entry: str, groups: Iterable[Group], notes: Mapping[str, Annotation]) -> None:
        """Write a file for each group. `notes` must have an annotation for the id of every sample in `groups`."""
        for group in groups:
            self._write(entry, group.id, *formats.encode_annotations({x.id: notes[x.id] for x in group.samples}))

    def read(
        self,
        batch: Batch,
        group_ids: Iterable[int] | None = None,
        with_teacher_outputs: bool = False,
        with_routes: bool = True,
    ) -> list[Group]:
        """Return the batch's groups, or only those in `group_ids`, with every annotation applied."""
        groups = []
        for group_id in batch.group_ids if group_ids is None else group_ids:
            group = formats.decode_group(*self._read(batch.entries[0], group_id, with_routes=with_routes))
            for entry in batch.entries[1:]:
                group = group.annotated(formats.decode_annotations(*self._read(entry, group_id, with_teacher_outputs)))
            groups.append(group)
        return groups

    def plan(self, packed: PackedBatch) -> Plan:
        return self._finished(packed.entry).plan or []

    def metrics(self, batch: Batch) -> Metrics:
        """Return the metrics that the batch's stages recorded when they finished."""
        return {name: x for entry in batch.entries for name, x in self._finished(entry).metrics.items()}

    def record_trained(self, record: StepRecord) -> None:
        files.write_record(self.trained_file(record.trained.progress.step), formats.encode_step(record))

    def trained(self, step: int) -> StepRecord | None:
        stored = files.read_record(self.trained_file(step))
        return formats.decode_step(stored) if stored else None

    def trained_file(self, step: int) -> Path:
        return self.step_folder(step) / "trained.json"

    def trained_steps(self) -> list[int]:
        return [step for step in self.steps() if self.trained_file(step).exists()]

    def reopen(self, batch: Batch) -> None:
        """Mark the batch's sampling as unfinished, and delete every entry that was computed from its samples."""
        stale = {batch.entries[0]}
        while derived := {x for x in self.entries(batch.step) if (done := self.result(x)) and stale & set(done.needs)}:
            for entry in derived:
                files.remove_folder(self.folder / entry)
            stale |= derived
        (self.folder / batch.entries[0] / _DONE).unlink()

    def forget_from(self, step: int, stage: Stage) -> None:
        """Delete an untrained step's entries from `stage` on, so that those stages run again."""
        for entry in set(self.entries(step)) - set(self.entries_before(step, stage)):
            files.remove_folder(self.folder / entry)

    def forget_after(self, step: int) -> None:
        """Delete all that was sampled from the weights after this step, which a fork may have from its parent."""
        self.forget_from(step, "train")
        for later in self.steps():
            if later > step:
                files.remove_folder(self.step_folder(later))

    def forget_ahead(self, before_draw: float = math.inf) -> None:
        for entry in self.entries(AHEAD):
            if int(stage_of(entry).rpartition("-")[2]) < before_draw:
                files.remove_folder(self.folder / entry)

    def forget_through(self, last_step: int) -> None:
        for step in self.steps():
            if step <= last_step:
                files.remove_folder(self.step_folder(step))

    def _finished(self, entry: str) -> FinishedEntry:
        if (done := self.result(entry)) is None:
            raise DamagedError(f"{self.folder / entry} is missing")
        return done

    def _write(self, entry: str, group_id: int, record: Json, tensors: Tensors) -> None:
        text = files.record_text(record | formats.tensor_hashes(tensors))
        # `finish` syncs the folder once for all the groups.
        files.write_atomically(self._group_file(entry, group_id), save(tensors, {"record": text}), sync_folder=False)

    def _read(
        self, entry: str, group_id: int, with_teacher_outputs: bool = False, with_routes: bool = True
    ) -> tuple[Json, Tensors]:
        wanted = {formats.TEACHER_PREFIX: with_teacher_outputs, formats.ROUTES_PREFIX: with_routes}
        path, skipped = self._group_file(entry, group_id), tuple(prefix for prefix in wanted if not wanted[prefix])
        try:
            with safe_open(path, "np") as stored:
                tensors = {key: stored.get_tensor(key) for key in list(stored.keys()) if not key.startswith(skipped)}
                record = files.parse_record((stored.metadata() or {}).get("record", ""), path)
        except (FileNotFoundError, SafetensorError, TypeError):
            raise DamagedError(f"{path} is missing or damaged") from None
        if not formats.has_intact_tensors(record, tensors, skipped):
            raise DamagedError(f"{path} does not match its hash")
        return record, tensors

    def _group_file(self, entry: str, group_id: int) -> Path:
        return self.folder / entry / f"group-{group_id:06d}.safetensors"


def stage_of(entry: str) -> str:
    return entry.partition("/")[2].rpartition("-")[0]
