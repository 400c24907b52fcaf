"""The page that a finished run gets."""

import pytest
from mlflow.artifacts import load_text
from prefect.client.schemas.filters import ArtifactFilter

from pawl import pipelines
from pawl.components.storage.run_directory import RunDirectory
from pawl.infra.services.mlflow_store import connect
from tests.reported_runs import data_of
from tests.runs import prefect_client, read_lines


def test_a_finished_run_has_a_page_that_both_trackers_link_to(unbroken, prefect_server):
    directory, client = RunDirectory(unbroken), connect()
    (shown,) = data_of(unbroken / "report.html")["runs"]
    rows = [row for file in directory.rollouts_files().values() for row in read_lines(file)]
    training = shown["splits"]["training"]
    assert (shown["state"], shown["step"], training["gaps"], training["has_tokens"]) == ("finished", 7, [], True)
    samples = [sample for group in training["browser"]["groups"] for sample in group["samples"]]
    assert [(x["text"], x["advantage"]) for x in samples] == [(x["completion"], x["advantage"]) for x in rows]

    experiment = client.get_experiment_by_name("pawl").experiment_id
    (run,) = client.search_runs([experiment], f"tags.`pawl.run_id` = '{directory.read_lineage().run_id}'")
    route = f"#/experiments/{experiment}/runs/{run.info.run_id}/artifacts/report.html)"
    assert route in run.data.tags["mlflow.note.content"]
    assert '"state":"finished"' in load_text(f"{run.info.artifact_uri}/report.html")
    with prefect_client(prefect_server) as prefect:
        own = ArtifactFilter(key={"any_": ["report"]}, flow_run_id={"any_": [directory.read_state().flow_run]})
        artifacts = prefect.read_artifacts(artifact_filter=own)
    assert any(route in artifact.data for artifact in artifacts)


@pytest.mark.workflow
def test_a_page_that_cannot_be_written_does_not_fail_the_run(toy, tmp_path, prefect_server, cluster):
    notes, run_dir = [], tmp_path / "run"

    def listener(event):
        notes.append(str(event))
        if (run_dir / "lineage.json").exists():
            (run_dir / "report.html").mkdir(exist_ok=True)

    assert pipelines.train(toy, "train.steps=1", run_dir=run_dir, listener=listener)["state"] == "finished"
    assert sum("page was not written" in note for note in notes) == 1
    assert RunDirectory(run_dir).read_state().published
