import json

import pytest

from pawl.components.errors import InputError
from pawl.components.storage.outputs import OutputFile, OutputFolder, is_evaluation_metrics, is_evaluation_samples
from pawl.components.storage.run_directory import RunDirectory

SAMPLE = json.dumps({"model": "m", "source": "validation", "row": 0, "prompt": "p"}) + "\n"


def contents(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("recogniser", "text", "is_replaced"),
    [
        (is_evaluation_metrics, '{"validation/loss": 1, "against/loss": 2}', True),
        (is_evaluation_metrics, "", True),
        (is_evaluation_metrics, '{"validation/loss": 1, "my note": 2}', False),
        (is_evaluation_metrics, "{}", False),
        (is_evaluation_metrics, SAMPLE, False),
        (is_evaluation_samples, SAMPLE * 2, True),
        (is_evaluation_samples, SAMPLE + '{"prompt": "mine"}\n', False),
        (is_evaluation_samples, "notes", False),
    ],
)
def test_a_file_is_replaced_only_if_it_is_an_earlier_output(tmp_path, recogniser, text, is_replaced):
    target = OutputFile(tmp_path / "out", "--output", recogniser)
    target.check()
    target.path.write_text(text)  # After the first check, as during a long evaluation.
    if is_replaced:
        target.write(b"new")
    else:
        with pytest.raises(InputError, match="exists already"):
            target.write(b"new")
    assert contents(tmp_path) == {"out": "new" if is_replaced else text}


def test_an_input_is_not_replaced_under_any_name(tmp_path):
    (rows := tmp_path / "rows.jsonl").write_text(SAMPLE)
    (link := tmp_path / "link").symlink_to(rows)
    with pytest.raises(InputError, match="is an input"):
        OutputFile(link, "--samples", is_evaluation_samples, [rows, "owner/dataset"]).write(b"new")
    assert rows.read_text() == SAMPLE


def test_nothing_is_written_among_the_files_of_a_run(tmp_path):
    run = RunDirectory(tmp_path / "run")
    run.path.mkdir()
    run.lineage_file.touch()
    (tmp_path / "link").symlink_to(run.path)
    own = [
        run.metrics.path,
        run.state_file,
        run.model_folder / "x",
        run.checkpoints.path(3) / "x",
        run.rollouts_file(1),
    ]
    for path in [*own, run.adapter_folder, run.journal.folder, tmp_path / "link" / "metrics.jsonl"]:
        for target in (OutputFile(path, "--output"), OutputFolder(path, "--output")):
            with pytest.raises(InputError, match="among the files of the run"):
                target.check()
    OutputFile(run.path / "evaluation.json", "--output").write(b"1")
    assert contents(run.path) == {"lineage.json": "", "evaluation.json": "1"}


@pytest.mark.parametrize("output", ["runs/a", "runs", "runs/a/model", "runs/b/../a"])
def test_an_output_may_not_overlap_a_run_that_is_yet_to_be_made(tmp_path, output):
    with pytest.raises(InputError, match="run"):
        OutputFolder(tmp_path / output, "--output").check(tmp_path / "runs/a")


def test_a_path_below_a_file_is_refused_before_the_work(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="not a folder that you can write to"):
        OutputFolder(tmp_path / "file" / "out", "--output").check()


def test_files_that_appear_in_or_beside_a_folder_stay(tmp_path):
    (tmp_path / ".removed").mkdir()
    (tmp_path / ".removed" / "mine").write_text("mine")
    with OutputFolder(tmp_path / "out", "--output").filling() as draft:
        (draft / "config.json").write_text("new")
        (tmp_path / "out").mkdir()
        (tmp_path / "out" / "notes.txt").write_text("mine")
    assert contents(tmp_path) == {".removed/mine": "mine", "out/notes.txt": "mine", "out/config.json": "new"}


def test_a_folder_gets_nothing_if_one_name_is_taken(tmp_path):
    (tmp_path / "config.json").write_text("mine")
    with pytest.raises(InputError, match="has appeared"), OutputFolder(tmp_path, "--output").filling() as draft:
        (draft / "a").write_text("new")
        (draft / "config.json").write_text("new")
    assert [path.name for path in tmp_path.iterdir()] == ["config.json"]
    assert contents(tmp_path) == {"config.json": "mine"}
