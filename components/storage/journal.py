"""The write-ahead log: each stage's output, under a name made from its inputs and settings.

step-000003/generate-1f0c.../group-000017.safetensors    one prompt group, or one stage's notes on it
step-000003/generate-1f0c.../done.json                   written last: the stage is finished
step-000003/trained.json                                 the step's updates were applied; never changed
ahead/generate-96-7be2.../                               from draw 96 on, for a step that has yet to take it over
"""

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from pawl.components.errors import DamagedError
from pawl.components.handles import STAGES, Batch, Metrics, PackedBatch, Progress, Stage, TrainedStep
from pawl.components.records import Annotation, EpisodeRecord, Grade, Group, Layout, Plan, Prompt, Sample, Update
from pawl.components.storage import files

AHEAD = -1  # In place of a step.
_DONE = "done.json"
_SAMPLE_ARRAYS = ("token_ids", "loss_mask")
_SAMPLE_VALUES = [field.name for field in fields(Sample) if field.name not in (*_SAMPLE_ARRAYS, "columns", "teaching")]
_TEACHING = "teaching:"  # Before a sample's id. These arrays have a hash of their own, so that they can stay unread.


@dataclass(frozen=True)
class StepRecord:
    """All that a replay needs: the groups, their split into updates, the learning rates and the data cursor."""

    trained: TrainedStep
    updates: list[Update]


