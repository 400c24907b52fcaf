"""Datasets on the Hub: which commit is read, and which files are fetched."""

import io
import json

import datasets
import pyarrow.parquet
import pytest
from huggingface_hub import constants

from pawl.components.config.data import DataSource
from pawl.components.core.pins import NO_PINS, current_pins, pinned
from pawl.components.data.tables import open_table
from pawl.components.errors import InputError
from tests.hub import hub  # noqa: F401

CARD = """---
configs:
- config_name: main
  data_files: [{split: train, path: main/train-*}, {split: test, path: main/test-*}]
- config_name: other
  data_files: [{split: train_sft, path: main/test-*}, {split: test_sft, path: main/train-*}]
dataset_info:
- config_name: main
  features: [{name: question, dtype: string}]
  splits: [{name: train, num_bytes: 1, num_examples: 10}, {name: test, num_bytes: 1, num_examples: 3}]
  download_size: 1
  dataset_size: 1
- config_name: other
---
"""


def rows(word, count):
    return [{"question": f"{word} {number}"} for number in range(count)]


def push(hub, word="train", **options):  # noqa: F811
    files = {"README.md": CARD}
    for split, content in {"train": rows(word, 10), "test": rows("test", 3)}.items():
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(content), file := io.BytesIO())
        files[f"main/{split}-00000-of-00001.parquet"] = file.getvalue()
    return hub.push("org/set", files, "dataset", **options)


def read(held_out=False, subset="main", **keys):
    return open_table(DataSource(name="org/set", subset=subset, **keys), held_out)


def origins(table):
    return [file.origin for file in table.files]


def test_only_the_split_that_is_used_is_fetched(hub):  # noqa: F811
    push(hub)
    assert list(read(held_out=True)) == rows("test", 3)
    assert not [name for name in hub.downloads if "train" in name]
    assert list(read()) == rows("train", 10)
    assert list(read(subset="other")) == rows("test", 3)
    assert list(read(held_out=True, subset="other")) == rows("train", 10)
    # The user's own cache has not been left with a part of the dataset.
    assert datasets.load_dataset("org/set", "main").num_rows == {"train": 10, "test": 3}


def test_slices_and_sums_are_those_of_load_dataset(hub):  # noqa: F811
    push(hub)
    for split in ("train[:4]", "train[-2:]+test", "train[25%:75%]", "test+train[8:100]", "all"):
        assert list(read(split=split)) == datasets.load_dataset("org/set", "main", split=split).to_list()
    assert read(split="train[4:]").where(0) == "org/set (train), row 5"


def test_a_new_run_gets_the_current_commit_and_a_continued_one_its_own(hub):  # noqa: F811
    first = push(hub)
    with pinned(NO_PINS):
        stored, pins = origins(read()), current_pins()
    assert stored == [{"hub": "org/set", "subset": "main", "split": "train", "revision": None, "commit": first}]
    second = push(hub, "mended")
    push(hub, "tagged", branch="v2")
    assert (list(new := read()), origins(new)[0]["commit"]) == (rows("mended", 10), second)
    with pinned(pins):
        assert (list(continued := read()), origins(continued)) == (rows("train", 10), stored)
        assert list(read(held_out=True)) == rows("test", 3)
        assert list(read(revision="v2")) == rows("tagged", 10)


def test_without_the_hub_only_the_right_commit_is_taken_from_a_cache(hub, monkeypatch):  # noqa: F811
    push(hub)
    with pinned(NO_PINS):
        read()
        pins = current_pins()
    push(hub, "mended")
    datasets.load_dataset("org/set", "main")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    assert list(read()) == rows("mended", 10)
    with pinned(pins):
        assert list(read()) == rows("train", 10)
        with pytest.raises(InputError, match=r"this run's commit \w{40} is not loadable"):
            read(held_out=True)


def test_a_repository_without_a_card_is_split_by_its_file_names(hub):  # noqa: F811
    content = {
        x: [{"question": x, "extra": {"a": 1}}, {"question": "2", "extra": {"b": "c"}}] for x in ("train", "dev")
    }
    hub.push("org/set", {f"{x}.jsonl": "\n".join(map(json.dumps, content[x])) for x in content}, "dataset")
    assert list(read(subset=None)) == content["train"]
    assert list(read(held_out=True, subset=None)) == content["dev"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"split": "extra"}, "no split extra, only train, test"),
        ({"split": "train[5]"}, r"cannot take train\[5\]"),
        ({"split": "train[20:]"}, "is empty, as the split has 10 rows"),
        ({"subset": None}, "main.*other"),
        ({"revision": "v9"}, "not loadable from the Hub"),
    ],
)
def test_what_the_dataset_lacks_is_named(hub, keys, message):  # noqa: F811
    push(hub)
    with pytest.raises(InputError, match=message):
        read(**keys)
