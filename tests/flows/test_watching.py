"""Whole runs that are watched, stopped by a callback or a rule, or diagnosed."""

import pytest
import torch

from pawl import pipelines
from pawl.cli.run_summary import status_lines
from pawl.components.core.display import Display
from pawl.components.core.handles import StepFinished, WarningNote
from pawl.components.recipe.load import load_recipe
from pawl.components.recipe.logged_metrics import logged_metrics
from pawl.components.storage.run_directory import RunDirectory
from tests.runs import SETTINGS, assert_same_run, final_weights, read_lines

pytestmark = pytest.mark.usefixtures("prefect_server", "cluster")
# No step can gain 9, so this stops at the second validation after step 0, whatever the weights.
PATIENCE = "train.early_stopping={patience: 2, min_delta: 9}"


class Counts(Display):
    """Keeps the notes, and the count of the stage with which each step ended."""

    is_live = True

    def __init__(self):
        super().__init__()
        self.notes, self.counts = [], {}

    def show_note(self, note):
        self.notes.append(note)

    def show_step(self, event):
        self.counts[self.activity.label] = self.activity.count()


@pytest.mark.workflow
def test_a_run_that_a_callback_stops_or_breaks_goes_on_to_the_unbroken_result(toy, unbroken, tmp_path):
    seen, events, run_dir = {}, [], tmp_path / "run"

    def stop_at_2(step):
        seen[step.step] = step.metrics, step.samples, step.validation_samples
        if step.step == 2:
            step.stop("enough")

    run = pipelines.train(toy, *SETTINGS, run_dir=run_dir, listener=events.append, callback=stop_at_2)
    assert (run["state"], run["step"], run["total_steps"], run["stop_reason"]) == ("finished", 2, 7, "enough")
    assert run["model"] and run["checkpoints"] == [2] and RunDirectory(run_dir).read_state().published
    assert run["history"] == read_lines(run_dir / "metrics.jsonl") == [{"step": n} | x[0] for n, x in seen.items()]
    assert seen[2][1:] == tuple(read_lines(unbroken / x / "step-000002.jsonl") for x in ("rollouts", "validation"))
    assert not seen[0][1] and not seen[1][2]
    assert [event.step for event in events if type(event) is StepFinished] == [0, 1, 2]
    assert all(isinstance(event, str | StepFinished) for event in events)

    with pytest.raises(ZeroDivisionError):
        pipelines.train(toy, *SETTINGS, run_dir=run_dir, callback=lambda step: 1 / (step.step - 4))
    run = pipelines.status(run_dir)
    assert (run["state"], run["step"], run["checkpoints"][-1], run["stop_reason"]) == ("stopped", 4, 4, None)

    display = Counts()
    run = pipelines.train(toy, *SETTINGS, run_dir=run_dir, listener=display)
    assert (run["stop_reason"], run["diagnoses"]) == (None, [])
    assert display.counts["validating"] == (6, 6, "graded")
    assert_same_run(run_dir, unbroken)
    logged = {name for line in run["history"] for name in line if name.startswith(("train/", "validation/"))}
    assert logged ^ logged_metrics(load_recipe(toy, SETTINGS)) <= {"validation/correct_samples"}


@pytest.mark.workflow
def test_a_run_that_dies_at_its_stopping_step_stops_there_and_stays_finished(toy, unbroken, tmp_path):
    def die_at_4(event):
        if isinstance(event, StepFinished) and event.step == 4:
            raise RuntimeError("died")

    run_dir, notes = tmp_path / "run", []
    with pytest.raises(RuntimeError, match="died"):
        pipelines.train(toy, *SETTINGS, PATIENCE, run_dir=run_dir, listener=die_at_4)
    run = pipelines.train(toy, *SETTINGS, PATIENCE, run_dir=run_dir)
    assert (run["state"], run["step"]) == ("finished", 4) and "2 validations" in run["stop_reason"]
    scores = {x["step"]: x["validation/accuracy"] for x in run["history"] if "validation/accuracy" in x}
    assert run["best"]["step"] == max(scores, key=scores.get) and run["best"]["step"] in [0, *run["checkpoints"]]
    assert (run_dir / "validation/step-000004.jsonl").read_text() == (
        unbroken / "validation/step-000004.jsonl"
    ).read_text()

    assert pipelines.train(toy, *SETTINGS, PATIENCE, run_dir=run_dir, listener=notes.append) == run
    assert any("finished already" in note and "2 validations" in note for note in notes)


@pytest.mark.slow  # The form that so violent a collapse takes may depend on the processor.
def test_a_real_collapse_is_named_once_in_the_run_and_in_its_status(toy, tmp_path):
    display = Counts()
    every_row = "rollout.prompts_per_step=20", "rollout.samples_per_prompt=4"  # So half of a fixed answer is wrong.
    settings = "train.steps=8", "train.optimizer.lr=0.5", *every_row
    run = pipelines.train(toy, *settings, run_dir=tmp_path / "run", listener=display)
    assert run["diagnoses"], run["history"]
    warnings = [note.partition(": ")[2][:16] for note in display.notes if isinstance(note, WarningNote)]
    assert warnings and len(set(warnings)) == len(warnings)
    assert run["diagnoses"][0]["message"] in "\n".join(status_lines(pipelines.status(tmp_path / "run")))


@pytest.mark.slow
def test_an_early_stop_keeps_the_best_step_and_can_be_verified_exported_forked_and_lifted(toy, unbroken, tmp_path):
    run_dir, settings = tmp_path / "run", (*SETTINGS, "checkpoint={every: 7, keep: 1}")
    rule = "train.early_stopping={patience: 3, metric: train/lr, higher_is_better: true}"  # Step 1 stays the best.
    run = pipelines.train(toy, *settings, rule, run_dir=run_dir)
    assert (run["step"], run["best"]["step"], run["checkpoints"]) == (4, 1, [1, 4])
    assert pipelines.export(run_dir, tmp_path / "best", step=1)["step"] == 1
    assert pipelines.evaluate(run_dir)
    assert pipelines.verify(run_dir)["faults"] == []

    fork = pipelines.fork(run_dir, at_step=1, run_dir=tmp_path / "fork")
    assert (fork["state"], fork["step"], len(fork["history"])) == ("finished", 4, 5)
    torch.testing.assert_close(final_weights(tmp_path / "fork"), final_weights(run_dir), atol=0, rtol=0)
    assert pipelines.train(toy, *settings, run_dir=run_dir)["best"] is None
    assert_same_run(run_dir, unbroken)


@pytest.mark.slow
def test_an_asynchronous_run_that_is_stopped_at_step_0_ends_after_its_first_update(toy, tmp_path):
    run = pipelines.train(toy, "rollout.max_age=1", run_dir=tmp_path / "run", callback=lambda step: step.stop())
    assert (run["state"], run["step"]) == ("finished", 1) and run["model"]
