"""Served deployments, a schedule, a work pool and PostgreSQL, driven by Prefect's command and its UI in a browser."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import FlowFilter

from pawl import pipelines
from pawl.components.core.home import credential
from pawl.infra.services.mlflow_store import connect
from pawl.infra.services.prefect_server import reporting_to
from pawl.pipelines.deployments import retrain
from tests.runs import PAWL, SETTINGS, assert_same_run, eventually, finished_stages, free_port, write_recipe
from tests.servers import background, listens, postgresql, sign_in
from tests.tiny import TOY_REWARD, write_rows

PREFECT = [sys.executable, "-m", "prefect"]
ENDLESS = ["train.steps=1000", "checkpoint.every=1000", "health.flat_reward_steps=null"]
FAILING_REWARD = """
import itertools
CALLS = itertools.count(1)

def score(prompt, completion, row):
    if next(CALLS) > 6 + 32:  # From step 2 on.
        raise ValueError("the judge is out")
    return completion.count(row["digit"]) / 3
"""


def local_credential():
    return credential("prefect", "pawl:")


def prefect(api, folder, *arguments):
    environment = os.environ | {"PREFECT_API_URL": api, "PREFECT_HOME": str(folder / ".prefect"), "COLUMNS": "200"}
    environment["PREFECT_API_AUTH_STRING"] = local_credential()
    result = subprocess.run(
        [*PREFECT, "--no-prompt", *arguments], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def start(api, folder, deployment, **parameters):
    printed = prefect(api, folder, "deployment", "run", deployment, "--params", json.dumps(parameters))
    return re.search(r"UUID: (\S+)", printed)[1]


def ended(api, flow_run_id, run_count=1):
    def final_state():
        with SyncPrefectClient(api, auth_string=local_credential()) as client:
            run = client.read_flow_run(flow_run_id)
        state = run.state
        return state and state.is_final() and (run.run_count >= run_count or state.is_crashed()) and state

    return eventually(final_state, 400)


@pytest.fixture(scope="module")
def served(toy, tmp_path_factory, prefect_server):
    folder = tmp_path_factory.mktemp("served")
    with background([*PAWL, "serve", write_recipe(folder, toy)], folder / "log", cwd=folder):
        api = f"{prefect_server.url}/api"
        eventually(lambda: "rerun/step" in prefect(api, folder, "deployment", "ls"), 300)
        yield SimpleNamespace(folder=folder, api=api, url=prefect_server.url, link=prefect_server.sign_in_link)


@pytest.mark.browser
def test_the_ui_shows_the_failed_stage_and_retry_goes_on_from_it(served, unbroken, page):
    from playwright.sync_api import expect

    reward, run_dir = served.folder / "judge.py", served.folder / "retried"
    reward.write_text(FAILING_REWARD)
    overrides = [*SETTINGS, "environment.function=judge.py:score", "checkpoint.every=10"]
    flow_run = start(served.api, served.folder, "train/recipe", overrides=overrides, run_dir="retried")
    assert ended(served.api, flow_run).is_failed()
    sampled, scored = finished_stages(run_dir, "generate"), finished_stages(run_dir, "score")
    assert (len(sampled), len(scored)) == (2, 1)

    sign_in(page, served.link)
    page.goto(f"{served.url}/runs/flow-run/{flow_run}")
    expect(page.get_by_text("ValueError: the judge is out (judge.py, line 7)").first).to_be_visible()
    for child in ("retried", "step-2"):
        page.get_by_role("tablist").get_by_text("Subflow Runs").click()
        page.get_by_role("link", name=child, exact=True).first.click()
    page.get_by_role("tablist").get_by_text("Task Runs").click()
    page.get_by_role("link", name="score", exact=True).first.click()
    expect(page.get_by_text("All 32 gradings of step 2 failed").first).to_be_visible()

    reward.write_text(TOY_REWARD)
    page.goto(f"{served.url}/runs/flow-run/{flow_run}")
    page.get_by_role("button", name="Retry").click()
    page.get_by_role("dialog").get_by_role("button", name="Retry").click()
    assert ended(served.api, flow_run, run_count=2).is_completed()
    assert sampled.items() <= finished_stages(run_dir, "generate").items()
    assert scored.items() <= finished_stages(run_dir, "score").items()
    assert_same_run(run_dir, unbroken)
    assert [item["from_step"] for item in json.loads((run_dir / "lineage.json").read_text())["reward_code"]] == [1, 2]

    again = ended(served.api, start(served.api, served.folder, "rerun/step", run_dir="retried", step=6, stage="score"))
    fork = Path(again.message.partition(" is finished")[0])
    assert pipelines.status(fork)["parent"].items() >= {"step": 5, "from_stage": "score"}.items()
    assert_same_run(fork, unbroken)


@pytest.mark.browser
def test_cancel_in_the_ui_saves_and_stops(served, page):
    run_dir = served.folder / "cancelled"
    flow_run = start(served.api, served.folder, "train/recipe", overrides=ENDLESS, run_dir="cancelled")
    eventually(lambda: (run_dir / "rollouts/step-000002.jsonl").exists(), 300)
    sign_in(page, served.link)
    page.goto(f"{served.url}/runs/flow-run/{flow_run}")
    page.get_by_role("button", name="Cancel").click()
    page.get_by_role("dialog").get_by_role("button", name="Confirm").click()
    assert ended(served.api, flow_run).is_cancelled()
    eventually(lambda: pipelines.status(run_dir)["state"] == "stopped")
    assert pipelines.status(run_dir)["checkpoints"][0] >= pipelines.status(run_dir)["step"] >= 2


@pytest.mark.browser
def test_parameters_are_typed(served):
    with pytest.raises(AssertionError, match="stage"):
        start(served.api, served.folder, "rerun/step", run_dir="x", step=1, stage="no such")


def many_held_out_rows(folder):
    """A lead on the toy's own six would be within the noise."""
    rows = [{"prompt": f"{letter} {digit}", "digit": digit} for letter in "nopqrstuvwxyz" for digit in "17"]
    return write_rows(folder / "held-out.jsonl", rows)


