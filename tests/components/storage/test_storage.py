import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from pawl.components.config.schema import CheckpointSettings
from pawl.components.core import files
from pawl.components.core.handles import Batch, Progress, TrainedStep
from pawl.components.errors import InputError
from pawl.components.records import Annotation, Grade, Group, Prompt
from pawl.components.runs.forks import forkable_steps
from pawl.components.runs.inputs import open_inputs
from pawl.components.runs.resume import start_or_resume
from pawl.components.runs.retention import prune_checkpoints
from pawl.components.storage.journal import StepRecord, stage_of
from pawl.components.storage.recovery import RecoveredState, repair
from pawl.components.storage.run_directory import RunDirectory
from tests.reference import uneven_samples
from tests.tiny import save_tiny_model, write_rows


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "run").mkdir()
    return RunDirectory(tmp_path / "run")


def save(directory, step, rank=0, size=1):
    def write(folder):
        (folder / f"weights-{rank}").write_text("whole")
        return [folder / f"weights-{rank}"]

    directory.checkpoints.write_part(Progress(step, step), write, rank, size)


def take_step(directory, step, accuracy=None):
    """Leave all that a finished step leaves."""
    journal, batch = directory.journal, Batch(step, (0,), ())
    group = Group(Prompt(0, 0, "", {}, (1,)), tuple(uneven_samples(groups=1)))
    for stage in ("generate", "score", "advantage"):
        entry = journal.entry(step, stage)
        journal.write_group(entry, group)
        journal.finish(entry, batch)
        batch = batch.extended(entry)
    journal.record_trained(StepRecord(TrainedStep(batch, Progress(step, step), {}), []))
    files.write_lines(directory.rollouts_file(step), [{}])
    directory.metrics.append(step, {"validation/accuracy": accuracy})


@pytest.fixture
def six_steps(directory):
    for step in range(1, 7):
        take_step(directory, step)
    save(directory, 2)
    save(directory, 4)
    return directory


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-3] ^= 1
    path.write_bytes(content)


HARM = {"missing": Path.unlink, "cut": lambda path: os.truncate(path, 3), "flipped": flip_a_bit}


def test_a_group_comes_back_from_the_journal_with_its_annotations(directory):
    journal, prompt = directory.journal, Prompt(0, 3, "caf\u00e9", {"answer": "007", "more": [None]}, (1, 2))
    samples = [
        replace(s, columns={"a": s.spread(0.1)}, media=("x",), completion="\0") for s in uneven_samples(groups=1)
    ]
    group, grade = Group(prompt, tuple(samples)), Grade(0.1 + 0.2, {"part": 1.0})
    batch = Batch(1, (0,), (journal.entry(1, "generate"), journal.entry(1, "score"), journal.entry(1, "logprob")))
    journal.write_group(batch.entries[0], group)
    journal.write_annotations(batch.entries[1], [group], {s.id: Annotation(grade=grade, weight=0.0) for s in samples})
    journal.write_annotations(
        batch.entries[2], [group], {s.id: Annotation({"b/c": s.spread(-np.inf)}) for s in samples}
    )
    assert journal.result(batch.entries[0]) is None

    (read,) = journal.read(batch)
    assert read.prompt == prompt
    for got, sample in zip(read.samples, samples, strict=True):
        expected = sample.annotated(Annotation({"b/c": sample.spread(-np.inf)}, grade, 0.0))
        np.testing.assert_equal(vars(got), vars(expected))


def test_a_checkpoint_is_in_place_only_when_every_rank_has_written(directory):
    save(directory, 1, rank=1, size=2)
    assert directory.checkpoints.steps() == []
    save(directory, 1, rank=0, size=2)
    assert sorted(directory.checkpoints.manifest(1).files) == ["weights-0", "weights-1"]
    save(directory, 2, rank=0, size=2)
    directory.metrics.append(1, {})
    assert repair(directory, print).checkpoint.step == 1
    assert [path.name for path in directory.checkpoints.folder.glob("*step*")] == ["step-000001"]


def test_a_sound_directory_needs_no_repair(six_steps):
    assert repair(six_steps, pytest.fail) == RecoveredState(Progress(4, 4), Progress(6, 6))


