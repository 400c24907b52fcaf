"""Forks, reruns, collecting and verifying, all of which start from a run's journal."""

import shutil

import pytest
import torch

from pawl import pipelines
from pawl.cli.main import main
from pawl.components.errors import InputError, PawlError
from pawl.components.recipe.load import load_recipe
from pawl.components.runs.forks import create_fork
from pawl.components.runs.inputs import open_inputs
from pawl.components.storage.run_directory import RunDirectory
from tests.runs import SETTINGS, assert_same_run, final_weights, finished_stages, read_lines, untimed_metrics

pytestmark = pytest.mark.usefixtures("prefect_server", "cluster")


@pytest.fixture
def parent(unbroken, tmp_path):
    """With the checkpoints of steps 3, 6 and 7, and the journal of step 7."""
    return shutil.copytree(unbroken, tmp_path / "parent")


@pytest.fixture(scope="module")
def five_steps(toy, tmp_path_factory, prefect_server, cluster):
    """With the checkpoints of steps 3 and 5, and the journal of steps 4 and 5."""
    run_dir = tmp_path_factory.mktemp("five")
    pipelines.train(toy, *SETTINGS, "train.steps=5", run_dir=run_dir)
    return run_dir


def rollouts(run_dir, step, column):
    return [row[column] for row in read_lines(run_dir / f"rollouts/step-{step:06}.jsonl")]


@pytest.mark.slow
def test_a_new_reward_scores_the_stored_samples_and_inherited_steps_keep_their_own_maths(five_steps, tmp_path):
    (tmp_path / "length.py").write_text("def score(prompt, completion, row):\n    return len(completion)\n")
    changes = [f"environment.function={tmp_path}/length.py:score", "algorithm.kl_coef=0.7", "train.max_grad_norm=0.01"]
    changes += ["train.optimizer={lr: 0, betas: [0.1, 0.1], weight_decay: 0.5}"]
    run = pipelines.fork(five_steps, *changes, at_step=4, run_dir=tmp_path / "fork")
    fork = tmp_path / "fork"
    assert run["parent"].items() >= {"run_dir": str(five_steps), "step": 4}.items()
    assert untimed_metrics(fork)[:5] == untimed_metrics(five_steps)[:5]
    assert rollouts(fork, 5, "token_ids") == rollouts(five_steps, 5, "token_ids")
    assert rollouts(fork, 5, "reward") == [len(text) for text in rollouts(five_steps, 5, "completion")]
    # Step 4 was replayed from the checkpoint of step 3. Had it used the fork's maths, the sampler would disagree.
    assert untimed_metrics(fork)[5]["train/token_mult_prob_error"] < 1.001
    assert untimed_metrics(fork)[5]["train/lr"] == 0

    same = pipelines.fork(five_steps, "train.steps=4", at_step=4, run_dir=tmp_path / "same")
    torch.testing.assert_close(final_weights(fork), final_weights(tmp_path / "same"), atol=0, rtol=0)
    assert same["step"] == 4


@pytest.mark.slow
def test_a_fork_that_changes_no_maths_samples_and_grades_nothing_twice(five_steps, unbroken, tmp_path):
    notes = []
    pipelines.fork(five_steps, "train.steps=7", at_step=3, run_dir=tmp_path / "fork", listener=notes.append)
    reused = [note for note in notes if "the journal has" in str(note) and "validate" not in note]
    assert reused == [
        f"Step {n}: the journal has the result of {s} already." for n in (4, 5) for s in ("generate", "score")
    ]
    assert rollouts(tmp_path / "fork", 7, "token_ids") == rollouts(unbroken, 7, "token_ids")
    torch.testing.assert_close(final_weights(tmp_path / "fork"), final_weights(unbroken), atol=0, rtol=0)


@pytest.mark.slow
def test_a_fork_that_parts_from_its_parent_later_drops_the_parents_later_samples(five_steps, tmp_path):
    fork = tmp_path / "fork"
    recipe = load_recipe(five_steps / "recipe.yaml")
    create_fork(RunDirectory(five_steps), 3, open_inputs(recipe), fork, None)
    inherited = finished_stages(fork, "generate")
    (tmp_path / "length.py").write_text("def score(prompt, completion, row):\n    return len(completion)\n")
    pipelines.fork(five_steps, f"environment.function={tmp_path}/length.py:score", at_step=3, run_dir=fork)
    assert [finished == inherited[entry] for entry, finished in sorted(finished_stages(fork, "generate").items())] == [
        True,
        False,
    ]
    assert untimed_metrics(fork)[5]["train/token_mult_prob_error"] < 1.001


