"""Times a step's reads and writes of the journal: `python -m benchmarks.journal RUN_DIR`.

It makes every read and write of the run's newest journalled step again, on the same disk, in one process.
"""

import argparse
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from pawl.components.core.handles import PackedBatch
from pawl.components.records import Annotation, samples_of
from pawl.components.storage.journal import Journal, StepRecord, stage_of
from pawl.components.storage.run_directory import RunDirectory

_REPEATS = 9


def _seconds(source: Journal, record: StepRecord, folder: Path) -> float:
    whole, journal = record.trained.batch, Journal(folder)
    batch = replace(whole, entries=whole.entries[:1])
    groups = source.read(batch)
    # Every later stage writes all the columns here, which is more than any does.
    notes = {sample.id: Annotation(sample.columns, sample.grade) for sample in samples_of(source.read(whole))}
    pack = next(entry for entry in source.entries(whole.step) if stage_of(entry) == "pack")
    plan = source.plan(PackedBatch(whole, pack))

    began = time.perf_counter()
    for group in groups:
        journal.write_group(batch.entries[0], group)
    journal.finish(batch.entries[0], batch)
    for entry in whole.entries[1:]:
        journal.write_annotations(entry, journal.read(batch), notes)
        journal.finish(entry, batch)
        batch = batch.extended(entry)
    for _ in ("pack", "train", "report"):
        journal.read(batch)
    journal.write_plan(PackedBatch(batch, pack), plan)
    journal.plan(PackedBatch(batch, pack))
    journal.record_trained(record)
    journal.forget_through(whole.step)
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_dir", type=Path)
    directory = RunDirectory.existing(parser.parse_args().run_dir)
    record = directory.journal.trained(max(directory.journal.trained_steps(), default=0))
    if record is None:
        parser.error("its journal holds no step")
    with tempfile.TemporaryDirectory(prefix=".", dir=directory.path) as scratch:
        cost = statistics.median(_seconds(directory.journal, record, Path(scratch)) for _ in range(_REPEATS))
    step = statistics.median(line["timing/train/total_step_time"] for line in directory.metrics.read() if line["step"])
    print(f"The journal takes {cost * 1000:.0f} ms of a {step:.1f} s step: {cost / step:.2%}.")


if __name__ == "__main__":
    main()