class Journal:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def entry(self, step: int, stage: str, *inputs: Any) -> str:
        return f"{self.step_folder(step).name}/{stage}-{files.digest_of(*inputs)[:16]}"

    def finish(self, entry: str, batch: Batch, figures: Metrics | None = None) -> None:
        """`batch` is what the stage was given. It wrote a file for each group. `figures` join the step's metrics."""
        needs = [other for other in batch.entries if other != entry]
        record = {"needs": needs, "groups": batch.group_ids, "figures": figures or {}}
        files.write_record(self.folder / entry / _DONE, record)

    def write_plan(self, packed: PackedBatch, plan: Plan) -> None:
        record = {"needs": packed.batch.entries, "groups": (), "plan": plan}
        files.write_record(self.folder / packed.entry / _DONE, record)

    def result(self, entry: str) -> dict[str, Any] | None:
        """None until the stage has finished."""
        return files.read_record(self.folder / entry / _DONE)

    def steps(self) -> list[int]:
        return files.steps_in(self.folder)

    def step_folder(self, step: int) -> Path:
        return self.folder / ("ahead" if step == AHEAD else files.step_name(step))

    def entries(self, step: int) -> list[str]:
        return sorted(f"{path.parent.name}/{path.name}" for path in self.step_folder(step).glob("[!.]*-*"))

    def entries_before(self, step: int, stage: Stage) -> list[str]:
        """The step's entries that stay valid when it is run again from `stage`. Its validation does not."""
        return [entry for entry in self.entries(step) if stage_of(entry) in STAGES[: STAGES.index(stage)]]

    def faults(self, step: int) -> Iterator[tuple[Path, str]]:
        """What cannot be trusted, and why: damaged entries, and then all that was made from them."""
        needs: dict[Path, set[str]] = {}
        sound: set[str] = set()
        for entry in self.entries(step):
            try:
                if done := self.result(entry):
                    for group_id in done["groups"]:
                        self._read(entry, group_id, with_teaching=True)
                    sound.add(entry)
                    needs[self.folder / entry] = set(done["needs"])
            except DamagedError as error:
                yield self.folder / entry, str(error)
        try:
            if record := self.trained(step):
                needs[self.trained_file(step)] = set(record.trained.batch.entries)
        except DamagedError as error:
            yield self.trained_file(step), str(error)
        for path, needed in needs.items():
            if needed - sound:
                yield path, f"{self.folder / min(needed - sound)} is missing or damaged"

    def write_group(self, entry: str, group: Group) -> None:
        values = [{name: getattr(sample, name) for name in _SAMPLE_VALUES} for sample in group.samples]
        arrays = {s.id: {"token_ids": s.token_ids, "loss_mask": s.loss_mask, **s.columns} for s in group.samples}
        self._write(entry, group.id, {"prompt": group.prompt, "samples": values}, arrays)

    def samples_so_far(self, entry: str, group_id: int) -> tuple[Sample, ...]:
        """What an unfinished entry has of this group. If that is damaged, it has nothing."""
        try:
            return self._read_group(Batch(AHEAD, (group_id,), (entry,)), group_id).samples
        except DamagedError:
            return ()

    def media(self, entry: str) -> set[str]:
        """The images that the entry's sound files refer to."""
        found: set[str] = set()
        for path in (self.folder / entry).glob("group-*.safetensors"):
            with contextlib.suppress(DamagedError):
                record = self._read(entry, int(path.stem.removeprefix("group-")))[0]
                found.update(*(x.get("media", ()) for x in (record.get("prompt", {}), *record.get("samples", ()))))
        return found

    def take_over(self, source: str, entry: str, group_ids: Iterable[int]) -> None:
        """Give an entry the files of one that was made ahead."""
        for group_id in group_ids:
            self._group_file(entry, group_id).unlink(missing_ok=True)
            files.link_or_copy(self._group_file(source, group_id), self._group_file(entry, group_id))

    def write_annotations(self, entry: str, groups: Iterable[Group], notes: Mapping[str, Annotation]) -> None:
        """`notes` has an annotation for the id of every sample in `groups`."""
        for group in groups:
            own = {sample.id: notes[sample.id] for sample in group.samples}
            values = {name: {"grade": note.grade, "weight": note.weight} for name, note in own.items()}
            arrays = {name: note.columns for name, note in own.items()}
            arrays |= {_TEACHING + name: note.teaching for name, note in own.items()}
            self._write(entry, group.id, {"notes": values}, arrays)

    def read(self, batch: Batch, group_ids: Iterable[int] | None = None, with_teaching: bool = False) -> list[Group]:
        """The batch's groups, or some of them, with every annotation applied."""
        return [
            self._read_group(batch, id, with_teaching) for id in (batch.group_ids if group_ids is None else group_ids)
        ]

    def plan(self, packed: PackedBatch) -> Plan:
        return [(Update(**update), Layout(**layout)) for update, layout in self._finished(packed.entry)["plan"]]

    def figures(self, batch: Batch) -> Metrics:
        return {name: x for entry in batch.entries for name, x in self._finished(entry)["figures"].items()}

    def record_trained(self, record: StepRecord) -> None:
        step = record.trained.progress.step
        files.write_record(self.trained_file(step), asdict(record.trained) | {"updates": record.updates})

    def trained(self, step: int) -> StepRecord | None:
        record = files.read_record(self.trained_file(step))
        if record is None:
            return None
        batch = Batch(**record["batch"] | {"entries": tuple(record["batch"]["entries"])})
        updates = [Update(**update) for update in record["updates"]]
        return StepRecord(TrainedStep(batch, Progress(**record["progress"]), record["metrics"]), updates)

    def trained_file(self, step: int) -> Path:
        return self.step_folder(step) / "trained.json"

    def trained_steps(self) -> list[int]:
        return [step for step in self.steps() if self.trained_file(step).exists()]

    def reopen(self, batch: Batch) -> None:
        """Let the batch's samples be added to, and forget all that was made from them."""
        stale = {batch.entries[0]}
        while made := {x for x in self.entries(batch.step) if stale & set((self.result(x) or {}).get("needs", ()))}:
            for entry in made:
                files.remove_folder(self.folder / entry)
            stale |= made
        (self.folder / batch.entries[0] / _DONE).unlink()

    def forget_from(self, step: int, stage: Stage) -> None:
        """So that an untrained step is run again from that stage."""
        for entry in set(self.entries(step)) - set(self.entries_before(step, stage)):
            files.remove_folder(self.folder / entry)

    def forget_after(self, step: int) -> None:
        """Forget what was sampled from the weights after this step. A fork may have that from its parent."""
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

    def _finished(self, entry: str) -> dict[str, Any]:
        done = self.result(entry)
        if done is None:
            raise DamagedError(f"{self.folder / entry} is missing")
        return done

    def _read_group(self, batch: Batch, group_id: int, with_teaching: bool = False) -> Group:
        record, arrays = self._read(batch.entries[0], group_id)
        samples = []
        for values in record["samples"]:
            columns = arrays[values["id"]]
            own = {name: columns.pop(name) for name in _SAMPLE_ARRAYS}
            typed = {"grade": Grade(**values["grade"]), "media": tuple(values["media"]), "columns": columns}
            typed["restarts"] = tuple(map(tuple, values["restarts"]))
            typed["episode"] = values["episode"] and EpisodeRecord(**values["episode"])
            samples.append(Sample(**values | own | typed))
        for entry in batch.entries[1:]:
            notes, arrays = self._read(entry, group_id, with_teaching)
            for index, sample in enumerate(samples):
                note = notes["notes"][sample.id]
                grade = Grade(**note["grade"]) if note["grade"] else None
                columns, teaching = arrays.get(sample.id, {}), arrays.get(_TEACHING + sample.id, {})
                samples[index] = sample.annotated(Annotation(columns, grade, note["weight"], teaching))
        prompt = record["prompt"] | {"token_ids": tuple(record["prompt"]["token_ids"])}
        prompt["media"] = tuple(prompt.get("media", ()))
        return Group(Prompt(**prompt), tuple(samples))

    def _write(
        self, entry: str, group_id: int, record: dict[str, Any], arrays: Mapping[str, Mapping[str, np.ndarray]]
    ) -> None:
        tensors = {f"{owner}/{name}": array for owner, named in arrays.items() for name, array in named.items()}
        text = files.record_text(record | _digests(tensors))
        # `finish` syncs the folder once for all the groups.
        files.write_atomically(self._group_file(entry, group_id), save(tensors, {"record": text}), sync_folder=False)

    def _read(
        self, entry: str, group_id: int, with_teaching: bool = False
    ) -> tuple[dict[str, Any], dict[str, dict[str, np.ndarray]]]:
        path = self._group_file(entry, group_id)
        try:
            with safe_open(path, "np") as stored:
                keys = [key for key in list(stored.keys()) if with_teaching or not key.startswith(_TEACHING)]
                tensors = {key: stored.get_tensor(key) for key in keys}
                record = files.parse_record((stored.metadata() or {}).get("record", ""), path)
        except (FileNotFoundError, SafetensorError, TypeError):
            raise DamagedError(f"{path} is missing or damaged") from None
        found = _digests(tensors)
        if any(record.get(name) != found.get(name) for name in ("tensors", "teaching")[: 1 + with_teaching]):
            raise DamagedError(f"{path} does not match its hash")
        arrays: dict[str, dict[str, np.ndarray]] = {}
        for key, tensor in tensors.items():
            owner, _, name = key.partition("/")
            arrays.setdefault(owner, {})[name] = tensor
        return record, arrays

    def _group_file(self, entry: str, group_id: int) -> Path:
        return self.folder / entry / f"group-{group_id:06d}.safetensors"


def stage_of(entry: str) -> str:
    return entry.partition("/")[2].rpartition("-")[0]


def _digests(tensors: Mapping[str, np.ndarray]) -> dict[str, str]:
    teaching = {key: tensor for key, tensor in tensors.items() if key.startswith(_TEACHING)}
    digests = {"tensors": files.arrays_digest({key: x for key, x in tensors.items() if key not in teaching})}
    return digests | ({"teaching": files.arrays_digest(teaching)} if teaching else {})
