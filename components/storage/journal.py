"""The write-ahead log: each stage's output, under a name made from its inputs and settings.

step-000003/generate-1f0c.../group-000017.safetensors    one prompt group, or one stage's notes on it
step-000003/generate-1f0c.../done.json                   written last: the stage is finished
step-000003/trained.json                                 the step's updates were applied; never changed
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save

from pawl.components.handles import Batch, PackedBatch, Progress, TrainedStep
from pawl.components.records import Annotation, Grade, Group, Layout, Plan, Prompt, Sample, Update
from pawl.components.storage import files

_SAMPLE_ARRAYS = ("token_ids", "loss_mask")
_SAMPLE_VALUES = [field.name for field in fields(Sample) if field.name not in (*_SAMPLE_ARRAYS, "columns")]


@dataclass(frozen=True)
class StepRecord:
    """All that a replay needs: the groups, their split into updates, the learning rates and the data cursor."""

    trained: TrainedStep
    updates: list[Update]


class Journal:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def entry(self, step: int, stage: str, *inputs: Any) -> str:
        return f"{files.step_name(step)}/{stage}-{files.digest_of(*inputs)[:16]}"

    def finish(self, entry: str, result: dict[str, Any] | None = None) -> None:
        files.write_record(self.folder / entry / "done.json", result or {})

    def result(self, entry: str) -> dict[str, Any] | None:
        """None until the stage has finished."""
        return files.read_record(self.folder / entry / "done.json")

    def write_group(self, entry: str, group: Group) -> None:
        values = [{name: getattr(sample, name) for name in _SAMPLE_VALUES} for sample in group.samples]
        arrays = {s.id: {"token_ids": s.token_ids, "loss_mask": s.loss_mask, **s.columns} for s in group.samples}
        self._write(entry, group.id, {"prompt": group.prompt, "samples": values}, arrays)

    def write_annotations(self, entry: str, groups: Iterable[Group], notes: Mapping[str, Annotation]) -> None:
        """`notes` has an annotation for the id of every sample in `groups`."""
        for group in groups:
            own = {sample.id: notes[sample.id] for sample in group.samples}
            values = {name: {"grade": note.grade, "weight": note.weight} for name, note in own.items()}
            self._write(entry, group.id, {"notes": values}, {name: note.columns for name, note in own.items()})

    def read(self, batch: Batch, group_ids: Iterable[int] | None = None) -> list[Group]:
        """The batch's groups, or some of them, with every annotation applied."""
        return [self._read_group(batch, group_id) for group_id in (batch.group_ids if group_ids is None else group_ids)]

    def plan(self, packed: PackedBatch) -> Plan:
        return [(Update(**update), Layout(**layout)) for update, layout in (self.result(packed.entry) or {})["plan"]]

    def record_trained(self, record: StepRecord) -> None:
        step = record.trained.progress.step
        files.write_record(self._trained_file(step), asdict(record.trained) | {"updates": record.updates})

    def trained(self, step: int) -> StepRecord | None:
        record = files.read_record(self._trained_file(step))
        if record is None:
            return None
        batch = Batch(step, tuple(record["batch"]["group_ids"]), tuple(record["batch"]["entries"]))
        updates = [Update(**update) for update in record["updates"]]
        return StepRecord(TrainedStep(batch, Progress(**record["progress"]), record["metrics"]), updates)

    def trained_steps(self) -> list[int]:
        return [step for step in files.steps_in(self.folder) if self._trained_file(step).exists()]

    def forget_through(self, last_step: int) -> None:
        for step in files.steps_in(self.folder):
            if step <= last_step:
                files.remove_folder(self.folder / files.step_name(step))

    def _read_group(self, batch: Batch, group_id: int) -> Group:
        record, arrays = self._read(batch.entries[0], group_id)
        samples = []
        for values in record["samples"]:
            columns = arrays[values["id"]]
            own = {name: columns.pop(name) for name in _SAMPLE_ARRAYS}
            typed = {"grade": Grade(**values["grade"]), "media": tuple(values["media"]), "columns": columns}
            samples.append(Sample(**values | own | typed))
        for entry in batch.entries[1:]:
            notes, arrays = self._read(entry, group_id)
            for index, sample in enumerate(samples):
                note = notes["notes"][sample.id]
                grade = Grade(**note["grade"]) if note["grade"] else None
                samples[index] = sample.annotated(Annotation(arrays.get(sample.id, {}), grade, note["weight"]))
        prompt = record["prompt"] | {"token_ids": tuple(record["prompt"]["token_ids"])}
        return Group(Prompt(**prompt), tuple(samples))

    def _write(
        self, entry: str, group_id: int, record: dict[str, Any], arrays: Mapping[str, Mapping[str, np.ndarray]]
    ) -> None:
        tensors = {f"{owner}/{name}": array for owner, named in arrays.items() for name, array in named.items()}
        text = json.dumps({"format": files.FORMAT_VERSION, **record}, default=asdict)
        files.write_atomically(self._group_file(entry, group_id), save(tensors, {"record": text}))

    def _read(self, entry: str, group_id: int) -> tuple[dict[str, Any], dict[str, dict[str, np.ndarray]]]:
        path = self._group_file(entry, group_id)
        arrays: dict[str, dict[str, np.ndarray]] = {}
        with safe_open(path, "np") as stored:
            for key in stored.keys():  # noqa: SIM118 (not a dict)
                owner, _, name = key.partition("/")
                arrays.setdefault(owner, {})[name] = stored.get_tensor(key)
            return files.parse_record(stored.metadata()["record"], path), arrays

    def _group_file(self, entry: str, group_id: int) -> Path:
        return self.folder / entry / f"group-{group_id:06d}.safetensors"

    def _trained_file(self, step: int) -> Path:
        return self.folder / files.step_name(step) / "trained.json"
