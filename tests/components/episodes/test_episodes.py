"""Episodes of classes and tools, on the built-in engine and with real processes."""

import re
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from pawl.components.algorithms.base import build_algorithm
from pawl.components.episodes.chat import splice
from pawl.components.episodes.fork_server import EpisodeForkServer
from pawl.components.episodes.turns import Assignment
from pawl.components.errors import InputError, PawlError
from pawl.components.recipe.load import load_recipe
from pawl.components.records import WEIGHT_VERSION, Sampling, Slot
from pawl.components.rollout.generation import Rollouts
from pawl.components.runs.inputs import open_inputs
from tests.engine_contract import install
from tests.runs import eventually, is_alive
from tests.tiny import save_tiny_model, tiny_module
from tests.tiny_vlm import plain_logprobs as plain_image_logprobs
from tests.tiny_vlm import save_tiny_vlm
from tests.tool_model import DOUBLE, LESSONS, WITH_TOOL, staged

CLASS = {"type": "episode", "episode": "OWN:Game"}
ALONE = "algorithm.type=ppo"  # It needs no groups.
COUNTDOWN = """
    class Game:
        def __init__(self, row, turns=3):
            self.left = turns

        def step(self, reply):
            self.left -= 1
            return Step(f"left {self.left}", reward=0.5, done=not self.left)
"""


@pytest.mark.parametrize(
    ("sampled", "expected"),
    [
        ([], [1, 5, 2, 9, 2, 6, 2, 4]),
        ([1, 5, 2, 7, 8, 2], [1, 5, 2, 7, 8, 2, 6, 2, 4]),
        ([1, 5, 2, 7], [1, 5, 2, 7, 2, 6, 2, 4]),  # It was cut off.
        ([1, 5, 2, 7, 3], [1, 5, 2, 7, 3, 6, 2, 4]),  # It chose the model's other end token.
    ],
)
def test_splicing_keeps_the_sampled_ids_and_closes_their_turn_once(sampled, expected):
    assert splice(sampled, [1, 5, 2, 9, 2], [1, 5, 2, 9, 2, 6, 2, 4], {2, 3}) == expected


@pytest.mark.parametrize("family", ["llama", "gemma2", "mamba"])
def test_only_the_models_tokens_carry_loss_in_the_context_that_they_were_sampled_in(playing, tmp_path, family):
    model = save_tiny_model(tmp_path / "model", family)
    with staged(
        playing(COUNTDOWN, CLASS, model=model, samples_per_prompt=6, max_new_tokens=6, temperature=1.5)
    ) as stage:
        samples = stage.play()
    stage.assert_sampled_as_stored(samples)
    assert len({x.token_ids.tobytes() for x in samples}) == 6
    for sample in samples:
        assert (sample.grade.reward, sample.episode.turns) == (1.5, 3)
        # The template closes a turn that was cut off.
        given = stage.decode(sample.token_ids[~sample.loss_mask]).replace("<|assistant|></s>", "<|assistant|>")
        turns = (f"<|user|>{text}</s><|assistant|>" for text in ("a", "left 2", "left 1"))
        assert given == "<s>" + "".join(turns)


def test_a_turn_computes_only_the_tokens_that_are_new(playing, monkeypatch):
    read, forward = [], torch.nn.Embedding.forward
    recipe = playing(COUNTDOWN, CLASS | {"options": {"turns": 5}}, [{"prompt": "a" * 60}], samples_per_prompt=1)
    with staged(recipe, ALONE) as stage:
        monkeypatch.setattr(torch.nn.Embedding, "forward", lambda *x: read.append(x[1].numel()) or forward(*x))
        (sample,) = stage.play()
    assert sum(read) == len(sample.token_ids) - 1


