"""Rollouts through the real servers of NeMo Gym, which Pawl starts and stops."""

import json
import subprocess
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest
import torch
import transformers
import yaml

from pawl import pipelines
from pawl.components.errors import InputError, PawlError
from pawl.components.records import NO_EXPERT, SAMPLER_LOGPROBS, TURN_PENALTIES
from tests import tiny_vlm
from tests.gym import POLICY, WEATHER, WEATHER_AGENT, gym_python, gym_row, started_gym
from tests.runs import PAWL, descendants, eventually, final_weights, is_alive, pawl, untimed_metrics
from tests.tiny import save_tiny_model, write_rows
from tests.tool_model import LESSONS, staged

pytestmark = pytest.mark.gym


def recipe_of(model, folder, rows, **environment):
    return {
        "model": {"name": str(model), "precision": "float32"},
        "data": {"train": str(write_rows(folder / "rows.jsonl", rows))},
        "environment": started_gym(**environment),
        "rollout": {"prompts_per_step": 1, "samples_per_prompt": 2, "max_new_tokens": 40, "temperature": 0.3},
        "resources": {"gpus_per_node": 0},
    }


def gym_processes(root):
    (launcher,) = descendants(root, "gym_launcher")
    return [launcher, *descendants(launcher)]


def test_episodes_are_played_on_loopback_with_their_penalties_and_no_server_is_left(tool_model, tmp_path):
    by_resources = {"responses_create_params": gym_row("")["responses_create_params"]}
    rows = [by_resources | {"task_source": "example_single_tool_call"}]
    rows += [gym_row(WEATHER_AGENT, prompt, "double") for prompt in ("bad", "one")]
    penalties = {"invalid_tool_call": -5, "malformed_thinking": -3, "call_tags": ["<call>"]}
    with staged(recipe_of(tool_model, tmp_path, rows, penalties=penalties)) as stage:
        played, _, bad, _, thoughtful, _ = samples = stage.play()
        processes = gym_processes(psutil.Process())
        listening = [x for process in processes for x in process.net_connections() if x.status == "LISTEN"]
        assert len(listening) > 3 and {x.laddr.ip.removeprefix("::ffff:") for x in listening} == {"127.0.0.1"}
        again = stage.play(range(1))[0]
    eventually(lambda: not any(map(is_alive, processes)))
    calls, _, answer = LESSONS["gym"]
    assert (played.grade.error, played.grade.reward, played.episode.tool_calls) == (None, 1, 1)
    assert stage.trained_text(played) == f"{calls}</s>{answer}</s>" and not played.context_starts
    assert "token_ids" not in json.dumps(played.episode.messages)
    np.testing.assert_allclose(again.columns[SAMPLER_LOGPROBS], played.columns[SAMPLER_LOGPROBS], atol=1e-4)
    stage.assert_sampled_as_stored(samples)
    np.testing.assert_array_equal(bad.columns[TURN_PENALTIES], -5.0 * bad.loss_mask)
    # The template would drop the reasoning from the history, but Gym goes on from the sampled ids.
    assert stage.trained_text(thoughtful).startswith(LESSONS["one"][0]) and not thoughtful.context_starts
    assert thoughtful.episode.messages[1]["reasoning_content"] == "hm"
    assert TURN_PENALTIES not in played.columns and thoughtful.episode.turns == 2


def test_a_row_s_image_is_trained_on(tmp_path):
    folder = tiny_vlm.save_tiny_vlm(tmp_path / "model", "qwen2_5_vl")
    image = {"type": "input_image", "image_url": tiny_vlm.data_url(tiny_vlm.noise(0)), "detail": "auto"}
    row = gym_row(WEATHER_AGENT, [image, {"type": "input_text", "text": "what"}], tool=None)
    with staged(recipe_of(folder, tmp_path, [row]), "rollout.temperature=1", "rollout.max_new_tokens=4") as stage:
        sample, _ = stage.play()
    assert (sample.grade.error, len(sample.media)) == (None, 1) and "base64" not in json.dumps(sample.episode.messages)
    module = transformers.AutoModelForImageTextToText.from_pretrained(folder, attn_implementation="eager")
    plain = tiny_vlm.plain_logprobs(module, stage.inputs.image_inputs.store, sample.token_ids, sample.media).detach()
    np.testing.assert_allclose(
        sample.columns[SAMPLER_LOGPROBS][sample.loss_mask], plain[sample.loss_mask[1:]], atol=2e-4
    )


def test_an_episode_has_its_tokens_experts_and_its_own_seed(tmp_path):
    model = save_tiny_model(tmp_path / "model", "qwen3_moe")
    recipe = recipe_of(model, tmp_path, [gym_row(WEATHER_AGENT, "abc", tool=None)])
    with staged(recipe, "model.router_replay=true", "rollout.temperature=1") as stage:
        (first, second), (again, _) = stage.play(), stage.play()
    assert first.token_ids.tolist() == again.token_ids.tolist() != second.token_ids.tolist()
    assert len(first.routes) == len(first.token_ids) and (first.routes[:-1] != NO_EXPERT).all()


