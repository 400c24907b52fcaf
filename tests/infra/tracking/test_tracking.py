import json
import math
import os
import shutil
import socket
import threading
from types import SimpleNamespace

import pytest
from mlflow import MlflowClient
from mlflow.artifacts import load_text
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from pawl.components.errors import InputError
from pawl.components.metrics.summary import Histogram
from pawl.components.runs.inputs import open_inputs
from pawl.components.runs.resume import start_or_resume
from pawl.components.storage.run_directory import RunDirectory
from pawl.components.storage.run_records import Lineage
from pawl.infra.process.environment import patient_mlflow
from pawl.infra.services.mlflow_server import tracking_uri
from pawl.infra.services.mlflow_store import connect
from pawl.infra.tracking.base import TABLE_COLUMNS, StepReport
from pawl.infra.tracking.mlflow_run import has_server
from pawl.infra.tracking.mlflow_sink import MlflowSink, shows_histograms
from pawl.infra.tracking.prefect_sink import step_page
from pawl.infra.tracking.tracker import Tracker, build_sinks

EXAMPLE = dict.fromkeys(TABLE_COLUMNS) | {"prompt": "caf\u00e9", "completion": "\0 007", "reward": 1.0}
REPORT = StepReport(1, {"train/loss": 0.25}, {"reward": Histogram.of([0, 1, 1])}, [EXAMPLE])


@pytest.fixture
def track(recipe_with, tmp_path, request):
    def run(reports, *overrides):
        recipe, warnings = recipe_with(f"logging.experiment={request.node.name}", *overrides), []
        directory = RunDirectory(tmp_path)
        start_or_resume(directory, open_inputs(recipe), print)
        with Tracker(build_sinks(recipe, directory), warnings.append, patience=300) as tracker:
            for report in reports:
                tracker.log(report)
        return warnings

    return run


@pytest.fixture
def mlflow_runs(request):
    def search():
        client = MlflowClient(tracking_uri())
        return client.search_runs([client.get_experiment_by_name(request.node.name).experiment_id])

    return search


def test_mlflow_takes_any_name_and_keeps_names_apart(track, mlflow_runs):
    names = ["a+b", "a*b", "a_b", "../up", "x//y", "x/", ".", "", "\u4e2d", "\u6587", "n" * 300, "n" * 301]
    metrics = {f"train/rewards/{name}": 1e300 * index for index, name in enumerate(names)}
    assert track([StepReport(1, metrics)], f"model.chat_template={{{{ messages }}}}{{# {'a' * 7000} #}}") == []
    assert sorted(mlflow_runs()[0].data.metrics.values()) == sorted(metrics.values())


def test_a_continued_run_is_the_same_mlflow_run_with_no_point_missing_or_doubled(
    recipe_with, tmp_path, mlflow_runs, request
):
    directory, experiment = RunDirectory(tmp_path), f"logging.experiment={request.node.name}"
    reports = [StepReport(step, {"train/loss": step / 2, "timing/train/total_step_time": 1}) for step in range(6)]
    # The driver dies with steps 2 and 3 unsent, and the next one is taken back to step 1 by damage.
    for finished, sent, steps in ((range(4), range(2), 4), (range(4, 6), (1, 4), 9)):
        recipe = recipe_with(experiment, f"train.steps={steps}")
        if steps == 4:
            start_or_resume(directory, open_inputs(recipe), print)
        for step in finished:
            directory.metrics.append(step, reports[step].metrics)
        sink = MlflowSink(recipe, directory)
        sink.open()
        for step in sent:
            sink.log(reports[step])
    sink.close("FINISHED")
    (run,) = mlflow_runs()
    assert (run.data.params["train.steps"], run.data.tags["changed.train.steps"]) == ("4", "9")
    history = MlflowClient(tracking_uri()).get_metric_history(run.info.run_id, "train/loss")
    assert sorted((point.step, point.value) for point in history) == [(step, step / 2) for step in range(6)]


def test_a_table_of_rollouts_keeps_its_rows_across_starts(track, mlflow_runs):
    for steps in ((1, 2, 3), (4, 5)):
        examples = [EXAMPLE | {"completion": "007", "advantage": math.nan}]
        assert track([StepReport(step, {"train/loss": 0.5}, examples=examples) for step in steps]) == []
    (run,) = mlflow_runs()
    text = load_text(f"{run.info.artifact_uri}/rollouts/from-step-000001.json")
    table = json.loads(text, parse_constant=pytest.fail)
    rows = [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]
    assert [row["step"] for row in rows] == [1, 2, 3, 4, 5]
    assert rows[-1] == EXAMPLE | {"completion": "007", "step": 5}
    assert "rollouts/from-step-000001.json" in run.data.tags["mlflow.loggedArtifacts"]


def test_a_deleted_experiment_stays_deleted_and_later_runs_are_tracked(track, mlflow_runs):
    assert track([REPORT]) == []
    (before,) = mlflow_runs()
    connect().delete_experiment(before.info.experiment_id)
    assert track([REPORT]) == []
    (after,) = mlflow_runs()
    assert after.data.metrics == {"train/loss": 0.25}
    assert connect().get_run(before.info.run_id).info.lifecycle_stage == "deleted"