def test_tools_are_called_in_the_templates_format_and_each_turn_follows_the_templates_prompt(playing, tool_model):
    rows = [{"prompt": prompt} for prompt in ("one", "two", "bad")]
    with staged(playing(DOUBLE, WITH_TOOL, rows, tool_model, max_new_tokens=40, temperature=0.3)) as stage:
        samples = stage.play()
    stage.assert_sampled_as_stored(samples)
    (one, two, bad), tokenizer = samples[::2], stage.inputs.tokenizer
    for prompt, sample in (("one", one), ("two", two)):
        calls, results, answer = LESSONS[prompt]
        assert stage.trained_text(sample) == f"{calls}</s>{answer}</s>"
        first = f"<s><|system|>double</s><|user|>{prompt}</s><|assistant|>{calls}</s>"
        whole = f"{first.replace('<think>hm</think>', '')}<|tool|>{results}</s><|assistant|>{answer}</s>"
        # The template drops earlier reasoning, so the turn that has some keeps a context of its own.
        assert [stage.decode(x.token_ids) for x in sample.contexts()] == [first, whole][prompt == "two" :]
        assert sample.completion == answer
        assert [message["role"] for message in sample.episode.messages].count("user") == 1
    assert tokenizer.encode(stage.decode(two.token_ids), add_special_tokens=False) != two.token_ids.tolist()
    assert [(x.episode.tool_calls, x.episode.tool_errors) for x in (one, two)] == [(1, 0), (2, 0)]
    assert bad.episode.tool_errors and not bad.grade.error
    assert "<|tool|>Error: the tool call could not be read" in stage.decode(bad.token_ids[~bad.loss_mask])


@pytest.mark.parametrize(
    ("limit", "measure", "most"),
    [
        ("rollout.episodes.max_turns=2", lambda x: x.episode.turns, 2),
        ("rollout.episodes.max_tokens=7", lambda x: x.num_trained, 7),
        ("model.max_length=21", lambda x: len(x.token_ids), 21),
    ],
)
def test_a_limit_ends_an_episode_with_what_it_has_earned(playing, limit, measure, most):
    with staged(playing(COUNTDOWN, CLASS | {"options": {"turns": 99}}, samples_per_prompt=4), limit) as stage:
        samples = stage.play()
    assert max(map(measure, samples)) == most
    for sample in samples:
        assert (sample.finish_reason, sample.grade.error) == ("length", None)
        assert sample.grade.reward == sample.episode.turns / 2


def test_an_overlong_penalty_measures_against_all_the_turns(playing):
    shaping = "algorithm.shaping={overlong_buffer: 4}", "rollout.episodes.max_turns=3"
    with staged(playing(COUNTDOWN, CLASS), *shaping) as stage:
        samples = stage.play()
    wanted = np.mean([1.5 - max(x.num_trained - (9 - 4), 0) / 4 for x in samples])
    estimate = build_algorithm(stage.inputs.recipe).estimator(samples, torch.device("cpu"))
    assert estimate.metrics["shaped_reward"] == pytest.approx(wanted)


def test_a_slow_episode_holds_up_no_other(playing, tmp_path):
    """The first waits for all the others to end, which they never would if they took their turns together."""
    code = """
        import asyncio, os, pathlib, time
        class Game:
            def __init__(self, row, folder):
                self.is_slow, self.folder, self.turns = row["prompt"] == "slow", pathlib.Path(folder), 0

            async def step(self, reply):
                self.turns += 1
                while self.is_slow and len(list(self.folder.glob("ended-*"))) < 4:
                    time.sleep(0.01)
                await asyncio.sleep(0)
                return Step("more", {"turns": 1}, done=self.turns == 3)

            def close(self):
                (self.folder / f"ended-{os.getpid()}").touch()
    """
    rows = [{"prompt": prompt} for prompt in ("slow", "a", "b")]
    with staged(playing(code, CLASS | {"options": {"folder": str(tmp_path)}}, rows)) as stage:
        samples = stage.play()
    assert [(x.id, x.grade.components) for x in samples] == [(f"{a}-{b}", {"turns": 3}) for a in "012" for b in "01"]


FAILURES = {
    "raise": r"KeyError: 'lost' \(own.py, line \d+\)",
    "exit": "SystemExit",
    "die": "its process died",
    "hang": r"timed out after 3 s",
    "nan": "nan",
    "text": "must return a Step",
    "mute": "needs an observation",
    "role": "the policy cannot be asked",
    "half": "only text and JSON",
    "object": "only text and JSON",
    "early": "ValueError: no start",
}