@pytest.mark.slow
def test_a_comparison_that_an_outage_spoilt_is_made_again(toy, tmp_path, prefect_server, cluster):
    reward, outage = tmp_path / "reward.py", "    if prompt > 'o':\n        raise ConnectionError('the judge is out')\n"
    head, rest = TOY_REWARD.splitlines(keepends=True)
    reward.write_text(head + outage + rest)
    settings = [f"environment.function={reward}:score", f"data.validation={many_held_out_rows(tmp_path)}"]
    arguments = write_recipe(tmp_path, toy), [*settings, "train.steps=10"], str(tmp_path / "runs")
    with reporting_to(prefect_server):
        first = retrain(*arguments, return_state=True)
        assert (first.name, first.is_failed(), "the judge is out" in first.message) == ("Undecided", True, True)
        assert not connect().get_registered_model("recipe").aliases
        reward.write_text(TOY_REWARD)
        states = [retrain(*arguments, return_state=True) for _ in range(2)]
    assert [state.name for state in states] == ["Promoted", "Unchanged"], states[0].message
    assert int(connect().get_model_version_by_alias("recipe", "champion").version) == 1


@pytest.mark.deployments
def test_a_schedule_trains_on_new_data_only_and_promotes_only_a_better_model(toy, tmp_path, prefect_server):
    rows = Path(shutil.copy(toy["data"]["train"], tmp_path))
    data = {"train": str(rows), "validation": str(many_held_out_rows(tmp_path))}
    recipe = Path(write_recipe(tmp_path, toy | {"data": data})).rename(tmp_path / "nightly.yaml")
    api, settings = f"{prefect_server.url}/api", ["train.steps=10"]

    def outcomes(count):
        with SyncPrefectClient(api, auth_string=local_credential()) as client:
            runs = client.read_flow_runs(flow_filter=FlowFilter(name={"any_": ["retrain"]}))
        states = [run.state for run in sorted(runs, key=lambda run: run.expected_start_time) if run.state.is_final()]
        return len(states) >= count and states

    with background([*PAWL, "serve", recipe, *settings, "--cron", "* * * * *"], tmp_path / "log", cwd=tmp_path):
        first, second = eventually(lambda: outcomes(2), 500)[:2]
        assert (first.name, second.name) == ("Promoted", "Unchanged"), first.message
        rows.write_text('{"prompt": "a 1", "digit": "3"}\n')  # It teaches the wrong answer.
        third = eventually(lambda: [state for state in outcomes(2)[2:] if state.name != "Unchanged"], 300)[0]
    assert third.name == "NotPromoted", third.message
    assert "version 1" in third.message
    assert len(list((tmp_path / "runs").iterdir())) == len(connect().search_model_versions("name = 'nightly'")) == 2
    assert int(connect().get_model_version_by_alias("nightly", "champion").version) == 1


@pytest.mark.deployments
def test_prefect_yaml_deploys_to_a_work_pool_on_a_server_with_postgresql(toy, unbroken, tmp_path):
    project, port = tmp_path / "project", free_port()
    pipelines.init(project)
    write_recipe(project, toy)
    api = f"http://127.0.0.1:{port}/api"
    environment = os.environ | {"PREFECT_API_URL": api, "PREFECT_HOME": str(tmp_path / "prefect")}
    server = [*PREFECT, "server", "start", "--host", "127.0.0.1", "--port", str(port), "--no-ui"]
    with (
        postgresql() as database,
        background(server, tmp_path / "server", env=environment | {"PREFECT_SERVER_DATABASE_CONNECTION_URL": database}),
    ):
        eventually(lambda: listens(port), 300)
        prefect(api, project, "work-pool", "create", "pawl", "--type", "process")
        prefect(api, project, "deploy", "--all")
        assert all(name in prefect(api, project, "deployment", "ls") for name in ("retrain/recipe", "rerun/step"))
        flow_run = start(api, project, "train/recipe", overrides=SETTINGS, run_dir=str(tmp_path / "run"))
        with background(
            [*PREFECT, "worker", "start", "--pool", "pawl"], tmp_path / "worker", env=environment, cwd=project
        ):
            assert ended(api, flow_run).is_completed(), (tmp_path / "worker").read_text()
        with SyncPrefectClient(api) as client:
            assert len(client.read_artifacts()) == 9  # Steps 0 to 7, and the report.
    assert not list((tmp_path / "prefect").glob("*.db"))
    assert_same_run(tmp_path / "run", unbroken)
