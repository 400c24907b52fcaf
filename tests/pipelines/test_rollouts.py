"""A run's rollouts are joined with their rows, and `pawl score` grades them again."""

import base64
import hashlib
import json
from statistics import fmean

import pytest
import yaml

from pawl import pipelines
from pawl.cli.main import main
from pawl.components.errors import InputError
from pawl.components.images.messages import without_bytes
from pawl.components.images.sources import inline_pictures
from pawl.components.metrics.reward_comparison import RewardComparison
from tests.runs import read_lines
from tests.stored_runs import copy_run
from tests.tiny import write_rows

GRADE = ("reward", "components", "logged", "error")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_reproduced(scored):
    assert scored and [[x[key] for key in GRADE] for x in scored] == [
        [x[f"old_{key}"] for key in GRADE] for x in scored
    ]


@pytest.fixture
def stored(tmp_path):
    """A fork that the release stored, and the overrides that say where its data, and all of its inputs, are now."""
    run_dir, moved = copy_run("fork", tmp_path)
    return run_dir, [x for x in moved if x.startswith("data.")], moved


@pytest.mark.parametrize("held_out", [False, True])
def test_the_samples_of_a_stored_fork_are_joined_until_the_data_changes(stored, tmp_path, held_out):
    run_dir, data, _ = stored
    rows, folder = read_lines(tmp_path / "inputs/rows.jsonl"), run_dir / ("validation" if held_out else "rollouts")
    lines = [(int(file.stem[5:]), x) for file in sorted(folder.iterdir()) for x in read_lines(file)]
    joined = list(pipelines.rollouts(run_dir, *data, held_out=held_out, tokens=True))
    assert len(joined) == len(lines) > 0
    for found, (step, line) in zip(joined, lines, strict=True):
        columns = {f"row.{name}": value for name, value in rows[line["row"]].items()}
        assert found.items() >= (line | columns | {"step": step, "length": len(line["token_ids"]) - 10}).items()

    write_rows(tmp_path / "inputs/rows.jsonl", [row | {"note": "edited"} for row in rows])
    for steps in (lines[0][0], lines[-1][0]):  # One that the fork inherited, and one of its own.
        with pytest.raises(InputError, match=f"rows.jsonl has changed since step {steps} "):
            pipelines.rollouts(run_dir, *data, steps=steps, held_out=held_out)


def test_the_command_prints_the_chosen_steps_and_refuses_others(stored, capsys):
    run_dir, data, _ = stored
    assert main(["rollouts", str(run_dir), *data, "--steps", "1,3-9"]) == 0
    printed = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert {x["step"] for x in printed} == {1, 3, 4} and "token_ids" not in printed[0]
    of_file = pipelines.rollouts(run_dir / "rollouts/step-000003.jsonl", *data)
    assert list(of_file) == [x for x in printed if x["step"] == 3]

    (run_dir / "rollouts/step-000002.jsonl").write_text("{}\n")
    for arguments, message in [
        (["--steps", "9"], "has no rollouts of step 9. It has those of these steps: 1 to 4."),
        (["--steps", "last"], "must look like 4 or 1,10-20"),
        (["--steps", "2"], "step-000002.jsonl does not match its hash"),
        (["data.train.name=absent.jsonl", "--steps", "4"], "the run's rows cannot be opened"),
        (["seed=1"], "only keys of data"),
    ]:
        assert main(["rollouts", str(run_dir), *data, *arguments]) == 2
        assert message in capsys.readouterr().err