def test_each_failure_is_tried_again_and_then_has_one_result_with_its_message(playing, tmp_path):
    code = """
        import os, pathlib, subprocess, sys, time
        class Game:
            def __init__(self, row, folder):
                self.kind, self.folder = row["prompt"], pathlib.Path(folder)
                if self.kind == "early":
                    raise ValueError("no start")

            def step(self, reply):
                match self.kind:
                    case "raise": {}["lost"]
                    case "exit": sys.exit(3)
                    case "die": os.kill(os.getpid(), 9)
                    case "hang":
                        (self.folder / f"child-{subprocess.Popen(['sleep', '600']).pid}").touch()
                        time.sleep(600)
                    case "nan": return Step(reward=float("nan"), done=True)
                    case "text": return "done"
                    case "mute": return Step()
                    case "role": return Step({"role": "king", "content": "a"})
                    case "half": return Step(os.fsdecode(bytes([255])))
                    case "object": return Step({"role": "user", "content": "a", "state": {1}})
                    case "once" if not (self.folder / "tried").exists():
                        (self.folder / "tried").touch()
                        raise OSError
                return Step(reward=1, done=True)
    """
    rows = [{"prompt": kind} for kind in (*FAILURES, "once", "fine")]
    recipe = playing(code, CLASS | {"options": {"folder": str(tmp_path)}}, rows, samples_per_prompt=1)
    with staged(recipe, "rollout.episodes.timeout=3", ALONE) as stage:
        *failed, once, fine = stage.play()
    for (kind, message), sample in zip(FAILURES.items(), failed, strict=True):
        assert re.search(message, sample.grade.error), kind
        assert (sample.grade.reward, sample.grade.timed_out, sample.episode.retries) == (0, kind == "hang", 1)
    assert [(x.grade.reward, x.grade.error, x.episode.retries) for x in (once, fine)] == [(1, None, 1), (1, None, 0)]
    children = [int(path.name.removeprefix("child-")) for path in tmp_path.glob("child-*")]
    assert len(children) == 2
    eventually(lambda: not any(psutil.pid_exists(pid) and is_alive(psutil.Process(pid)) for pid in children))


def test_a_group_faces_the_same_luck_and_a_draw_repeats(playing):
    code = """
        import random
        class Game:
            def __init__(self, row): ...
            def start(self): return str(random.randrange(10**9))
            def step(self, reply): return Step(done=True)
    """
    with staged(playing(code, CLASS, [{"level": 1}, {"level": 2}]), "rollout.episodes.concurrency=3") as stage:
        first, again = stage.play(), stage.play()
    openings = [sample.episode.messages[0]["content"] for sample in first]
    assert openings[0] == openings[1] != openings[2] == openings[3]
    assert [x.token_ids.tolist() for x in first] == [x.token_ids.tolist() for x in again]


@torch.no_grad()
def test_new_weights_between_turns_drop_the_kept_keys_and_values(playing, tmp_path):
    model, modules = save_tiny_model(tmp_path / "model"), [tiny_module(), tiny_module(seed=1)]
    with staged(playing(COUNTDOWN, CLASS, model=model)) as stage:
        rollouts, finished = Rollouts(stage.engine, stage.decode, stage.episode_scheduler), {}
        (prompt,) = stage.inputs.train.draw(range(1), None)
        rollouts.begin({0: Slot(prompt, 0, stage.inputs.rollout_spec())})
        while not stage.engine.is_busy:
            rollouts.step()
        while stage.engine.is_busy:
            rollouts.step()
        version = install(stage.engine, modules[1])
        while rollouts.is_busy:
            finished |= rollouts.step()
    (sample,) = finished.values()
    ids, versions = torch.tensor(sample.token_ids).long(), sample.columns[WEIGHT_VERSION]
    old, new = (x(ids[None, :-1]).logits[0].log_softmax(-1).gather(1, ids[1:, None])[:, 0] for x in modules)
    assert set(versions[sample.loss_mask]) == {0, version}
    wanted = np.where(versions[1:] == version, new, old)[sample.loss_mask[1:]]
    np.testing.assert_allclose(sample.columns["sampler_logprobs"][sample.loss_mask], wanted, atol=1e-4)


