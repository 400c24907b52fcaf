"""Whole runs through the real Prefect, Ray and MLflow."""

import hashlib
import json
from collections import Counter

import numpy as np
import pytest
import torch
from mlflow import MlflowClient
from mlflow.artifacts import download_artifacts
from prefect.client.schemas.filters import ArtifactFilter, FlowRunFilter
from transformers import AutoModelForCausalLM, AutoTokenizer

from pawl import pipelines
from pawl.components.errors import CannotLearnError, OutOfMemoryError, PawlError
from pawl.components.records import Sampling
from pawl.infra.services.mlflow_server import tracking_uri
from tests.reference import plain_logprobs
from tests.runs import eventually, final_weights, prefect_client, read_lines, untimed_metrics
from tests.tiny import EOS, TOY_REWARD, save_tiny_model

pytestmark = pytest.mark.usefixtures("prefect_server", "cluster")
STEPS = 40
STAGES = {"sync_weights", "generate", "score", "logprob", "advantage", "pack", "train", "checkpoint", "report"}


@pytest.fixture(scope="module")
def learned(toy, tmp_path_factory, prefect_server, cluster):
    run_dir = tmp_path_factory.mktemp("runs") / "learned"
    settings = (
        f"train.steps={STEPS}",
        "rollout.samples_per_prompt=32",
        "health.flat_reward_steps=null",
        "logging.experiment=learned",
    )
    pipelines.train(toy, *settings, "validation.every=15", "checkpoint.keep=2", run_dir=run_dir)
    return run_dir


def test_a_tiny_model_learns_to_answer_held_out_prompts(learned):
    status = pipelines.status(learned)
    assert [point["step"] for point in status["validation"]] == [0, 15, 30, STEPS]
    assert status["validation"][0]["accuracy"] < 0.5
    assert status["validation"][-1]["accuracy"] > 0.9  # Ignoring the prompt gives at most 0.5.
    assert (status["state"], status["checkpoints"]) == ("finished", [30, STEPS])


def test_plain_transformers_gives_the_last_validations_completions(learned):
    model, tokenizer = (kind.from_pretrained(learned / "model") for kind in (AutoModelForCausalLM, AutoTokenizer))
    rows = read_lines(learned / f"validation/step-{STEPS:06}.jsonl")
    assert sorted(row["row"] for row in rows) == list(range(6))
    for row in rows:
        turn = [{"role": "user", "content": row["prompt"]}]
        prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
        assert model.generate(**prompt, max_new_tokens=3, do_sample=False)[0].tolist() == row["token_ids"]


def test_metrics_have_a_line_a_step_and_agree_with_the_rollouts(learned):
    lines = untimed_metrics(learned)
    assert [line["step"] for line in lines] == list(range(STEPS + 1))
    assert lines[0]["validation/samples"] == 6
    for line in lines[1:]:
        rows = read_lines(learned / f"rollouts/step-{line['step']:06}.jsonl")
        rewards = np.array([row["reward"] for row in rows]).reshape(4, 32)
        mixed = rewards.min(1) < rewards.max(1)
        assert line["train/reward"] == pytest.approx(rewards.mean())
        assert line["train/groups/mixed"] == mixed.mean()
        assert line["train/groups/all_right"] == (~mixed & (rewards[:, 0] > 0)).mean()
        assert line["train/truncation_rate"] == np.mean([row["finish_reason"] == "length" for row in rows])
        assert 1 <= line["train/token_mult_prob_error"] < 1.001


