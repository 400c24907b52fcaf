from dataclasses import replace

import numpy as np
import pytest

from pawl.components.errors import InputError
from pawl.components.handles import Batch, Progress
from pawl.components.inputs import open_inputs
from pawl.components.records import Annotation, Grade, Group, Prompt
from pawl.components.storage import files
from pawl.components.storage.run_directory import RunDirectory
from tests.reference import uneven_samples
from tests.tiny import save_tiny_model, write_rows


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "run").mkdir()
    return RunDirectory(tmp_path / "run")


def save(directory, step):
    with directory.checkpoints.writing(Progress(step, 4 * step)) as folder:
        (folder / "weights").write_text("whole")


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


def test_an_interrupted_or_truncated_checkpoint_is_never_chosen(directory):
    save(directory, 1)
    save(directory, 2)
    with pytest.raises(KeyboardInterrupt), directory.checkpoints.writing(Progress(3, 12)) as folder:
        (folder / "weights").write_text("half")
        assert directory.recovery_point(9).step == 2
        raise KeyboardInterrupt
    assert directory.recovery_point(9).step == 2
    assert directory.recovery_point(last_finished_step=1).step == 1
    (directory.checkpoints.path(2) / "weights").write_text("cut")
    assert directory.recovery_point(9) == Progress(1, 4)


def test_pruning_keeps_the_journal_back_to_the_checkpoint_before_the_newest(directory):
    for step in range(1, 7):
        directory.journal.finish(directory.journal.entry(step, "generate"))
        if step % 2 == 0:
            save(directory, step)
            directory.prune(keep=2)
    assert files.steps_in(directory.checkpoints.folder) == [4, 6]
    assert files.steps_in(directory.journal.folder) == [5, 6]


def test_a_torn_line_of_metrics_is_dropped(directory):
    directory.metrics.append(1, {"a": None})
    with directory.metrics.path.open("a") as stream:
        stream.write('{"step": 2, "a')
    assert directory.metrics.reopen() == 1
    directory.metrics.append(2, {"a": 1.0})
    assert directory.metrics.read() == [{"step": 1, "a": None}, {"step": 2, "a": 1.0}]


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "record.json").write_text('{"format": 99}')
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
    directory.adopt(open_inputs(recipe_with("seed=9")))
    directory.adopt(open_inputs(recipe_with()))  # Nothing is trained yet.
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
            directory.adopt(open_inputs(recipe_with(override)))
    assert (directory.path / "recipe.yaml").read_text() == stored
    allowed = ("train.steps=9", "train.microbatch_tokens=7", "train.backend.workers=2", "data.validation=null")
    directory.adopt(open_inputs(recipe_with(*allowed)))
    assert directory.state()["total_steps"] == 9


def test_trained_steps_that_nothing_holds_are_not_silently_sampled_again(directory, recipe_with):
    inputs = open_inputs(recipe_with())
    directory.adopt(inputs)
    directory.metrics.append(2, {})
    with pytest.raises(InputError, match="holds step 1"):
        directory.adopt(inputs)


def test_other_validation_settings_void_a_first_validation_that_nothing_followed(directory, recipe_with):
    directory.adopt(open_inputs(recipe_with()))
    directory.metrics.append(0, {})
    for overrides, lines in (([], 1), (["validation.max_rows=2"], 0)):
        directory.adopt(open_inputs(recipe_with(*overrides)))
        assert len(directory.metrics.read()) == lines
