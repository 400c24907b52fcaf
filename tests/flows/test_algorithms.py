"""Every algorithm in a real run: it learns, and a killed worker changes nothing."""

from itertools import islice

import numpy as np
import psutil
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from pawl import pipelines
from pawl.components.errors import CannotLearnError, InputError
from pawl.components.recipe.load import load_recipe
from pawl.components.records import VALUES
from tests.family import OFFLINE, ON_POLICY, OWN_CODE, STEPS, family_recipe
from tests.plain_loop import plain_steps
from tests.runs import assert_same_run, descendants, read_lines, untimed_metrics

pytestmark = [pytest.mark.algorithms, pytest.mark.usefixtures("prefect_server", "cluster")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("family")


@pytest.fixture(scope="module")
def train(toy, folder):
    def train(name, *more, run_dir=None, **options):
        recipe, overrides = family_recipe(name, toy, folder, *more)
        if run_dir or not (folder / name).exists():
            pipelines.train(recipe, *overrides, run_dir=run_dir or folder / name, **options)
        return run_dir or folder / name

    return train


@pytest.mark.parametrize("name", ON_POLICY)
def test_reward_rises(train, name):
    _, *steps = untimed_metrics(train(name))
    key = "train/rewards/digits" if name == "gdpo" else "train/reward"
    first, last = (sum(step[key] for step in some) / 3 for some in (steps[:3], steps[-3:]))
    assert last > 3 * first
    assert all(step.get("train/token_mult_prob_error", 1) < 1.001 for step in steps)


@pytest.mark.parametrize("name", OFFLINE)
def test_held_out_loss_falls(train, name):
    first, *_, last = untimed_metrics(train(name))
    assert last["validation/loss"] < first["validation/loss"] / 2
    assert (last["validation/samples"], last.get("validation/accuracy", 1)) == (6, 1)


@pytest.mark.parametrize("name", ["ppo-ranks", "dpo"])
def test_two_ranks_learn_as_one_process_does(train, toy, folder, name):
    plain = islice(plain_steps(load_recipe(*family_recipe(name, toy, folder))), 3)
    for line, (samples, loss, _) in zip(untimed_metrics(train(name))[1:4], plain, strict=True):
        if name == "dpo":
            assert line["train/loss"] == pytest.approx(loss, rel=1e-3)
        else:
            values = np.concatenate([sample.columns[VALUES][sample.loss_mask] for sample in samples])
            assert line["train/critic/values_mean"] == pytest.approx(values.mean(), rel=1e-2)


@pytest.mark.parametrize("name", ON_POLICY | OFFLINE)
def test_a_killed_run_continues_bit_for_bit(train, name, tmp_path):
    expected, notes, victim = train(name), [], "Critic" if name in ("ppo", "ppo-ranks") else "Trainer"

    def listener(event):
        notes.append(str(event))
        if getattr(event, "step", None) == 6:
            descendants(psutil.Process(), f"ray::Pawl{victim}")[-1].kill()

    assert_same_run(train(name, run_dir=tmp_path, listener=listener), expected)
    assert {"Continuing from the checkpoint of step 4.", "Replayed step 6."} <= set(notes)


def test_dynamic_sampling_trains_on_whole_groups_that_differ_and_reports_on_all(train):
    run_dir = train("dapo")
    for line in untimed_metrics(run_dir)[1:]:
        groups = {}
        for row in read_lines(run_dir / f"rollouts/step-{line['step']:06d}.jsonl"):
            groups.setdefault(row["group_id"], []).append(row["reward"])
        assert [(len(rewards), len(set(rewards)) > 1) for rewards in groups.values()] == [(8, True)] * 4
        assert line["train/generated_samples"] == 32 * line["train/sampling_rounds"]
    first = untimed_metrics(run_dir)[1]
    assert first["train/sampling_rounds"] > 1
    assert first["train/reward"] < first["train/filtered_reward"]


def test_dynamic_sampling_is_bounded(train, tmp_path):
    (tmp_path / "rare.py").write_text(
        "def score(prompt, text, row):\n    return len(set(text) & set('abcdefgh')) * (prompt == 'a 1')\n"
    )
    settings = f"environment.function={tmp_path}/rare.py:score", "data.shuffle=false"
    settings += ("algorithm.dynamic_sampling={max_rounds: 2, multiplier: 1.5}",)
    with pytest.raises(CannotLearnError, match="Step 1: after 2 rounds, only 1 of 4"):
        train("dapo", *settings, "algorithm.dynamic_sampling.shortfall=stop", run_dir=tmp_path / "run")
    with pytest.raises(CannotLearnError, match="Step 2: after 2 rounds, only 0 of 4"):
        train("dapo", *settings, run_dir=tmp_path / "run")
    assert (
        untimed_metrics(tmp_path / "run")[1].items() >= {"train/kept_groups": 1, "train/generated_samples": 96}.items()
    )


def test_a_step_of_the_critic_s_warm_up_verifies(train, tmp_path):
    run_dir = train("ppo", "train.steps=2", run_dir=tmp_path)
    assert pipelines.verify(run_dir, step=1).items() >= {"faults": [], "replayed_step": 1}.items()


def test_the_critic_warms_up_alone_and_comes_to_predict_returns(train):
    _, first, second, *_, last = untimed_metrics(train("ppo"))
    assert (first["train/updates"], "train/loss" in first, second["train/updates"]) == (0, False, 2)
    # It lags behind a return that is still rising.
    assert 0.1 < last["train/critic/returns_mean"] / 2 < last["train/critic/values_mean"] < 1


def test_an_offline_lora_run_verifies_and_its_adapter_is_its_model(train, folder):
    run_dir, ids = train("dpo"), torch.arange(6, 20)[None]
    merged, base = (AutoModelForCausalLM.from_pretrained(path) for path in (run_dir / "model", folder / "sharp"))
    assert not torch.allclose(merged(ids).logits, base(ids).logits, atol=1e-2)
    torch.testing.assert_close(
        PeftModel.from_pretrained(base, run_dir / "adapter")(ids).logits, merged(ids).logits, atol=1e-4, rtol=0
    )
    assert pipelines.verify(run_dir).items() >= {"faults": [], "replayed_step": STEPS}.items()
    with pytest.raises(InputError, match=r"model\.lora\.rank cannot change"):
        pipelines.fork(run_dir, "model.lora.rank=8", at_step=8)


def test_a_trained_reward_model_serves_as_an_environment(train, toy, tmp_path):
    scorer = train("reward_model") / "model"
    recipe = toy | {"environment": {"type": "reward_model", "model": str(scorer)}}
    pipelines.train(recipe, f"train.steps={STEPS}", "train.optimizer.lr=1e-2", run_dir=tmp_path)
    early, late = ([x["reward"] for x in read_lines(tmp_path / f"rollouts/step-{n:06d}.jsonl")] for n in (1, STEPS))
    assert np.mean(late) > np.mean(early) + np.std(early) / 2

    row = read_lines(tmp_path / "rollouts/step-000001.jsonl")[0]
    turns = [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["completion"]}]
    tokens = AutoTokenizer.from_pretrained(scorer).apply_chat_template(turns, return_tensors="pt")
    score = AutoModelForSequenceClassification.from_pretrained(scorer)(**tokens).logits.item()
    assert row["reward"] == pytest.approx(score, abs=1e-4)


def test_an_edited_loss_is_another_run(train, toy, folder):
    run_dir = train("own")
    recipe, overrides = family_recipe("own", toy, folder)
    (folder / "own.py").write_text(f"{OWN_CODE}# Edited.\n")
    with pytest.raises(InputError, match="the loss code differs"):
        pipelines.train(recipe, *overrides, run_dir=run_dir)
    with pytest.raises(InputError, match="has been edited"):
        pipelines.fork(run_dir, at_step=10)