def test_prefect_shows_a_flow_run_for_each_step_with_its_tasks(learned, prefect_server):
    with prefect_client(prefect_server) as client:
        (run,) = client.read_flow_runs(flow_run_filter=FlowRunFilter(name={"any_": ["learned"]}))
        steps = client.read_flow_runs(flow_run_filter=FlowRunFilter(parent_flow_run_id={"any_": [run.id]}))
        assert sorted(step.name for step in steps) == sorted(f"step-{number + 1}" for number in range(STEPS))
        assert all(each.state.is_completed() for each in (run, *steps))
        last = FlowRunFilter(id={"any_": [step.id for step in steps if step.name == f"step-{STEPS}"]})

        def completed():
            # The server records a task run a moment before its state.
            tasks = client.read_task_runs(flow_run_filter=last)
            return Counter(task.name for task in tasks if task.state and task.state.is_completed())

        eventually(lambda: completed() == Counter([*STAGES, "sync_weights", "validate"]))
        (artifact,) = client.read_artifacts(artifact_filter=ArtifactFilter(flow_run_id={"any_": last.id.any_}))

    (tracked,) = MlflowClient(tracking_uri()).search_model_versions("name = 'learned'")
    assert f"/runs/{tracked.run_id})" in artifact.data
    assert f"| `train/entropy` | {untimed_metrics(learned)[-1]['train/entropy']:.6g} |" in artifact.data
    assert read_lines(learned / f"rollouts/step-{STEPS:06}.jsonl")[0]["prompt"] in artifact.data


def test_the_registry_has_the_model_with_the_hashes_of_what_made_it(learned, toy, tmp_path):
    (version,) = MlflowClient(tracking_uri()).search_model_versions("name = 'learned'")
    download_artifacts(version.source, dst_path=str(tmp_path))
    (weights,) = tmp_path.glob("*/model.safetensors")
    assert weights.read_bytes() == (learned / "model/model.safetensors").read_bytes()
    lineage = json.loads((learned / "lineage.json").read_text())
    assert version.tags["pawl.sha256.training_data"] == lineage["hashes"]["training data"]
    assert version.tags["pawl.sha256.final_model"] == lineage["final_model"]["sha256"] != lineage["hashes"]["model"]
    assert version.tags["pawl.sha256.reward_code"] == hashlib.sha256(TOY_REWARD.encode()).hexdigest()


def test_eval_gives_the_last_validations_metrics(learned, toy):
    validation = {name: value for name, value in untimed_metrics(learned)[-1].items() if name.startswith("validation")}
    assert pipelines.evaluate(toy, model=learned / "model").items() >= validation.items()
    assert pipelines.evaluate(toy)["validation/accuracy"] == untimed_metrics(learned)[0]["validation/accuracy"]


def test_mlflow_has_the_recipe_metrics_histograms_and_rollouts(learned):
    client = MlflowClient(tracking_uri())
    experiment = client.get_experiment_by_name("learned").experiment_id
    (run,) = client.search_runs([experiment])
    assert (run.info.status, run.data.params["train.steps"]) == ("FINISHED", str(STEPS))
    logged = {point.step: point.value for point in client.get_metric_history(run.info.run_id, "train/entropy")}
    assert logged == {line["step"]: line["train/entropy"] for line in untimed_metrics(learned)[1:]}
    assert all(run.data.metrics[f"memory/peak_gb/{stage}"] > 0 for stage in STAGES - {"report"})
    assert {"train/kl_penalty", "timing/train/generation", "timing/train/policy_training"} <= run.data.metrics.keys()
    assert len(client.list_artifacts(run.info.run_id, "histograms")) == STEPS
    assert len(client.load_table(experiment, "rollouts/from-step-000001.json")) == 8 * STEPS