def test_score_reproduces_a_stored_run_shows_another_reward_and_alters_nothing(stored, tmp_path, capfd):
    run_dir, _, moved = stored
    before = contents(run_dir)
    assert_reproduced(same := pipelines.score(run_dir, *moved, steps=4))
    assert (same.summary["changed"], same.summary["rank_agreement"]) == (0, 1)

    (tmp_path / "new.py").write_text("def f(completion_ids, raw_completion):\n    return sum(completion_ids)")
    file = run_dir / "rollouts/step-000004.jsonl"
    assert (
        main(["score", str(run_dir / "recipe.yaml"), str(file), *moved, f"environment.function={tmp_path}/new.py:f"])
        == 0
    )
    out, err = capfd.readouterr()
    expected = [(x["reward"], sum(x["token_ids"][x["prompt_length"] :])) for x in read_lines(file)]
    assert [(x["old_reward"], x["reward"]) for x in map(json.loads, out.splitlines())] == expected
    assert f"Mean reward {fmean(x for x, _ in expected):.3f} {fmean(x for _, x in expected):.3f}" in " ".join(
        err.split()
    )
    assert contents(run_dir) == before


def test_a_function_can_grade_the_stored_turns_of_episodes(tmp_path):
    run_dir, moved = copy_run("episodes", tmp_path)
    with pytest.raises(InputError, match="type episode cannot score finished samples"):
        pipelines.score(run_dir, *moved)
    (tmp_path / "new.py").write_text("def f(completion, completion_ids):\n    return len(completion_ids)")
    places = [x for x in moved if not x.startswith("environment.")]
    scored = pipelines.score(run_dir, f"environment.function={tmp_path}/new.py:f", *places, steps=1)
    lines = read_lines(run_dir / "rollouts/step-000001.jsonl")
    assert [x["reward"] for x in scored] == [sum(b - a for a, b in x["trained_spans"]) for x in lines]


def test_the_summary_counts_rankings_and_signal_within_groups():
    comparison = RewardComparison()
    groups = [([0, 1, 2], [0, 2, 1]), ([1, 1], [0, 3]), ([0, 1, 4], [5, 5, "broken"]), ([2, 2], [2, None])]
    for old, new in groups:
        parts = {"old_components": {}, "components": {}, "old_logged": {}, "logged": {}, "old_error": None}
        grades = ({"reward": 0, "error": x} if x == "broken" else {"reward": x, "error": None} for x in new)
        comparison.add([parts | grade | {"old_reward": x} for x, grade in zip(old, grades, strict=True)])
    summary = comparison.summary()
    assert summary["pairs"] == {"same_order": 2, "reversed": 1, "newly_tied": 1, "newly_ordered": 1}
    assert (summary["rank_agreement"], summary["changed"], summary["samples"]) == (0.25, 8, 10)
    assert (summary["groups_gaining_signal"], summary["groups_losing_signal"]) == (1, 1)
    assert summary["new"] == {"reward": 2.25, "components": {}, "failed": 1, "declined": 1, "groups_with_signal": 2}
    assert [x["reward"] - x["old_reward"] for x in summary["largest_changes"]] == [5, 4, 2]


def test_inline_images_are_found_by_their_hashes():
    content = bytes(range(40))
    text, sha256 = base64.b64encode(content).decode(), hashlib.sha256(content).hexdigest()
    row = {"prompt": "What, é?", "images": [{"bytes": text}, f"data:image/png;base64,{text}"]}
    assert {x.inline for x in inline_pictures(row, [sha256])} == {text, row["images"][1]}
    assert text not in json.dumps(without_bytes(row, list(inline_pictures(row, [sha256]))))


REWARDS = """
def digit(completion, row, factor):
    if "b" in completion:
        raise ValueError("a b")
    return factor * completion.count(row["digit"])

def tokens(completion_ids, raw_completion, finish_reason, row):
    return None if row["twice"] == "11" else len(raw_completion) + sum(completion_ids) / 100 + len(finish_reason)

def age(completions, trainer_state, **kwargs):
    return [trainer_state.global_step + trainer_state.max_steps for _ in completions]

def broken(completion):
    raise RuntimeError("always")

def doubled(rows):
    return [row | {"twice": row["digit"] * 2} for row in rows][::-1]
"""


