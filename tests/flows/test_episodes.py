"""Real runs with episodes and with images."""

import subprocess

import psutil
import pytest
from transformers import AutoModelForImageTextToText

from pawl import pipelines
from pawl.components.errors import PawlError
from tests.external_engines import engine_python
from tests.runs import (
    PAWL,
    assert_same_run,
    descendants,
    eventually,
    is_alive,
    read_lines,
    untimed_metrics,
    write_recipe,
)
from tests.tiny_vlm import picture_recipe

pytestmark = pytest.mark.usefixtures("prefect_server", "cluster")
QUIET = "logging.register=false"
LEARNING = "train.steps=8", "train.optimizer.lr=1e-2", QUIET
AHEAD = "rollout.max_age=1", "rollout.in_flight_updates=true"
CLASS = {"type": "episode", "episode": "OWN:Game"}
ROWS = [{"prompt": letter} for letter in "abcd"]
SEVENS = """
    class Game:
        def __init__(self, row):
            self.turns, self.is_broken = 0, row["prompt"] == "broken"
            if self.is_broken:
                raise OSError("no luck")

        def step(self, reply):
            self.turns += 1
            return Step("more", reply.count("7") / 6, done=self.turns == 2)
"""
AGENT = """
    from openai import OpenAI
    def run(row):
        client, messages = OpenAI(), []
        for text in (row["prompt"], "more"):
            messages.append({"role": "user", "content": text})
            messages.append(client.chat.completions.create(model="", messages=messages).choices[0].message)
        return (messages[1].content + messages[3].content).count("7") / 6
"""
ENGINES = [pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("vllm", "sglang")]


def engine_setting(engine):
    return f"rollout.engine={{type: {engine}, python: {engine_python(engine)}}}"


def assert_learns(run_dir, factor=2):
    steps = [step for step in untimed_metrics(run_dir) if step["step"]]
    assert sum(x["train/reward"] for x in steps[-2:]) > factor * sum(x["train/reward"] for x in steps[:2])
    assert steps[0]["train/token_mult_prob_error"] < 1.001
    return steps


@pytest.mark.recovery
def test_episodes_are_learnt_asynchronously_through_a_lost_engine_and_failures_are_counted(playing, tmp_path):
    def listener(event):
        if getattr(event, "step", None) == 3:
            descendants(psutil.Process(), "ray::PawlEngine")[-1].kill()

    recipe = playing(SEVENS, CLASS, [*ROWS, {"prompt": "broken"}], samples_per_prompt=8)
    pipelines.train(recipe, *LEARNING, *AHEAD, run_dir=tmp_path / "run", listener=listener)
    for step in assert_learns(tmp_path / "run"):
        assert (step["train/grader_errors"], step["train/episode_retries"]) == (8, 8)
        lines = read_lines(tmp_path / f"run/rollouts/step-{step['step']:06}.jsonl")
        assert len({line["id"] for line in lines}) == len(lines) == 40
        assert sum("OSError: no luck" in str(line) for line in lines) == 8


@pytest.mark.episodes
@pytest.mark.parametrize("algorithm", ["gspo", "ppo", "reinforce_plus_plus"])
def test_a_failed_episode_without_a_token_harms_no_pass(playing, tmp_path, algorithm):
    recipe = playing(SEVENS, CLASS | {"on_error": "zero"}, [*ROWS, {"prompt": "broken"}], samples_per_prompt=8)
    settings = "train.steps=2", "train.microbatch_tokens=4", "algorithm.kl_coef=0.1"  # Each sample goes alone.
    pipelines.train(recipe, *settings, f"algorithm.type={algorithm}", QUIET, run_dir=tmp_path / "run")
    for step in untimed_metrics(tmp_path / "run")[-2:]:
        assert None not in step.values() and not step["train/skipped_updates"]


@pytest.mark.episodes
def test_a_failed_episode_may_stop_the_run_which_goes_on_once_it_is_fixed(playing, tmp_path):
    def train(code):
        recipe = playing(code, CLASS | {"on_error": "stop"}, [*ROWS, {"prompt": "broken"}])
        pipelines.train(recipe, "train.steps=1", QUIET, run_dir=tmp_path / "run")

    with pytest.raises(PawlError, match="no luck"):
        train(SEVENS)
    train(SEVENS.replace('"broken"', '"none"'))
    assert untimed_metrics(tmp_path / "run")[-1]["train/avg_turns_per_sample"] == 2


