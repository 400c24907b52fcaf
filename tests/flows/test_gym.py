"""Rollouts through the real servers of NeMo Gym, which the user has started."""

import threading

import psutil
import pytest

from pawl import pipelines
from pawl.components.errors import InputError
from tests.gym import gym_row as row
from tests.gym import gym_servers
from tests.runs import descendants, eventually, free_port, read_lines, untimed_metrics
from tests.teachers import save_model
from tests.tiny import write_rows
from tests.tool_model import LESSONS, staged, tool_tokenizer

pytestmark = pytest.mark.gym


@pytest.fixture(scope="module")
def gym(tool_model, tmp_path_factory):
    """The second row's agent is down."""
    folder, port = tmp_path_factory.mktemp("gym"), free_port()
    with gym_servers(folder, f"http://127.0.0.1:{port}/v1") as (url, processes):
        recipe = {
            "model": {"name": str(tool_model), "precision": "float32"},
            "data": {"train": str(write_rows(folder / "rows.jsonl", [row("weather_agent"), row("dead")]))},
            "environment": {
                "type": "nemo_gym",
                "agents": {"weather_agent": url, "dead": f"http://127.0.0.1:{free_port()}"},
            },
            "rollout": {"prompts_per_step": 2, "samples_per_prompt": 2, "max_new_tokens": 40, "temperature": 0.3},
            "resources": {"gpus_per_node": 0},
        }
        recipe["rollout"]["endpoint"] = {"port": port}
        yield recipe, processes


def test_rows_go_to_their_agents_and_come_back_with_the_sampled_ids(gym):
    with staged(gym[0]) as stage:
        played, _, dead, _ = stage.play()
    calls, result, answer = LESSONS["gym"]
    assert (played.grade.error, played.grade.reward, played.episode.tool_calls, played.context_starts) == (
        None,
        1,
        1,
        (),
    )
    assert stage.trained_text(played) == f"{calls}</s>{answer}</s>" and result in stage.decode(played.token_ids)
    stage.assert_sampled_as_stored([played])
    assert "/run does not answer" in dead.grade.error


@pytest.mark.usefixtures("prefect_server", "cluster")
def test_a_run_trains_on_the_rollouts_and_counts_the_failures(gym, tmp_path):
    pipelines.train(gym[0], "train.steps=2", "algorithm.kl_coef=0.1", "logging.register=false", run_dir=tmp_path)
    for step in untimed_metrics(tmp_path)[-2:]:
        assert (step["train/reward"], step["train/grader_errors"], step["train/computed_samples"]) == (1, 2, 2)
        assert step["train/token_mult_prob_error"] < 1.001
    assert sum("does not answer" in str(line) for line in read_lines(tmp_path / "rollouts/step-000002.jsonl")) == 2


@pytest.mark.usefixtures("prefect_server", "cluster")
def test_losing_the_replica_that_gym_calls_does_not_leave_the_other_waiting(gym, tmp_path):
    def kill_in_the_first_step():
        eventually(lambda: list(tmp_path.glob("run/journal/step-000001/generate-*/group-*")))
        engines = descendants(psutil.Process(), "ray::PawlEngine")
        next(x for x in engines if any(c.laddr.port == port for c in x.net_connections())).kill()

    recipe, notes, port = gym[0], [], gym[0]["rollout"]["endpoint"]["port"]
    rows = write_rows(tmp_path / "rows.jsonl", [row("weather_agent")] * 2)
    settings = f"data.train={rows}", "rollout.samples_per_prompt=12", "rollout.episodes.concurrency=1", "train.steps=1"
    threading.Thread(target=kill_in_the_first_step).start()
    settings += ("rollout.engine.replicas=2", "logging.register=false")
    pipelines.train(recipe, *settings, run_dir=tmp_path / "run", listener=notes.append)
    assert any("Recovering" in str(note) for note in notes)
    assert untimed_metrics(tmp_path / "run")[-1]["train/grader_errors"] == 0


def test_an_unknown_agent_is_named_with_its_row(gym, tmp_path):
    with pytest.raises(InputError, match=r"line 1: its agent_ref\.name is 'other'"):
        pipelines.check(gym[0], f"data.train={write_rows(tmp_path / 'rows.jsonl', [row('other')])}")


def test_an_error_reply_is_a_failure_with_its_message(gym, tmp_path):
    bad = row("weather_agent")
    bad["responses_create_params"]["tools"] = 7
    with staged(gym[0], f"data.train={write_rows(tmp_path / 'rows.jsonl', [bad])}") as stage:
        assert all("answered 422" in x.grade.error and "tools" in x.grade.error for x in stage.play())


def test_a_dead_resources_server_is_a_failure(gym):
    recipe, processes = gym
    processes["weather"].kill()
    with staged(recipe, "rollout.episodes.timeout=5", "rollout.episodes.retries=0") as stage:
        assert all(sample.grade.error for sample in stage.play(range(1)))


@pytest.mark.usefixtures("prefect_server", "cluster")
def test_a_rollout_is_scored_by_its_agent_s_teacher(gym, tool_model, tmp_path):
    """The student is its own default teacher, which would give no gap."""
    other = save_model(tmp_path / "teacher", tool_tokenizer(), max_position_embeddings=4096)
    algorithm = {"type": "opd", "teachers": [str(tool_model), {"name": other, "agents": ["weather_agent"]}]}
    pipelines.train(gym[0] | {"algorithm": algorithm}, "train.steps=2", "rollout.max_age=1", run_dir=tmp_path / "run")
    step = untimed_metrics(tmp_path / "run")[-1]
    assert step["train/teacher_gap"] > 1 and step["train/advantages/max"] < -1 and step["train/teacher_coverage"] == 1