def test_a_server_that_runs_ray_tasks_gets_a_ray_and_its_own_requirements(tool_model, tmp_path):
    paths = [POLICY, "resources_servers/code_gen/configs/code_gen.yaml"]
    solution = "```python\nprint(input())\n```"
    row = gym_row("code_gen_simple_agent", tool=None) | {
        "verifier_metadata": {"unit_tests": {"inputs": ["a"], "outputs": ["a"]}}
    }
    recipe = recipe_of(tool_model, tmp_path, [row], config_paths=paths, config={})
    with staged(recipe) as stage:
        assert [(x.grade.error, x.grade.reward) for x in stage.play()] == [(None, 0)] * 2
        (server,) = [x for x in descendants(psutil.Process(), "app.py") if x.cwd().endswith("code_gen")]
        port = _port_of(server)
        message = {"id": "m", "type": "message", "role": "assistant", "status": "completed"}
        message["content"] = [{"type": "output_text", "text": solution, "annotations": []}]
        response = {"id": "r", "created_at": 0, "model": "m", "object": "response", "output": [message]}
        response |= {"parallel_tool_calls": False, "tool_choice": "auto", "tools": []}
        graded = httpx.post(f"http://127.0.0.1:{port}/verify", json=row | {"response": response}, timeout=120)
        assert graded.json()["reward"] == 1


def _port_of(server):
    variables = server.environ()
    config = yaml.safe_load(variables["NEMO_GYM_CONFIG_DICT"])[variables["NEMO_GYM_CONFIG_PATH"]]
    return config["resources_servers"]["code_gen"]["port"]


@pytest.mark.parametrize(
    ("agent", "environment", "message"),
    [
        ("other", {}, r"line 1: its agent_ref\.name is 'other', and the environment has .*simple_agent"),
        (WEATHER_AGENT, {"config_paths": [POLICY, "absent.yaml"]}, "absent.yaml.* was not found"),
        (WEATHER_AGENT, {"config_paths": [POLICY.replace("_for_training", ""), WEATHER]}, "returns token ids"),
        (WEATHER_AGENT, {"python": "/bin/true"}, "environment.python: .* lacks Pawl's versions"),
    ],
)
def test_a_mistake_is_found_by_the_check(tool_model, tmp_path, agent, environment, message):
    with pytest.raises(InputError, match=message):
        pipelines.check(recipe_of(tool_model, tmp_path, [gym_row(agent)], **environment))


def test_a_server_that_fails_to_start_is_named_with_its_error(tool_model, tmp_path):
    recipe = recipe_of(tool_model, tmp_path, [gym_row(WEATHER_AGENT)], max_steps="many")
    with (
        pytest.raises(PawlError, match=f"{WEATHER_AGENT} ended as it started.*ValidationError") as caught,
        staged(recipe),
    ):
        pass
    log = Path(str(caught.value).rpartition(" ")[2])
    assert "Traceback" in log.read_text()
    log.unlink()


def test_a_nemo_recipe_outlives_a_dead_server_and_a_kill_and_leaves_no_orphan(tool_model, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [gym_row(WEATHER_AGENT), gym_row(WEATHER_AGENT, "bad", "double")])
    gym = {"config_paths": [POLICY, WEATHER], "invalid_tool_call_patterns": ["<call>"]} | started_gym()["config"]
    recipe = {
        "grpo": {"num_prompts_per_step": 2, "num_generations_per_prompt": 2, "max_num_steps": 4},
        "policy": {"model_name": str(tool_model), "precision": "float32", "optimizer": {"kwargs": {"lr": 1e-5}}},
        "data": {"train": {"dataset_name": "NemoGymDataset", "data_path": str(rows)}},
        "env": {"should_use_nemo_gym": True, "nemo_gym": gym},
    }
    recipe["grpo"]["invalid_tool_call_advantage"] = -5.0
    recipe["policy"]["generation"] = {"max_new_tokens": 40, "temperature": 0.3}
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))

    def command(name):
        ours = f"pawl.environment.python={gym_python()}", "pawl.logging.register=false"
        return ["train", tmp_path / "recipe.yaml", *ours, "--run-dir", tmp_path / name]

    def has_sampled(step):
        return list(tmp_path.glob(f"run/journal/step-{step:06}/generate-*/done.json"))

    with (tmp_path / "log").open("w") as log, subprocess.Popen([*PAWL, *command("run")], stdout=log, stderr=log) as run:
        try:
            eventually(lambda: has_sampled(1) or run.poll() is not None, 600)
            first = gym_processes(psutil.Process(run.pid))
            next(x for x in first if x.cwd().endswith("example_single_tool_call")).kill()
            eventually(lambda: has_sampled(3) or run.poll() is not None, 600)
            second = gym_processes(psutil.Process(run.pid))
        finally:
            run.kill()
    eventually(lambda: not any(map(is_alive, first + second)))
    assert "Recovering" in (tmp_path / "log").read_text()
    for name in ("run", "unbroken"):
        result = pawl(*command(name))
        assert result.returncode == 0, result.stderr
    steps = untimed_metrics(tmp_path / "run")[-4:]
    assert [(x["train/grader_errors"], x["train/advantages/min"]) for x in steps] == [(0, -5)] * 4
    torch.testing.assert_close(final_weights(tmp_path / "run"), final_weights(tmp_path / "unbroken"), atol=1e-6, rtol=0)