@pytest.mark.parametrize(
    "layout",
    [
        ["train.microbatch_tokens=12", "train.logprob_tokens=30", "rollout.engine.max_sequences=5"],
        ["train.backend.workers=2", "rollout.engine.replicas=2", "environment.workers=2", "resources.colocate=false"],
    ],
    ids=["small budgets", "two of each worker"],
)
@pytest.mark.slow
def test_a_run_equals_grpo_written_out_on_plain_transformers(toy, tmp_path, layout):
    """Two steps of four updates each, with clipping that bites and a KL penalty."""
    maths = [
        "train.steps=2",
        "train.batch_size=16",
        "train.passes=2",
        "algorithm.kl_coef=0.5",
        "rollout.temperature=0.8",
    ]
    maths += ["train.optimizer={lr: 0.02, eps: 0.001}", "rollout.max_new_tokens=12", "data.validation=null"]
    pipelines.train(toy, *maths, *layout, "logging={experiment: plain, sample_rollouts: 0}", run_dir=tmp_path)

    policy, start = (AutoModelForCausalLM.from_pretrained(toy["model"]["name"]) for _ in range(2))
    optimizer = torch.optim.AdamW(policy.parameters(), lr=0.02, eps=1e-3, weight_decay=0)

    def logprobs(module, row):
        trained = np.arange(len(row["token_ids"])) >= row["prompt_length"]
        return plain_logprobs(module, row["token_ids"], trained, Sampling(0.8))

    for step in (1, 2):
        rows = read_lines(tmp_path / f"rollouts/step-{step:06}.jsonl")
        rewards = np.array([row["reward"] for row in rows]).reshape(4, 8)
        centred = rewards - (rewards.sum(1, keepdims=True) - rewards) / 7
        advantages = (centred / (rewards.std(1, ddof=1, keepdims=True) + 1e-6)).ravel()
        with torch.no_grad():
            old, reference = ([logprobs(module, row) for row in rows] for module in (policy, start))
        for indices in [range(16), range(16, 32)] * 2:
            terms = []
            for index in indices:
                now, advantage = logprobs(policy, rows[index]), advantages[index]
                ratio, gap = (now - old[index]).exp(), reference[index] - now
                surrogate = torch.maximum(-advantage * ratio, -advantage * ratio.clamp(0.8, 1.2))
                terms.append(surrogate + 0.5 * (now - now.detach()).exp() * (gap.exp() - 1 - gap))
            optimizer.zero_grad()
            torch.cat(terms).mean().backward()
            torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
            optimizer.step()

    torch.testing.assert_close(final_weights(tmp_path), policy.state_dict(), atol=1e-4, rtol=0)
    assert all(line["train/clipped_share"] > 0 and line["train/updates"] == 4 for line in untimed_metrics(tmp_path))
    client = MlflowClient(tracking_uri())
    for run in client.search_runs([client.get_experiment_by_name("plain").experiment_id]):
        assert client.list_artifacts(run.info.run_id, "rollouts") == []


@pytest.mark.slow
def test_a_hybrid_model_trains_for_an_epoch_on_the_slower_path_and_says_so(toy, tmp_path):
    notes, model = [], save_tiny_model(tmp_path / "model", "lfm2")
    settings = (f"model.name={model}", "train.epochs=1", "rollout.prompts_per_step=8", "rollout.stop_token_ids=[9]")
    pipelines.train(toy, *settings, run_dir=tmp_path / "run", listener=notes.append)
    for worker in ("trainer", "engine"):
        assert any(f"{worker} takes a slower path" in str(note) and "conv layers" in str(note) for note in notes)
    assert all(line["train/token_mult_prob_error"] < 1.001 for line in untimed_metrics(tmp_path / "run")[1:])
    drawn = Counter(row["row"] for file in (tmp_path / "run/rollouts").iterdir() for row in read_lines(file))
    assert drawn == dict.fromkeys(range(20), 8)
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "run/model").generation_config.eos_token_id == [EOS, 9]


@pytest.mark.slow
def test_a_run_whose_gradients_overflow_stops_and_is_never_a_success(toy, tmp_path):
    overflowing = "algorithm.loss.entropy_coef=1e300"
    with pytest.raises(CannotLearnError, match="not finite in each of the last 3 steps"):
        pipelines.train(toy, overflowing, run_dir=tmp_path)
    assert pipelines.status(tmp_path).items() >= {"state": "failed", "step": 3, "checkpoints": [3]}.items()
    assert untimed_metrics(tmp_path)[1].items() >= {"train/grad_norm": None, "train/skipped_updates": 1}.items()
    with pytest.raises(PawlError, match="The policy had no update"):  # The steps that stopped it do not do so again.
        pipelines.train(toy, overflowing, run_dir=tmp_path)


@pytest.mark.slow
def test_running_out_of_memory_names_the_setting(toy, tmp_path):
    model = save_tiny_model(tmp_path / "model", max_position_embeddings=10**15)
    with pytest.raises(OutOfMemoryError, match=r"sampling\. Lower rollout\.engine\.max_sequences"):
        pipelines.train(toy, f"model.name={model}", f"rollout.max_new_tokens={10**14}", run_dir=tmp_path / "run")
    assert pipelines.status(tmp_path / "run")["state"] == "failed"