def test_the_recipe_chooses_the_store_and_the_runs_name(track, tmp_path_factory, pawl_home, monkeypatch):
    connect()
    copy = shutil.copy(pawl_home / "mlflow/mlflow.db", tmp_path_factory.mktemp("store"))  # Saves making its tables.
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "unused://")
    assert track([REPORT], f"logging.mlflow_tracking_uri=sqlite:///{copy}", "logging.mlflow_run_name=chosen") == []
    client = MlflowClient(f"sqlite:///{copy}")
    (run,) = client.search_runs([each.experiment_id for each in client.search_experiments()], "run_name = 'chosen'")
    assert run.info.artifact_uri.startswith((pawl_home / "mlflow/artifacts").as_uri())


def test_a_database_is_not_taken_for_a_server():
    uris = ["postgresql+psycopg2://host/db", "mysql://host/db", "sqlite:///a.db", "https://host", "databricks"]
    assert [has_server(SimpleNamespace(tracking_uri=uri)) for uri in uris] == [False] * 3 + [True] * 2


def test_a_transfer_gets_more_time_unless_the_user_set_the_limit(monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "3")
    with patient_mlflow():
        assert int(os.environ["MLFLOW_HTTP_REQUEST_TIMEOUT"]) >= 600
        assert os.environ["MLFLOW_HTTP_REQUEST_MAX_RETRIES"] == "3"
    assert os.environ["MLFLOW_HTTP_REQUEST_TIMEOUT"] == "20"


@pytest.mark.parametrize(
    ("overrides", "variable", "expected"),
    [
        (["logging.experiment=team/exp"], "", {"project": "team-exp", "entity": None}),
        ([], "mine", {"project": "mine"}),
        (
            ["logging={wandb_project: p, wandb_entity: e, wandb_tags: [t]}"],
            "mine",
            {"project": "p", "entity": "e", "tags": ("t",)},
        ),
    ],
)
def test_wandbs_names_come_from_the_recipe_then_its_variables(
    recipe_with, tmp_path, monkeypatch, overrides, variable, expected
):
    from pawl.infra.tracking.wandb_sink import WandbSink

    given = {}
    monkeypatch.setenv("WANDB_PROJECT", variable)
    monkeypatch.setattr("wandb.init", lambda **arguments: given.update(arguments))
    WandbSink(recipe_with(*overrides), SimpleNamespace(path=tmp_path, read_lineage=lambda: Lineage(run_id="a"))).open()
    assert given.items() >= expected.items()


@pytest.mark.parametrize("setting", ["wandb_project=a/b", "mlflow_tracking_uri=https://me:hunter2@host"])
def test_what_a_tracker_would_refuse_or_leak_is_refused_first(recipe_with, setting):
    with pytest.raises(InputError, match=setting.partition("=")[0]) as refusal:
        recipe_with("logging.wandb=true", f"logging.{setting}")
    assert "hunter2" not in str(refusal.value)


def test_sinks_are_built_only_once_there_is_a_report():
    calls = []

    def sinks():
        calls.append("built")
        yield SimpleNamespace(name="Listing", open=lambda: None, log=calls.append, close=calls.append)

    with Tracker(sinks(), pytest.fail) as tracker:
        assert calls == []
        tracker.log(REPORT)
    assert calls == ["built", REPORT, "FINISHED"]


def test_what_a_model_writes_stays_text_in_a_steps_artifact():
    page = step_page(StepReport(1, {}, examples=[EXAMPLE | {"completion": "```\n<b>\0"}]), None)
    assert page.endswith("````\n```\n<b>\N{REPLACEMENT CHARACTER}\n````")


def test_a_refused_value_costs_a_warning_and_not_the_later_steps(track, mlflow_runs):
    (warning,) = track([StepReport(1, {"train/loss": "not a number"}), StepReport(2, {"train/loss": 0.5})])
    assert "MLflow" in warning
    assert mlflow_runs()[0].data.metrics == {"train/loss": 0.5}


def test_a_server_that_is_down_costs_one_warning(track, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{closed.getsockname()[1]}")
        (warning,) = track([REPORT] * 5)
    assert "MLflow" in warning


def test_a_sink_that_hangs_does_not_hold_the_run():
    release, warnings = threading.Event(), []
    hanging = SimpleNamespace(name="Stuck", open=release.wait, log=lambda _: None, close=lambda _: None)
    with Tracker([hanging], warnings.append, patience=0.1) as tracker:
        tracker.log(REPORT)
    release.set()
    assert "does not answer" in warnings[0]


def test_tensorboard_and_wandb_get_metrics_histograms_and_rollouts(track, tmp_path):
    assert track([REPORT], "logging.tensorboard=true", "logging.wandb=true") == []
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [(point.step, point.value) for point in events.Scalars("train/loss")] == [(1, 0.25)]
    assert events.Histograms("reward")[0].histogram_value.num == 3
    (log,) = tmp_path.glob("wandb/offline-run-*/run-*.wandb")
    assert all(name in log.read_bytes() for name in (b"train/loss", b"histograms/reward", b"rollouts"))


@pytest.mark.parametrize("values", [[0.0], [1e18] * 2, [1.0, 1.0 + 1e-15], [-3.0, 0.0, 8.0]])
def test_any_rewards_make_a_histogram(values):
    assert sum(Histogram.of(values).counts) == len(values)


def test_a_long_run_gives_mlflow_few_pictures():
    shown = [step for step in range(1, 10_001) if shows_histograms(step)]
    assert (shown[98:102], shown[-2:], len(shown)) == ([99, 100, 110, 120], [9900, 10_000], 280)
