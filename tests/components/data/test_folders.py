"""Folders and patterns: their splits, their files that are not rows, and held-out rows that training also has."""

import json
from pathlib import Path

import datasets
import pytest

from pawl.components.config.data import DataSettings, DataSource
from pawl.components.data.building import notes_on_sources, open_tables
from pawl.components.data.tables import open_table
from pawl.components.errors import InputError
from tests.components.datasets import datasets_of
from tests.tiny import write_rows

CARD = """---
configs:
- config_name: easy
  default: true
  data_files: [{split: train, path: [b.jsonl, "more/*"]}, {split: test, path: a.jsonl}]
- config_name: hard
  data_dir: hard
---
# Sums
"""


@pytest.fixture
def folder(tmp_path):
    """Writes files whose one row has the file's name as its prompt."""

    def write(names, root="sums"):
        for name in names.split():
            (tmp_path / root / name).parent.mkdir(parents=True, exist_ok=True)
            write_rows(tmp_path / root / name, [{"prompt": name}])
        return tmp_path / root

    return write


def read(name, held_out=False, **keys):
    return " ".join(row["prompt"] for row in open_table(DataSource(name=str(name), **keys), held_out))


def library_splits(path, subset=None):
    files = datasets.load_dataset_builder(str(path), subset, cache_dir=str(path.parent / "cache")).config.data_files
    return {str(x): " ".join(str(Path(file).relative_to(path.resolve())) for file in files[x]) for x in files}


@pytest.mark.parametrize(
    "names",
    [
        "train.jsonl test.jsonl",
        "train.jsonl dev.jsonl test.jsonl all.jsonl",
        "training.jsonl val.jsonl",
        "sums_train_0.jsonl sums_train_1.jsonl sums-valid.jsonl sums.eval.jsonl",
        "train1.jsonl train2.jsonl test1.jsonl",
        "train/part.jsonl test/part.jsonl",
        "data/train/unit_test_tasks.jsonl data/my_validation/a/b.jsonl",
        "en/train.jsonl en/testing.jsonl de/train.jsonl de/testing.jsonl",
        "data/train-00000-of-00002.jsonl data/train-00001-of-00002.jsonl data/test-00000-of-00001-9af3e.jsonl",
        "data/train-00000-of-00001.jsonl data/train_1M-00000-of-00001.jsonl data/extra-00000-of-00001.jsonl",
        "data/train_sft-00000-of-00001.jsonl data/train_gen-00000-of-00001.jsonl data/test_sft-00000-of-00001.jsonl",
        "latest.jsonl contest.jsonl values.jsonl devices.jsonl",
    ],
)
def test_a_folder_has_the_splits_that_load_dataset_finds(folder, names):
    path = folder(names)
    expected = library_splits(path)
    for name in (path, path / "**/*.jsonl"):
        assert {split: read(name, split=split) for split in expected} == expected
        assert read(name, split="all") == " ".join(sorted(names.split()))
        if "train" in expected:
            assert read(name) == expected["train"]
        if held_out := expected.get("validation") or expected.get("test"):
            assert read(name, held_out=True) == held_out


@pytest.mark.parametrize(
    ("names", "train", "held_out"),
    [
        ("a.jsonl b.jsonl test.jsonl", "a.jsonl b.jsonl", "test.jsonl"),
        ("Train.JSONL Test.JSONL", "Train.JSONL", "Test.JSONL"),
        ("trainset.jsonl held_out.jsonl", "trainset.jsonl", "held_out.jsonl"),
        ("human_eval_train.jsonl human_eval_test.jsonl", "human_eval_train.jsonl", "human_eval_test.jsonl"),
        ("train/a.jsonl train/dev.jsonl", "train/a.jsonl", "train/dev.jsonl"),
        ("data/train-00000-of-00001.jsonl test.jsonl", "data/train-00000-of-00001.jsonl", "test.jsonl"),
        ("extra.jsonl train.jsonl", "extra.jsonl train.jsonl", "extra.jsonl train.jsonl"),
        ("dev_ops_1.jsonl dev_ops_2.jsonl", "dev_ops_1.jsonl dev_ops_2.jsonl", "dev_ops_1.jsonl dev_ops_2.jsonl"),
    ],
)
def test_held_out_files_are_known_in_other_layouts_too(folder, names, train, held_out):
    path = folder(names, root="test")  # The folder's own name says nothing of the files in it.
    assert (read(path), read(path, held_out=True)) == (train, held_out)


def test_held_out_files_are_trained_on_only_when_they_are_asked_for(folder):
    path = folder("train.jsonl dev.jsonl test/test-0.jsonl")
    assert read(path / "dev.jsonl") == read(path / "dev*") == read(path, split="dev") == "dev.jsonl"
    assert read(path / "test") == read(path / "test/*") == read(path / "*/test-*") == "test/test-0.jsonl"
    assert read(path, split="test + train") == "test/test-0.jsonl train.jsonl"


