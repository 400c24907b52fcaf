import json

import pytest
from transformers import AutoConfig

from pawl import pipelines
from pawl.cli.main import main
from tests.tiny import save_tiny_model, write_rows


@pytest.fixture
def check(toy, tmp_path, capsys):
    def run(rows, held_out, *arguments):
        files = {
            "train": write_rows(tmp_path / "a.jsonl", rows),
            "validation": write_rows(tmp_path / "b.jsonl", held_out),
        }
        recipe = {"model": toy["model"] | {"max_length": 20}, "data": {role: str(x) for role, x in files.items()}}
        (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
        assert main(["check", str(tmp_path / "recipe.yaml"), *arguments]) == 0
        return capsys.readouterr().out

    return run


def test_check_counts_lengths_duplicates_overlap_and_dropped_rows(check):
    rows = [{"prompt": prompt, "completion": "b"} for prompt in ("a", "a", "c d", "e" * 14, "e" * 15)]
    held_out = [{"prompt": prompt, "completion": "x"} for prompt in ("c  d", "f")]
    data = json.loads(check(rows, held_out, "algorithm.type=sft", "--json"))["data"]
    counts = {"train_rows": 4, "validation_rows": 2, "train_tokens": 7 + 7 + 9 + 20, "trained_tokens": 8}
    assert data.items() >= (counts | {"duplicate_rows": 1, "overlap_rows": 1, "dropped_rows": 1}).items()
    assert data["lengths"] == {"min": 7, "median": 7, "p95": 20, "max": 20, "mean": 10.8}
    printed = check(rows, held_out, "algorithm.type=sft")
    assert "<s><|user|>a</s><|assistant|>[[b</s>]]" in printed
    assert "a.jsonl, line 5" in printed


def test_check_shows_both_answers_of_a_pair(check):
    rows = [{"prompt": "a", "chosen": "b", "rejected": "c"}]
    printed = check(rows, rows, "algorithm.type=dpo")
    assert printed.index("chosen") < printed.index("[[b</s>]]") < printed.index("rejected") < printed.index("[[c</s>]]")


def test_check_says_when_trainer_and_engine_leave_the_fast_path(check, tmp_path):
    rows = [{"prompt": "a", "answer": "1"}]
    assert "slower path" not in check(rows, rows, "rollout.max_new_tokens=4")
    hybrid = save_tiny_model(tmp_path / "hybrid", "lfm2")
    printed = check(rows, rows, "rollout.max_new_tokens=4", f"model.name={hybrid}")
    for worker in ("trainer", "engine"):
        assert (
            f"The {worker} takes a slower path that shares no prefixes with this model, because it has conv" in printed
        )


def test_check_finds_a_custom_mask_in_a_model_without_its_weights(toy, tmp_path):
    AutoConfig.for_model("gemma3_text", num_hidden_layers=2, use_bidirectional_attention=True).save_pretrained(tmp_path)
    notes = pipelines.check(toy, f"model.name={tmp_path}", "model.max_length=64", layout_only=True)["slow_paths"]
    assert len(notes) == 2 and all("unknown kind of local attention" in note for note in notes)
