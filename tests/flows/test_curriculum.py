"""Real runs with a curriculum."""

from collections import Counter

import psutil
import pytest

from pawl import pipelines
from pawl.components.core.handles import StepFinished
from tests.runs import assert_same_run, descendants, read_lines

pytestmark = pytest.mark.usefixtures("prefect_server", "cluster")
# The ten prompts that end on 1 always pass, and the ten others sometimes.
HALF_SOLVED = """
def score(prompt, completion, row):
    return float(row["digit"] == "1" or sum(map(ord, completion)) % 2)
"""


@pytest.fixture
def settings(tmp_path):
    (tmp_path / "reward.py").write_text(HALF_SOLVED)
    reward = f"environment.function={tmp_path}/reward.py:score"
    sizes = "rollout.prompts_per_step=5", "train.steps=7", "validation.every=4"
    return reward, "rollout.curriculum={}", *sizes, "logging.register=false"


def prompts_of(run_dir, steps):
    lines = (line for step in steps for line in read_lines(run_dir / f"rollouts/step-{step:06}.jsonl"))
    return {(line["group_id"], line["prompt"]) for line in lines}


def endings(run_dir, steps):
    return Counter(prompt[-1] for _, prompt in prompts_of(run_dir, steps))


@pytest.mark.workflow
def test_solved_prompts_are_set_aside_and_a_broken_run_makes_the_same_choices(toy, settings, tmp_path):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    pipelines.train(toy, *settings, run_dir=whole)
    assert endings(whole, range(1, 5)) == {"1": 10, "7": 10}
    assert endings(whole, range(5, 8)) == {"7": 15}
    lines = read_lines(whole / "metrics.jsonl")[1:]
    assert [line["train/curriculum/new"] for line in lines] == [5, 5, 5, 5, 0, 0, 0]
    assert sum(line["train/curriculum/set_aside"] for line in lines) >= 10

    def kill_the_trainer(event):
        if isinstance(event, StepFinished) and event.step == 6:
            descendants(psutil.Process(), "ray::PawlTrainer")[-1].kill()

    # The first start prunes the journal, so the second has only the stored pass rates.
    pipelines.train(toy, *settings, "train.steps=4", "checkpoint.every=1", run_dir=broken)
    pipelines.train(toy, *settings, run_dir=broken, listener=kill_the_trainer)
    assert_same_run(broken, whole)


@pytest.mark.slow
def test_a_fork_and_a_verification_inherit_the_pass_rates(toy, settings, tmp_path):
    parent, fork = tmp_path / "parent", tmp_path / "fork"
    pipelines.train(toy, *settings, "algorithm.dynamic_sampling={}", "checkpoint.every=5", run_dir=parent)
    assert read_lines(parent / "metrics.jsonl")[-1]["train/sampling_rounds"] == 1
    pipelines.fork(parent, at_step=5, from_stage="generate", run_dir=fork)
    assert_same_run(fork, parent)
    assert pipelines.verify(parent)["faults"] == []


@pytest.mark.slow
def test_an_asynchronous_run_chooses_from_older_pass_rates(toy, settings, tmp_path):
    ahead = "rollout.max_age=1", "resources.colocate=false", "algorithm.loss.correction={type: tis, high: 2}"
    pipelines.train(toy, *settings, *ahead, "train.steps=8", run_dir=tmp_path / "run")
    assert endings(tmp_path / "run", range(6, 9)) == {"7": 15}
    assert len(prompts_of(tmp_path / "run", range(1, 9))) == 40