@pytest.mark.parametrize("harm", HARM)
@pytest.mark.parametrize("name", ["weights-0", "manifest.json"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before_and_no_step_is_lost(six_steps, name, harm):
    notes = []
    HARM[harm](six_steps.checkpoints.path(4) / name)
    assert repair(six_steps, notes.append) == RecoveredState(Progress(2, 2), Progress(6, 6))
    assert f"step-000004/{name}" in notes[0]
    assert len(list(six_steps.damaged_folder.glob("*/checkpoints/step-000004"))) == 1


@pytest.mark.parametrize("harm", HARM)
@pytest.mark.parametrize(
    ("pattern", "kept"),
    [
        ("generate-*/group-*", []),
        ("score-*/group-*", ["generate"]),
        ("score-*/done.json", ["generate"]),
        ("trained.json", ["advantage", "generate", "score"]),
    ],
)
def test_a_damaged_journal_takes_the_run_back_to_the_stage_before(six_steps, pattern, kept, harm):
    notes, journal = [], six_steps.journal
    HARM[harm](next(journal.step_folder(5).glob(pattern)))
    assert repair(six_steps, notes.append) == RecoveredState(Progress(4, 4), Progress(4, 4))
    assert any("newest sound state is step 4" in note for note in notes)
    assert [stage_of(entry) for entry in journal.entries(5) if journal.result(entry)] == kept
    assert (journal.entries(6), six_steps.metrics.last_step(), max(six_steps.rollouts_files())) == ([], 4, 4)
    assert repair(six_steps, pytest.fail).trained.step == 4


def test_lost_lines_of_metrics_do_not_cost_a_sound_checkpoint(six_steps):
    six_steps.journal.forget_through(2)
    six_steps.metrics.path.unlink()
    with pytest.raises(InputError, match=r"metrics\.jsonl has lost"):
        repair(six_steps, print)
    assert six_steps.checkpoints.complete() == [2, 4]


@pytest.mark.parametrize(
    ("settings", "checkpoints", "journal"),
    [
        ({"keep": 2}, [8, 10], [9, 10]),
        ({"keep": 1, "keep_best": 1}, [4, 10], []),
        ({"keep": 2, "keep_best": 2}, [2, 4, 8, 10], [9, 10]),
        ({"keep": 3, "keep_best": 1, "higher_is_better": False}, [6, 8, 10], [9, 10]),
    ],
)
def test_retention_keeps_the_newest_and_the_best_and_journal_for_one_to_fall_back_on(
    directory, settings, checkpoints, journal
):
    for step in range(1, 11):
        take_step(directory, step, {2: 0.9, 4: 0.9, 6: 0.1, 10: 0.5}.get(step))
        if step % 2 == 0:
            save(directory, step)
            prune_checkpoints(RunDirectory(directory.path), CheckpointSettings(**settings), step)
    assert (directory.checkpoints.steps(), directory.journal.steps()) == (checkpoints, journal)
    assert forkable_steps(directory) == sorted({0, *checkpoints, *journal})


def test_a_checkpoint_is_not_removed_for_a_successor_that_is_incomplete_or_unreported(six_steps):
    os.truncate(six_steps.checkpoints.path(4) / "weights-0", 1)
    save(six_steps, 7)
    prune_checkpoints(six_steps, CheckpointSettings(keep=1), finished_step=6)
    assert (six_steps.checkpoints.steps(), six_steps.journal.steps()[0]) == ([2, 4, 7], 1)


def test_a_torn_line_of_metrics_is_dropped(directory):
    directory.metrics.append(1, {"a": None})
    with directory.metrics.path.open("a") as stream:
        stream.write('{"step": 2, "a')
    assert directory.metrics.last_step() == 1
    directory.metrics.drop_torn_line()
    directory.metrics.append(2, {"a": 1.0})
    assert directory.metrics.read() == [{"step": 1, "a": None}, {"step": 2, "a": 1.0}]


def test_a_newer_format_is_refused(tmp_path):
    files.write_record(tmp_path / "record.json", {"format": 99})
    with pytest.raises(InputError, match="format 99"):
        files.read_record(tmp_path / "record.json")


def test_a_directory_has_one_owner_and_is_never_somebody_elses_folder(directory):
    with directory.owned(), pytest.raises(InputError, match="in use"), RunDirectory(directory.path).owned():
        pass
    assert not directory.is_in_use()
    (directory.path / "thesis.tex").touch()
    with pytest.raises(InputError, match="not a Pawl run"), directory.owned():
        pass


def test_a_trained_run_takes_other_resources_but_not_other_maths_data_or_weights(directory, recipe_with, tmp_path):
    start_or_resume(directory, open_inputs(recipe_with("seed=9")), print)
    start_or_resume(directory, open_inputs(recipe_with()), print)  # Nothing is trained yet.
    save(directory, 2)
    directory.metrics.append(2, {})
    stored = (directory.path / "recipe.yaml").read_text()
    for override, named in {
        "train.optimizer.lr=1": "train.optimizer.lr was 0.003 and is now 1.0",
        f"data.train={write_rows(tmp_path / 'other.jsonl', [{'prompt': 'a'}])}": "training data differs",
        f"model.name={save_tiny_model(tmp_path / 'other', seed=1)}": "model differs",
        "model.chat_template=none": "tokenizer differs",
        "train.steps=1": "2 steps already",
    }.items():
        with pytest.raises(InputError, match=named):
            start_or_resume(directory, open_inputs(recipe_with(override)), print)
    assert (directory.path / "recipe.yaml").read_text() == stored
    allowed = ("train.steps=9", "train.microbatch_tokens=7", "train.backend.workers=2", "data.validation=null")
    start_or_resume(directory, open_inputs(recipe_with(*allowed)), print)
    assert directory.read_state().total_steps == 9


def test_a_finished_run_may_lose_its_checkpoints_but_then_goes_on_from_the_start(directory, recipe_with):
    notes = []
    start_or_resume(directory, open_inputs(recipe_with()), print)
    directory.metrics.append(4, {})
    directory.model_folder.mkdir()
    directory.update_state(finished=Progress(4, 16))
    start_or_resume(directory, open_inputs(recipe_with()), pytest.fail)
    assert directory.is_finished()
    start_or_resume(directory, open_inputs(recipe_with("train.steps=5")), notes.append)
    assert "newest sound state is step 0" in notes[0]
    assert len(list(directory.damaged_folder.glob("*/metrics.jsonl"))) == 1


def test_other_validation_settings_void_a_first_validation_that_nothing_followed(directory, recipe_with):
    start_or_resume(directory, open_inputs(recipe_with()), print)
    directory.metrics.append(0, {})
    for overrides, lines in (([], 1), (["validation.max_rows=2"], 0)):
        start_or_resume(directory, open_inputs(recipe_with(*overrides)), print)
        assert len(directory.metrics.read()) == lines