@pytest.mark.parametrize("family", ["idefics3", "qwen2_vl"])
@torch.no_grad()
def test_an_observation_may_show_an_image(playing, tmp_path, family):
    from transformers import AutoModelForImageTextToText

    code = """
        from PIL import Image
        class Game:
            def __init__(self, row): self.shades = [0, 120, 250]
            def start(self):
                image = Image.new("L", (32, 16), self.shades.pop())
                return {"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": "so"}]}
            def step(self, reply): return Step(self.start()) if self.shades else Step(done=True)
    """
    model = save_tiny_vlm(tmp_path / "model", family)
    with staged(playing(code, CLASS, [{"level": 1}], model)) as stage:
        samples = stage.play()
    module = AutoModelForImageTextToText.from_pretrained(model, attn_implementation="eager")
    for x in samples:
        assert (x.grade.error, len(set(x.media)), x.context_starts) == (None, 3, ())
        wanted = plain_image_logprobs(module, stage.inputs.image_inputs.store, x.token_ids, x.media)[x.loss_mask[1:]]
        np.testing.assert_allclose(x.columns["sampler_logprobs"][x.loss_mask], wanted, atol=1e-4)


@pytest.mark.parametrize(
    ("code", "environment", "message"),
    [
        ("class Game: ...", CLASS, "a method step"),
        ("", CLASS, "there is no function Game"),
        ("1 / 0", CLASS, r"ZeroDivisionError.*own.py, line 2"),
        (COUNTDOWN, CLASS | {"options": {"speed": 1}}, "environment.options.*speed"),
        (DOUBLE.replace("x: int", "x"), WITH_TOOL, "x needs a type hint"),
        (DOUBLE, WITH_TOOL, "chat template"),
        ("def run(): ...", {"type": "agent", "function": "OWN:run"}, r"must take \(row\)"),
    ],
)
def test_unusable_code_is_refused_before_the_run(playing, code, environment, message):
    with pytest.raises(InputError, match=message):
        open_inputs(load_recipe(playing(code, environment), ()))


def test_the_journals_key_follows_the_code_and_limits_but_not_the_concurrency(playing):
    def key(code, *overrides):
        return open_inputs(load_recipe(playing(code, CLASS), overrides)).rollout_spec().episodes

    usual = key(COUNTDOWN)
    assert key(COUNTDOWN, "rollout.episodes.concurrency=2") == usual
    assert usual not in (key(COUNTDOWN.replace("0.5", "0.6")), key(COUNTDOWN, "rollout.episodes.max_turns=2"))


def test_a_killed_fork_server_is_replaced_unless_the_code_has_changed(playing):
    def kill_fork_server():
        (parent,) = stage.episode_scheduler._episode_forks._parents.values()
        parent.kill()
        parent.wait()

    recipe = playing(COUNTDOWN, CLASS)
    with staged(recipe) as stage:
        kill_fork_server()
        assert [x.grade.reward for x in stage.play()] == [1.5, 1.5]
        with Path(recipe["environment"]["episode"].partition(":")[0]).open("a") as file:
            file.write("# Edited.")
        kill_fork_server()
        with pytest.raises(PawlError, match="edited while in use"):
            stage.play()


def test_an_episode_that_was_never_heard_from_ends_with_its_handle(playing, tmp_path):
    """The replica's death closes the same descriptors, and may come before it has read the episode's process id."""
    code = f"""
        import os, pathlib, time
        class Game:
            def __init__(self, row):
                pathlib.Path("{tmp_path}", f"started-{{os.getpid()}}").touch()
                time.sleep(600)
            def step(self, reply): ...
    """
    with closing(EpisodeForkServer(load_recipe(playing(code, CLASS)))) as server:
        handle = server.begin(Assignment("train", {}, [], 0, Sampling(), 1, None))
        eventually(lambda: list(tmp_path.glob("started-*")))
        episode = psutil.Process(int(next(tmp_path.glob("started-*")).name.removeprefix("started-")))
    assert is_alive(episode)
    handle.end()
    eventually(lambda: not is_alive(episode), seconds=20)
