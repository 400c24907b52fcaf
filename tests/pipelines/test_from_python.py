"""Whole runs whose rows and code are Python objects."""

from pathlib import Path

import datasets
import pandas as pd
import pytest

from pawl import pipelines
from pawl.components.core import callables
from pawl.components.data import given_rows
from pawl.components.episodes.base import Step
from pawl.components.errors import InputError
from tests.runs import SETTINGS, assert_same_run, read_lines
from tests.tool_model import staged


def forget_objects(monkeypatch):
    """Leave this process knowing as little as a new command would."""
    for module, name in ((callables, "_packed"), (given_rows, "_given"), (given_rows, "_folders")):
        monkeypatch.setattr(module, name, {})


def rewarding(scale):
    calls = []

    def score(prompt, completion, row):
        calls.append(completion)
        return scale * completion.count(row["digit"]) / 3

    return score


def test_tools_that_are_closures_are_called(playing, tool_model):
    factor = 2

    def double(x: int) -> int:
        return factor * x

    environment = {"function": lambda prompt, completion, row: 0, "tools": [double]}
    recipe = playing("", {}, [{"prompt": "two"}], tool_model, max_new_tokens=40, temperature=0.3)
    with staged(recipe | {"environment": environment}) as stage:
        messages = stage.play()[0].episode.messages
    assert [x["content"] for x in messages if x["role"] == "tool"] == ["6", "8"]


@pytest.mark.episodes
def test_an_agent_that_is_a_closure_is_played(playing):
    earned = 0.25

    def run(row, base_url):
        import httpx

        httpx.post(f"{base_url}/completions", json={"prompt": row["prompt"]}, timeout=None).raise_for_status()
        return earned

    with staged(playing("", {}) | {"environment": {"type": "agent", "function": run}}) as stage:
        assert [(x.grade.reward, x.episode.turns) for x in stage.play()] == [(0.25, 1)] * 2


@pytest.mark.slow
@pytest.mark.usefixtures("prefect_server", "cluster")
def test_a_run_plays_a_class_and_uses_an_advantage_from_python(playing, tmp_path):
    class Game:
        def __init__(self, row):
            self.turns = 0

        def step(self, reply):
            self.turns += 1
            return Step("more", 0.25, done=self.turns == 2)

    # All rewards are equal, so only this advantage gives a gradient.
    settings = {"environment": Game, "algorithm.advantage.function": lambda batch: batch.rewards, "train.steps": 1}
    line = pipelines.train(playing("", {}), settings, "logging.register=false", run_dir=tmp_path / "run")["history"][-1]
    assert (line["train/reward"], line["train/avg_turns_per_sample"]) == (0.5, 2)
    assert line["train/grad_norm"] > 0
    metrics = pipelines.evaluate(tmp_path / "run", data=[{"prompt": "b"}])
    assert metrics["validation/reward"] == 0.5


@pytest.mark.workflow
def test_a_run_of_objects_equals_one_of_files_and_outlives_them(toy, unbroken, tmp_path, monkeypatch):
    rows, held_out = (read_lines(Path(toy["data"][role])) for role in ("train", "validation"))
    recipe = toy | {"data": {"train": pd.DataFrame(rows), "validation": held_out}, "environment": rewarding(1)}
    pipelines.train(recipe, *SETTINGS, run_dir=tmp_path / "first", callback=lambda x: x.step == 4 and x.stop("enough"))
    run_dir, notes = (tmp_path / "first").rename(tmp_path / "moved"), []

    forget_objects(monkeypatch)
    assert pipelines.verify(run_dir, replay=False)["faults"] == []
    assert pipelines.export(run_dir, tmp_path / "exported")["step"] == 4
    with pytest.raises(InputError, match="--no-replay"):
        pipelines.verify(run_dir)
    with pytest.raises(InputError, match="Pass score again from Python"):
        pipelines.train(run_dir / "recipe.yaml", run_dir=run_dir)

    (reward := rewarding(1))("a 1", "1", rows[0])
    pipelines.train(run_dir / "recipe.yaml", {"environment.function": reward}, run_dir=run_dir, listener=notes.append)
    assert_same_run(run_dir, unbroken)
    assert not [note for note in notes if "differs" in str(note)]
    assert "calls.append(completion)" in next(run_dir.glob("inputs/*.txt")).read_text()

    with pytest.raises(InputError, match="trained with another reward"):
        changed = {"environment": rewarding(2), "data.train": datasets.Dataset.from_list(rows)}
        pipelines.train(recipe, *SETTINGS, changed, run_dir=run_dir)


@pytest.mark.slow
@pytest.mark.usefixtures("prefect_server", "cluster")
def test_a_fork_replays_its_parents_loss_and_has_its_own_rows(toy, tmp_path, monkeypatch):
    def loss(power):
        return lambda logprobs, batch: (-logprobs) ** power

    rows = [{"prompt": f"a {digit}", "completion": digit} for digit in "12345678"]
    recipe = {name: toy[name] for name in ("model", "resources")} | {"data": {"train": rows}}
    settings = {"algorithm": {"type": "sft", "loss.function": loss(1)}, "train": {"steps": 2, "batch_size": 4}}
    parent = pipelines.train(recipe, settings, run_dir=tmp_path / "parent")
    fork = pipelines.fork(
        tmp_path / "parent", {"algorithm.loss.function": loss(2)}, at_step=1, run_dir=tmp_path / "fork"
    )
    assert fork["history"][-1]["train/loss"] > parent["history"][-1]["train/loss"]
    assert pipelines.verify(tmp_path / "fork")["faults"] == []

    forget_objects(monkeypatch)
    assert pipelines.verify(tmp_path / "fork", replay=False)["faults"] == []
    assert len(list(tmp_path.glob("fork/inputs/*.txt"))) == 2
    next(tmp_path.glob("fork/inputs/*.jsonl")).write_text("{}\n")
    assert "does not match its hash" in pipelines.verify(tmp_path / "fork", replay=False)["faults"][0]
