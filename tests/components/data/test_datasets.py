"""Mixtures, validation splits, and datasets too large to tokenise before training."""

import json
import random
import tracemalloc
from collections import Counter

import pytest

from pawl.components.data import scan
from pawl.components.data.encoding import RowEncoder
from pawl.components.data.token_stats import notes_on, token_stats
from pawl.components.errors import InputError
from pawl.components.rows import row_store
from tests.components.datasets import dataset_of, datasets_of
from tests.tiny import tiny_tokenizer, write_rows

SFT = "algorithm.type=sft"


@pytest.fixture
def mixed(toy, tmp_path):
    def mix(*overrides, role="train"):
        sizes = {"a": 3, "b": 9}
        files = [write_rows(tmp_path / f"{x}.jsonl", [{"prompt": f"{x}{n}"} for n in range(sizes[x])]) for x in sizes]
        return datasets_of(toy, f"data.{role}={json.dumps(list(map(str, files)))}", *overrides)

    return mix


def texts(dataset, draws=None, seed=None):
    return [prompt.text for prompt in dataset.draw(range(len(dataset)) if draws is None else draws, seed)]


def test_without_weights_an_epoch_has_each_row_of_each_dataset_once(mixed):
    train, _ = mixed()
    epochs = [texts(train, range(start, start + 12), seed=0) for start in (0, 12)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == sorted(set(texts(train)))
    assert epochs[0] != epochs[1]


def test_every_step_has_the_datasets_in_the_ratio_of_their_weights(mixed):
    train, _ = mixed("data.train.0.weight=3", "data.train.1.weight=1")
    prompts = train.draw(range(72), 0)
    for start in range(0, 72, 8):
        assert Counter(prompt.source for prompt in prompts[start : start + 8]) == {"train.0": 6, "train.1": 2}
    assert Counter(Counter(prompt.text for prompt in prompts).values()) == {18: 3, 2: 9}
    again, _ = mixed("data.train.0.weight=3", "data.train.1.weight=1")
    assert again.draw([71, 5], 0) == [prompts[71], prompts[5]]


def test_a_dataset_has_its_own_prompts_and_they_are_part_of_its_identity(mixed):
    train, _ = mixed("data.system_prompt=s", "data.train.1.system_prompt=t")
    rendered = {prompt.source: tiny_tokenizer().decode(prompt.token_ids[:3]) for prompt in train.draw(range(4))}
    assert rendered == {"train.0": "<s><|system|>s", "train.1": "<s><|system|>t"}
    weighted, _ = mixed("data.train.0.weight=1", "data.train.1.weight=1")
    assert len({train.digest(), weighted.digest(), mixed()[0].digest(), mixed("seed=1")[0].digest()}) == 3


def test_each_held_out_row_counts_once(mixed):
    assert len(set(texts(mixed(role="validation")[1]))) == 12
    capped = mixed("validation.max_rows=4", role="validation")[1]
    assert (texts(capped), len(token_stats(capped).lengths)) == (["b0", "a0", "b1", "a1"], 4)


def test_a_split_depends_on_the_prompts_alone_and_keeps_copies_together(toy, tmp_path):
    def split(rows, *overrides):
        train, held_out = datasets_of(toy, f"data.train={write_rows(tmp_path / 'a.jsonl', rows)}", *overrides)
        return texts(train), texts(held_out)

    rows = [{"prompt": f"a {number}"} for number in range(50)]
    train, held_out = split(rows, "data.validation_split=0.2")
    assert (len(held_out), sorted(train + held_out)) == (10, sorted(row["prompt"] for row in rows))
    assert split(rows[::-1], "data.validation_split=10", "seed=4")[1] == held_out[::-1]
    train, held_out = split([*rows, *({"prompt": f"A  {n}"} for n in range(50))], "data.validation_split=9")
    assert len(held_out) == 10
    assert not {text.split()[1] for text in train} & {text.split()[1] for text in held_out}
    with pytest.raises(InputError, match="no row to train on"):
        split(rows, "data.validation_split=50")


@pytest.fixture
def large(toy, tmp_path, monkeypatch):
    """600 rows, with the thresholds lowered so that they are a large dataset. Counts the rows that are tokenised."""
    chooser, encode = random.Random(0), RowEncoder.encode
    rows = [{"prompt": f"{number} " + "a" * chooser.randrange(60), "completion": "b"} for number in range(600)]

    def open_large(*overrides, rows=rows, **options):
        open_large.encoded = 0
        return dataset_of(toy, tmp_path, rows, SFT, *overrides, **{"max_length": 50} | options)

    def counted(self, row, folder):
        open_large.encoded += 1
        return encode(self, row, folder)

    for module, name in ((scan, "SMALL_ROWS"), (scan, "MEASURED_ROWS"), (row_store, "MIN_CACHED_ROWS")):
        monkeypatch.setattr(module, name, 20)
    monkeypatch.setattr(RowEncoder, "encode", counted)
    monkeypatch.setenv("PAWL_HOME", str(tmp_path / "home"))
    open_large.rows = rows
    open_large.fitting = {index for index, row in enumerate(rows) if len(row["prompt"]) + 6 <= 50}
    return open_large


def test_a_large_dataset_is_only_sampled_and_yet_no_overlong_row_is_trained_on(large):
    train = large()
    assert large.encoded == 20
    assert "another row replaces" in list(notes_on(train))[1]
    groups = train.examples(range(len(train)), 3)
    assert {group.prompt.row_index for group in groups} == large.fitting
    assert [group.prompt for group in groups[::-7]] == large().draw(range(len(train))[::-7], 3)
    counted = token_stats(train)
    assert (len(counted.lengths), counted.overlong) == (len(large.fitting), 600 - len(large.fitting))


def test_rows_that_surely_fit_are_not_tokenised_and_the_bound_is_safe(large, monkeypatch):
    assert (len(large(max_length=100)), large.encoded) == (600, 0)
    monkeypatch.setattr(scan, "MEASURED_ROWS", 600)
    assert set(large().parts[0].usable.tolist()) == large.fitting
    assert 0 < large.encoded < 600


def test_a_large_dataset_still_has_its_faults_named_before_training(large):
    fitting = [large.rows[index] for index in sorted(large.fitting)]
    with pytest.raises(InputError, match="line 601: an answer is empty"):
        large(rows=[*large.rows, {"prompt": "a", "completion": ""}])
    with pytest.raises(InputError, match=f"line {len(fitting) + 1}: the row has 51 tokens"):
        large("data.overlong=error", rows=[*fitting, {"prompt": "a" * 45, "completion": "b"}])
    with pytest.raises(InputError, match="nor any other that was tried fits"):
        large(max_length=6)
    picky = "{% for m in messages %}{{ raise_exception('no') if m.role == 'system' else m.content }}{% endfor %}"
    with pytest.raises(InputError, match="line 601: the chat template fails"):
        large(f"model.chat_template={picky}", rows=[*large.rows, {"system": "s", **large.rows[0]}], max_length=100)


def test_a_scan_is_reused_only_for_the_same_rows_and_settings(large, tmp_path):
    first = large()
    again = large()
    assert (large.encoded, again.digest(), len(again)) == (0, first.digest(), len(first))
    others = (
        lambda: large(max_length=49),
        lambda: large("data.system_prompt=s"),
        lambda: large(rows=large.rows[::-1]),
        lambda: large(tokenizer=tiny_tokenizer(None)),
    )
    for other in others:
        other()
        assert large.encoded == 20
    for file in (tmp_path / "home/scans").iterdir():
        content = file.read_bytes()
        file.write_bytes(content[:200] + bytes([content[200] ^ 1]) + content[201:])
    assert (large().digest(), large.encoded) == (first.digest(), 20)


def test_memory_holds_a_few_numbers_for_each_row_and_not_the_rows(toy, tmp_path):
    path = write_rows(tmp_path / "a.jsonl", ({"prompt": f"{n} " + "a" * 2000, "completion": "b"} for n in range(4000)))
    tokenizer = tiny_tokenizer()
    datasets_of(toy, tokenizer=tokenizer)  # Imports what it needs.
    tracemalloc.start()
    try:
        train, _ = datasets_of(toy, SFT, f"data.train={path}", tokenizer=tokenizer, max_length=4096)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(train) == 4000
    assert peak < path.stat().st_size / 4