@pytest.mark.parametrize(
    ("names", "keys", "message"),
    [
        ("test.jsonl", {}, "has no split train, only test"),
        ("train.jsonl test.jsonl", {"split": "validation"}, "has no split validation, only test, train"),
        ("train.jsonl train_test.jsonl test.jsonl", {}, "train_test.jsonl: its name has words for both"),
        ("data/train_a-00000-of-00001.jsonl data/train_b-00000-of-00001.jsonl data/test.jsonl", {}, "train_a, train_b"),
        ("train.jsonl", {"subset": "main"}, "has no subset main"),
        ("train.jsonl", {"revision": "v1"}, "revision is for Hub datasets"),
    ],
)
def test_a_split_that_is_absent_or_in_doubt_is_refused(folder, names, keys, message):
    with pytest.raises(InputError, match=message):
        read(folder(names), **keys)


def test_a_card_says_which_files_are_in_which_split(folder):
    path = folder("a.jsonl b.jsonl more/test.jsonl hard/train.jsonl hard/val.jsonl")
    (path / "README.md").write_text(CARD)
    for subset in (None, "hard"):
        assert [read(path, held_out, subset=subset) for held_out in (0, 1)] == [*library_splits(path, subset).values()]
    (path / "README.md").write_text(CARD.replace("  default: true\n", ""), "utf-8-sig", newline="\r\n")
    with pytest.raises(InputError, match="has the subsets easy, hard"):
        read(path)


def test_slices_count_rows_across_files_and_keep_their_places(tmp_path):
    rows = [{"prompt": str(number)} for number in range(10)]
    write_rows(tmp_path / "train-0.jsonl", rows[:4])
    write_rows(tmp_path / "train-1.jsonl", rows[4:])
    table = open_table(DataSource(name=str(tmp_path), split="train[3:6]+train[-10%:]"), False)
    assert (list(table), table.where(2)) == (rows[3:6] + rows[9:], f"{tmp_path / 'train-1.jsonl'}, line 2")
    assert read(tmp_path / "train-1.jsonl", split="train[:2]") == "4 5"


def test_saved_datasets_are_read_as_load_from_disk_reads_them(tmp_path):
    rows = [{"prompt": str(number), "messages": [{"role": "user", "content": "007"}]} for number in range(9)]
    splits = datasets.Dataset.from_list(rows).train_test_split(3, seed=0)
    splits["train"].save_to_disk(tmp_path / "one", num_shards=2)
    splits.save_to_disk(tmp_path / "both")
    datasets.load_from_disk(tmp_path / "one").map(lambda _: {"prompt": "a cache"})

    def opened(name, held_out=False):
        return list(open_table(DataSource(name=str(tmp_path / name)), held_out))

    for name in ("one", "one/*", "both", "both/train", "both/*"):
        assert opened(name) == splits["train"].to_list()
    assert opened("both", True) == opened("both/test", True) == splits["test"].to_list()
    (tmp_path / "one/data-00001-of-00002.arrow").unlink()
    with pytest.raises(InputError, match=r"00001-of-00002\.arrow: No such file"):
        opened("one")


def test_files_that_describe_the_rows_are_not_rows(folder):
    path = folder("a.jsonl b.json _delta_log/0.json dataset_infos.json README.md")
    (path / "counts.json").write_text(json.dumps({"rows": 2, "seed": 0}, indent=1))
    (path / "test_report.json").write_text(json.dumps({"passed": True}))
    (path / "metadata.csv").write_text("file,size\na.jsonl,1\nb.json,1\n")
    assert read(path) == read(path / "*") == "a.jsonl b.json"
    assert "counts.json" in open_table(DataSource(name=str(path)), False).notes()[0]
    (path / "wrapped.json").write_text(json.dumps({"version": 1, "questions": [{"prompt": "c"}]}))
    assert len(open_table(DataSource(name=str(path)), False)) == 3  # Its row is then refused for its columns.


def test_files_that_a_guess_leaves_out_are_named(folder):
    path = folder("train.jsonl test.jsonl extra.jsonl")
    (note,) = open_table(DataSource(name=str(path)), False).notes()
    assert f"left out: {path / 'extra.jsonl'}. " in note


def test_a_training_folder_leaves_out_the_file_that_validation_reads(folder):
    def trained(train, validation):
        data = DataSettings(train=train, validation=DataSource(name=str(validation)))
        return [row["prompt"] for row in open_tables(data, "train", None)["train"]]

    path = folder("a.jsonl b.jsonl")
    assert trained(DataSource(name=str(path)), path / "../sums/b.jsonl") == ["a.jsonl"]
    assert trained(DataSource(name=str(path / "*.jsonl")), path / "a*") == ["b.jsonl"]
    assert trained(DataSource(name=str(path)), path) == ["a.jsonl", "b.jsonl"]
    assert trained(DataSource(name=str(path), split="all"), path / "b.jsonl") == ["a.jsonl", "b.jsonl"]


def test_held_out_rows_that_training_has_are_counted_and_named(toy, tmp_path):
    def notes(*held_out):
        files = [write_rows(tmp_path / x, [{"prompt": p} for p in rows]) for x, rows in (("a", "abc"), ("b", held_out))]
        return notes_on_sources(*datasets_of(toy, f"data.train={files[0]}", f"data.validation={files[1]}"))

    assert notes("x", "y") == []
    (note,) = notes("x", "B ", "c")
    assert note.startswith("2 of the 3 validation rows")
    assert note.endswith(f"{tmp_path / 'b'}, line 2")
