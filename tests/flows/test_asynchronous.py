"""Real runs in which sampling and grading are ahead of training."""

import subprocess

import numpy as np
import psutil
import pytest
from transformers import AutoModelForCausalLM

from pawl import pipelines
from pawl.components.records import SAMPLER_LOGPROBS, WEIGHT_VERSION, Sampling, samples_of
from pawl.components.storage.run_directory import RunDirectory
from tests.family import family_recipe
from tests.reference import plain_logprobs
from tests.runs import PAWL, descendants, engine_python, eventually, is_alive, read_lines, untimed_metrics, write_recipe

pytestmark = pytest.mark.usefixtures("prefect_server", "cluster")
QUIET = "logging.register=false"
SLOW_FOR_ONE_PROMPT = """
import asyncio
async def score(prompt, completion, row):
    await asyncio.sleep(4 * (prompt == "b 1"))
    return completion.count(row["digit"]) / 3
"""


def trained_groups(run_dir):
    return [sorted({row["group_id"] for row in read_lines(path)}) for path in sorted(run_dir.glob("rollouts/*"))]


def assert_learns(run_dir, max_age):
    _, *steps = untimed_metrics(run_dir)
    first, last = (sum(step["train/reward"] for step in some) / 3 for some in (steps[:3], steps[-3:]))
    assert last > 3 * first
    assert max(step["train/age/max"] for step in steps) == max_age


@pytest.mark.recovery
def test_it_learns_from_each_group_once_though_workers_die_and_a_file_is_damaged(toy, tmp_path):
    def kill(worker):
        descendants(psutil.Process(), f"ray::Pawl{worker}")[-1].kill()

    def damage():
        done = eventually(lambda: next(tmp_path.glob("journal/ahead/score-28-*/done.json"), None))
        next(done.parents[1].glob("generate-28-*/group-*")).write_bytes(b"")
        kill("Trainer")

    notes, harm = [], {3: lambda: kill("Engine"), 6: damage}

    def listener(event):
        notes.append(str(event))
        harm.pop(getattr(event, "step", None), lambda: None)()

    settings = "rollout.max_age=2", "rollout.in_flight_updates=true", "train.steps=14", "train.optimizer.lr=1e-2"
    pipelines.train(toy, *settings, QUIET, run_dir=tmp_path, listener=listener)
    assert_learns(tmp_path, max_age=2)
    assert trained_groups(tmp_path) == np.arange(56).reshape(14, 4).tolist()
    assert not list(tmp_path.glob("journal/ahead/*"))
    for told in ("engine pool", "trainer pool", "sampled ahead is damaged"):
        assert any(told in note for note in notes), told


@pytest.mark.asynchronous
def test_age_0_is_the_synchronous_run_and_a_greater_age_begins_as_it_does(toy, tmp_path):
    for name, settings in {"plain": (), "0": ("rollout.max_age=0",), "1": ("rollout.max_age=1",)}.items():
        pipelines.train(toy, "train.steps=3", QUIET, *settings, run_dir=tmp_path / name)
    assert untimed_metrics(tmp_path / "0") == untimed_metrics(tmp_path / "plain")
    first, again = (read_lines(tmp_path / name / "rollouts/step-000001.jsonl") for name in ("plain", "1"))
    assert first == again
    assert [step["train/age/max"] for step in untimed_metrics(tmp_path / "1")[1:]] == [0, 1, 1]
    assert pipelines.verify(tmp_path / "1").items() >= {"faults": [], "replayed_step": 3}.items()


@pytest.mark.asynchronous
@pytest.mark.parametrize("name", ["dapo", "ppo"])
def test_dynamic_sampling_reward_shaping_and_a_critic_work_with_it(toy, tmp_path, name):
    recipe, overrides = family_recipe(name, toy, tmp_path, "rollout.max_age=1", "train.steps=14")
    pipelines.train(recipe, *overrides, run_dir=tmp_path / "run")
    assert_learns(tmp_path / "run", max_age=1)
    groups = [group for step in trained_groups(tmp_path / "run") for group in step]
    assert groups == sorted(set(groups))
    if name == "dapo":
        assert untimed_metrics(tmp_path / "run")[1]["train/sampling_rounds"] > 1


@pytest.mark.asynchronous
def test_each_token_records_the_weights_that_sampled_it(toy, tmp_path):
    """The engine is slowed, so that it is at work through several updates."""
    rollout = "{max_age: 3, in_flight_updates: true, prompts_per_step: 1, samples_per_prompt: 2, max_new_tokens: 400}"
    settings = f"rollout={rollout}", "train.steps=5", "checkpoint={every: 1, keep: 9}", "data.validation=null"
    run_dir, samples = tmp_path / "run", []

    def keep_samples(event):
        if hasattr(event, "step"):
            journal = RunDirectory(run_dir).journal
            samples.extend(samples_of(journal.read(journal.trained(event.step).trained.batch)))

    python = engine_python(tmp_path, "step = lambda self, step=Engine.step: time.sleep(0.05) or step(self)")
    more = f"rollout.engine={{python: {python}, max_sequences: 2}}"
    pipelines.train(toy, *settings, more, QUIET, run_dir=run_dir, listener=keep_samples)
    models = {0: AutoModelForCausalLM.from_pretrained(toy["model"]["name"])}
    for step in range(1, 5):
        pipelines.export(run_dir, tmp_path / f"after-{step}", step=step)
        models[step] = AutoModelForCausalLM.from_pretrained(tmp_path / f"after-{step}")
    assert any(len(set(x.columns[WEIGHT_VERSION][x.loss_mask])) > 1 for x in samples)
    for sample in samples:
        versions = sample.columns[WEIGHT_VERSION]
        for version in set(versions[sample.loss_mask]):
            mask = sample.loss_mask & (versions == version)
            expected = plain_logprobs(models[version], sample.token_ids.tolist(), mask, Sampling()).detach()
            np.testing.assert_allclose(sample.columns[SAMPLER_LOGPROBS][mask], expected, atol=1e-4)


@pytest.mark.asynchronous
def test_finished_rollouts_survive_a_kill_and_a_slow_one_is_waited_for(toy, tmp_path):
    (tmp_path / "slow.py").write_text(SLOW_FOR_ONE_PROMPT)
    run_dir, reward = tmp_path / "run", f"environment.function={tmp_path}/slow.py:score"
    settings = "rollout.max_age=2", "train.steps=6", "data.shuffle=false", reward, QUIET
    command = [*PAWL, "train", write_recipe(tmp_path, toy), *settings, "--run-dir", run_dir]
    with subprocess.Popen(command) as driver:
        eventually(lambda: list(run_dir.glob("journal/ahead/score-8-*/done.json")), 300)
        family = descendants(psutil.Process(driver.pid))
        driver.kill()
    eventually(lambda: not any(map(is_alive, family)))
    assert not list(run_dir.glob("journal/ahead/score-0-*/done.json"))  # The third round overtook the first.
    before = {path.name: path.stat().st_ino for path in run_dir.glob("journal/ahead/score-8-*/group-*")}
    sampled = {path.name: path.stat().st_ino for path in run_dir.glob("journal/ahead/generate-*/group-*")}

    pipelines.train(toy, *settings, run_dir=run_dir)
    assert trained_groups(run_dir) == np.arange(24).reshape(6, 4).tolist()
    for stage, files in {"generate": sampled, "score": before}.items():
        assert files.items() <= {x.name: x.stat().st_ino for x in run_dir.glob(f"journal/step-*/{stage}-*/g*")}.items()
    assert (len(sampled), len(before)) == (12, 4)