def test_a_fork_names_the_possible_steps_and_touches_nothing(parent, tmp_path, capsys):
    assert main(["fork", str(parent), "--at-step", "2"]) == 2
    assert "Step 2 cannot be restored" in (message := capsys.readouterr().err)
    assert message.endswith(": 0, 3, 6 to 7.\n")
    with pytest.raises(InputError, match=r"model\.precision cannot change"):
        pipelines.fork(parent, "model.precision=bfloat16", at_step=3)
    with pytest.raises(InputError, match="exists already"):
        pipelines.fork(parent, at_step=3, run_dir=tmp_path)
    next(parent.glob("checkpoints/*3/state*")).write_bytes(next(parent.glob("checkpoints/*6/state*")).read_bytes())
    with pytest.raises(InputError, match=r"Step 3 of .* is damaged.*does not match its hash"):
        pipelines.fork(parent, at_step=3)
    assert list(tmp_path.iterdir()) == [parent]


@pytest.mark.slow
def test_a_rerun_forks_a_trained_step_and_does_an_untrained_one_in_place(toy, parent, unbroken, tmp_path):
    before = {stage: finished_stages(parent, stage) for stage in ("generate", "score")}
    fork = tmp_path / "fork"
    (tmp_path / "broken.py").write_text(
        "def score(prompt, completion, row):\n    return 1 / (completion != row['x'])\n"
    )
    with pytest.raises(PawlError, match="gradings of step 7 failed"):
        pipelines.rerun(parent, 7, "score", f"environment.function={tmp_path}/broken.py:score", fork_dir=fork)
    assert (finished_stages(fork, "generate"), finished_stages(fork, "score")) == (before["generate"], {})

    reward = toy["environment"]["function"]
    assert pipelines.rerun(fork, 7, "generate", f"environment.function={reward}")["run_dir"] == str(fork)
    assert finished_stages(fork, "generate").keys() == before["generate"].keys()
    assert finished_stages(fork, "generate") != before["generate"]
    assert_same_run(fork, unbroken)
    assert before == {stage: finished_stages(parent, stage) for stage in before}


@pytest.mark.slow
def test_collecting_samples_from_the_same_weights_throughout(toy, unbroken, tmp_path):
    run = pipelines.train(toy, *SETTINGS, "mode=collect", "logging.keep_rollouts=7", run_dir=tmp_path)
    assert run.items() >= {"state": "finished", "step": 7, "checkpoints": [], "model": None}.items()
    assert rollouts(tmp_path, 1, "token_ids") == rollouts(unbroken, 1, "token_ids")
    assert len({point["accuracy"] for point in run["validation"]}) == 1
    assert not any("train/loss" in line for line in untimed_metrics(tmp_path))

    pipelines.train(toy, *SETTINGS, "mode=collect", "train.steps=9", "logging.keep_rollouts=2", run_dir=tmp_path)
    assert sorted(file.name for file in (tmp_path / "rollouts").iterdir()) == ["step-000008.jsonl", "step-000009.jsonl"]
    assert rollouts(tmp_path, 9, "group_id")[0] == 32
    assert pipelines.verify(tmp_path, replay=False)["faults"] == []


@pytest.mark.stored
def test_verify_repeats_a_step(parent, capsys):
    assert main(["verify", str(parent)]) == 0
    assert "Step 7 reproduces bit for bit: metrics, rollouts, weights and optimiser state" in capsys.readouterr().out


@pytest.mark.slow
def test_verify_notices_a_reward_that_is_not_repeatable(toy, tmp_path):
    (tmp_path / "reward.py").write_text("import random\ndef score(p, c, row):\n    return random.random()\n")
    settings = ("train.steps=1", f"environment.function={tmp_path}/reward.py:score")
    pipelines.train(toy, *settings, run_dir=tmp_path / "run")
    assert len(pipelines.verify(tmp_path / "run")["faults"]) == 3
    (tmp_path / "reward.py").write_text("def score(p, c, row):\n    return 0\n")
    assert pipelines.verify(tmp_path / "run")["faults"] == ["the reward code differs"]


@pytest.mark.parametrize(
    "pattern",
    ["model/*.safetensors", "checkpoints/*3/state*", "journal/*7/score*/group*", "rollouts/*2.jsonl", "metrics.jsonl"],
)
def test_verify_names_a_file_in_which_one_bit_has_changed(parent, pattern):
    file = next(parent.glob(pattern))
    content = bytearray(file.read_bytes())
    content[content.rindex(b"1")] ^= 1
    file.write_bytes(content)
    assert str(file) in pipelines.verify(parent)["faults"][0]