@pytest.mark.workflow
@pytest.mark.usefixtures("prefect_server", "cluster")
def test_a_mixture_with_several_rewards_trains_forks_and_is_joined_and_scored(toy, tmp_path):
    (own := tmp_path / "own.py").write_text(REWARDS)
    rows = {name: [{"prompt": f"{name}{x} {y}", "digit": y} for x in "abcd" for y in "17"] for name in "xyz"}
    x, y, z = (str(write_rows(tmp_path / f"{name}.jsonl", some)) for name, some in rows.items())
    digit = {"function": f"{own}:digit", "options": {"factor": 2}}
    rewards = [digit, {"function": f"{own}:tokens", "weight": 0.25}, {"function": f"{own}:age", "weight": 0}]
    other = {"rewards": [digit, {"function": f"{own}:broken", "weight": 0}]}
    train = [{"name": x, "transform": f"{own}:doubled"}, {"name": y, "environment": other}]
    recipe = toy | {
        "data": {"train": train, "validation_split": 4},
        "environment": {"rewards": rewards, "correct": "digit"},
    }
    run, fork, notes = tmp_path / "run", tmp_path / "fork", []
    pipelines.train(recipe, "train.steps=2", "algorithm.type=gdpo", run_dir=run, listener=notes.append)

    assert any("The reward broken, which is only logged, failed on" in str(note) for note in notes)
    samples = list(pipelines.rollouts(run, steps=2))
    graded = [x for x in samples if not x["error"]]
    assert [x["reward"] for x in graded] == [
        x["components"]["digit"] + x["components"].get("tokens", 0) / 4 for x in graded
    ]
    metrics = read_lines(run / "metrics.jsonl")[-1]
    assert metrics["train/rewards/digit"] == fmean(2 * x["completion"].count(x["row.digit"]) for x in graded)
    assert metrics["train/rewards/age"] == 3
    for held_out in (False, True):
        assert_reproduced(pipelines.score(run, held_out=held_out))
    replaced = pipelines.score(run, {"environment.rewards": [lambda completion: 7]}, steps=1)
    assert {x["reward"] for x in replaced if x["source"] == "train.0"} == {7}

    pipelines.fork(
        run, f"data.train.1.name={z}", "environment.rewards.tokens.weight=1", "train.steps=3", at_step=2, run_dir=fork
    )
    assert yaml.safe_load((fork / "recipe.yaml").read_text())["environment"]["rewards"][1]["weight"] == 1
    for held_out in (False, True):
        joined = list(pipelines.rollouts(fork, held_out=held_out))
        assert joined and all(x["prompt"] == x["row.prompt"] for x in joined)
        assert all(("row.twice" in x) == (x["source"] == "train.0") for x in joined)
    assert {(x["step"], x["dataset"]) for x in pipelines.rollouts(fork) if x["source"] == "train.1"} == {
        (1, y),
        (2, y),
        (3, z),
    }

    write_rows(tmp_path / "y.jsonl", [row | {"digit": "0"} for row in rows["y"]])
    with pytest.raises(InputError, match="has changed since step 1"):
        pipelines.rollouts(fork)
    assert list(pipelines.rollouts(fork, steps=3))


@pytest.mark.slow
@pytest.mark.usefixtures("prefect_server", "cluster")
def test_an_asynchronous_run_with_tools_is_scored_with_its_turns_and_versions(playing, tool_model, tmp_path):
    code = """
        def double(x: int) -> int:
            "Twice x."
            return 2 * x

        def turns(completions, **kwargs):
            return [len(messages) for messages in completions]

        def version(completions, trainer_state, **kwargs):
            return [trainer_state.global_step] * len(completions)
    """
    environment = {"tools": ["OWN:double"], "rewards": ["OWN:turns", {"function": "OWN:version", "weight": 0}]}
    rows = [{"prompt": [{"role": "user", "content": text}]} for text in ("one", "two")]
    recipe = playing(code, environment, rows, tool_model, max_new_tokens=64, max_age=1)
    pipelines.train(recipe, "train.steps=3", run_dir=tmp_path / "run")
    assert_reproduced(scored := pipelines.score(tmp_path / "run"))
    assert max(x["reward"] for x in scored) >= 3
    assert any(x["logged"]["version"] != x["step"] - 1 for x in scored)
