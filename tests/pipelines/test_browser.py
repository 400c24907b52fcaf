"""A run as a person sees it in the two UIs."""

import pytest

from pawl import pipelines
from tests.runs import pawl, write_recipe
from tests.servers import sign_in

pytestmark = pytest.mark.browser


def test_a_run_shows_in_both_uis(toy, tmp_path, page, monkeypatch):
    from mlflow import MlflowClient
    from playwright.sync_api import expect
    from prefect.client.orchestration import SyncPrefectClient
    from prefect.client.schemas.filters import FlowRunFilter

    result = pawl("train", write_recipe(tmp_path, toy), "train.steps=2", "--run-dir", tmp_path / "seen")
    assert result.returncode == 0, result.stderr
    with pipelines.ui() as addresses:
        with SyncPrefectClient(addresses.prefect_api, auth_string=addresses.prefect_credential) as client:
            # The server also has the steps of other tests' runs.
            (seen,) = client.read_flow_runs(flow_run_filter=FlowRunFilter(name={"any_": ["seen"]}))
            (step,) = client.read_flow_runs(
                flow_run_filter=FlowRunFilter(name={"any_": ["step-1"]}, parent_flow_run_id={"any_": [seen.id]})
            )
        assert page.goto(f"{addresses.prefect}/runs/flow-run/{step.id}").status == 401
        expect(page.get_by_text("pawl ui")).to_be_visible()
        sign_in(page, addresses.prefect_link)
        page.goto(f"{addresses.prefect}/runs/flow-run/{step.id}")
        page.get_by_role("tablist").get_by_text("Task Runs").click()
        for task in ("generate", "score", "logprob", "advantage", "pack", "train", "checkpoint"):
            expect(page.get_by_role("link", name=task, exact=True).first).to_be_visible()

        monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", addresses.mlflow_credential)
        client = MlflowClient(addresses.mlflow)
        experiment = client.get_experiment_by_name("pawl").experiment_id
        (run,) = client.search_runs([experiment], "run_name = 'seen'")
        address = f"{addresses.mlflow}/#/experiments/{experiment}/runs/{run.info.run_id}"
        unsigned = page.goto(address)  # On another port of the same host.
        assert unsigned.status == 401
        assert {"authorization", "cookie"}.isdisjoint(unsigned.request.all_headers())
        page.get_by_role("textbox").fill(addresses.mlflow_credential)
        page.get_by_role("button", name="Sign in").click()
        expect(page.get_by_text("train/reward", exact=True).first).to_be_attached()
        sign_in(page, addresses.mlflow_link)
        page.goto(f"{address}/artifacts/rollouts/from-step-000001.json")
        expect(page.get_by_role("columnheader", name="completion")).to_be_visible()