@pytest.mark.episodes
def test_a_killed_run_plays_only_the_episodes_that_had_not_finished(playing, tmp_path):
    code = f"""
        import os, pathlib, time
        FOLDER = pathlib.Path("{tmp_path}")
        class Game:
            def __init__(self, row):
                self.prompt = row["prompt"]
                (FOLDER / f"begun-{{self.prompt}}-{{os.getpid()}}").touch()

            def step(self, reply):
                while self.prompt == "d" and not (FOLDER / "go").exists():
                    time.sleep(0.05)
                return Step(reward=len(reply), done=True)
    """
    recipe, run_dir = playing(code, CLASS, ROWS), tmp_path / "run"
    command = [*PAWL, "train", write_recipe(tmp_path, recipe), "train.steps=1", QUIET, "--run-dir", run_dir]
    driver = psutil.Popen(command, stdout=subprocess.DEVNULL)
    eventually(lambda: len(list(run_dir.glob("journal/step-000001/generate-*/group-*"))) == 3)
    eventually(lambda: len(descendants(driver, "fork_server_process")) == 3)
    family = descendants(driver)
    driver.kill()
    eventually(lambda: not any(map(is_alive, family)))
    (tmp_path / "go").touch()
    subprocess.run(command, check=True)
    assert [len(list(tmp_path.glob(f"begun-{letter}-*"))) for letter in "abcd"] == [2, 2, 2, 4]
    assert len(read_lines(run_dir / "rollouts/step-000001.jsonl")) == 8


@pytest.mark.parametrize("engine", [pytest.param("builtin", marks=pytest.mark.episodes), *ENGINES])
def test_an_agent_with_the_openai_client_learns(playing, tmp_path, engine):
    recipe = playing(AGENT, {"type": "agent", "function": "OWN:run"}, ROWS, samples_per_prompt=6)
    settings = [] if engine == "builtin" else [engine_setting(engine), "model.max_length=96"]
    pipelines.train(recipe, *LEARNING, *settings, run_dir=tmp_path / "run")
    assert {step["train/avg_turns_per_sample"] for step in assert_learns(tmp_path / "run")} == {2}


@pytest.mark.images
@pytest.mark.parametrize(("family", "settings"), [("idefics3", ()), ("qwen2_vl", ("model.lora.rank=4",))])
def test_a_run_with_images_that_loses_its_trainer_equals_an_unbroken_one(tmp_path, family, settings):
    def listener(event):
        if getattr(event, "step", None) == 3:
            descendants(psutil.Process(), "ray::PawlTrainer")[-1].kill()

    recipe, settings = (
        picture_recipe(tmp_path, family),
        (*settings, "algorithm.kl_coef=0.1", "checkpoint.every=2", QUIET),
    )
    pipelines.train(recipe, *settings, run_dir=tmp_path / "unbroken")
    pipelines.train(recipe, *settings, run_dir=tmp_path / "run", listener=listener)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    assert all(step["train/token_mult_prob_error"] < 1.001 for step in untimed_metrics(tmp_path / "run")[1:])
    assert pipelines.verify(tmp_path / "run")["faults"] == []
    AutoModelForImageTextToText.from_pretrained(tmp_path / "run/model")

    (sha256,) = read_lines(tmp_path / "run/rollouts/step-000004.jsonl")[0]["media"]
    next(tmp_path.glob(f"run/images/*/{sha256}")).write_bytes(b"")
    assert sha256 in str(pipelines.verify(tmp_path / "run")["faults"])


@pytest.mark.parametrize("engine", [pytest.param("builtin", marks=pytest.mark.images), *ENGINES])
def test_images_are_learnt_from_asynchronously(tmp_path, engine):
    settings = [] if engine == "builtin" else [engine_setting(engine), "model.max_length=96"]
    pipelines.train(picture_recipe(tmp_path, "qwen2_vl"), *LEARNING, *AHEAD, *settings, run_dir=tmp_path / "run")
    assert_learns(tmp_path / "run")


@pytest.mark.images
def test_sft_learns_what_only_the_image_tells(tmp_path):
    recipe = picture_recipe(tmp_path, "smolvlm")
    offline = {name: recipe[name] for name in ("model", "data", "resources")} | {"algorithm": {"type": "sft"}}
    pipelines.train(offline, "train={steps: 20, batch_size: 6, optimizer: {lr: 0.01}}", QUIET, run_dir=tmp_path / "run")
    metrics = pipelines.evaluate(recipe, model=tmp_path / "run")
    assert metrics["validation/accuracy"] == pytest.approx(1 / 3)  # The reward of one right digit.
