"""The flows that `pawl serve` serves and `prefect.yaml` deploys. Prefect's Retry continues a flow's run."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from prefect import flow, get_run_logger
from prefect.runtime import flow_run
from prefect.states import Cancelled, Completed, Failed, State

from pawl import pipelines
from pawl.components.core.handles import Listener, Stage, StepFinished
from pawl.components.errors import RunStoppedError
from pawl.infra.process.environment import prepare_environment
from pawl.pipelines import kubernetes
from pawl.pipelines.commands import promoting
from pawl.pipelines.commands.pipeline import checked_directory
from pawl.pipelines.launch.recipe_source import resolve_recipe
from pawl.pipelines.staged.loading import load_pipeline
from pawl.pipelines.staged.running import PipelineRun
from pawl.tasks.stage import stage as task


@flow(name="train", persist_result=False)
def train(recipe: str, overrides: list[str] | None = None, run_dir: str | None = None) -> State:
    """Start a run, or continue it.

    Args:
        recipe: A YAML file, or a shipped recipe.
        overrides: Recipe overrides, such as train.steps=20.
        run_dir: The run directory. Default: a new folder under runs/.
    """
    folder = run_dir or _flow_run_folder(Path("runs"), Path(recipe).stem)
    return _outcome(lambda log: pipelines.train(recipe, *overrides or (), run_dir=folder, listener=log))


@flow(name="pipeline", persist_result=False)
def pipeline(file: str, overrides: list[str] | None = None, run_dir: str | None = None) -> State:
    """Run the stages of a pipeline whose inputs have changed.

    Args:
        file: A YAML file with stages, or a shipped pipeline.
        overrides: Overrides for all stages or for one, such as seed=1 or sft.train.steps=20.
        run_dir: The folder for all stages' results. Default: runs/ and the file's name.
    """
    prepare_environment()  # A work pool's process has not had it, and the check comes before any run.
    loaded = load_pipeline(file, overrides or ())
    attempt = PipelineRun(loaded, list(loaded.stages), {}, checked_directory(loaded, run_dir), _log_notes())
    try:
        result = attempt.run()
    except RunStoppedError as error:
        return Cancelled(message=str(error))
    if ran := [name for name, stage in result["stages"].items() if not stage["reused"]]:
        return Completed(message=f"Ran {', '.join(ran)} in {result['run_dir']}.")
    return Completed(name="Unchanged", message=f"{result['run_dir']} has the results of these inputs already.")


@flow(name="rerun", persist_result=False)
def rerun(run_dir: str, step: int, stage: Stage = "generate", overrides: list[str] | None = None) -> State:
    """Redo a step from one of its stages, and continue. If the step was already trained on, the run is forked.

    Args:
        run_dir: The run's directory.
        step: The step to redo.
        stage: The first stage to redo. The results of earlier stages are reused.
        overrides: Recipe overrides, such as environment.function=fixed.py:score.
    """
    folder = _flow_run_folder(Path(run_dir).parent, Path(run_dir).name)
    request = str(flow_run.id)
    return _outcome(
        lambda log: pipelines.rerun(
            run_dir, step, stage, *overrides or (), fork_dir=folder, request=request, listener=log
        )
    )


@flow(name="retrain", persist_result=False)
def retrain(recipe: str, overrides: list[str] | None = None, runs_dir: str = "runs") -> State:
    """If the training data has changed: train, evaluate, and promote the model if it beats the current one.

    Args:
        recipe: A YAML file, or a shipped recipe. It needs data.validation.
        overrides: Recipe overrides, such as train.steps=20.
        runs_dir: The folder in which each version of the data gets a run directory.
    """
    settings = list(overrides or ())
    if resolve_recipe(recipe, settings).logging.model_name is None:
        settings.append(f"logging.model_name={Path(recipe).stem}")
    resolved = resolve_recipe(recipe, settings)
    promoting.require_promotable(resolved)

    run_dir = task(promoting.run_dir_for_the_data)(resolved, Path(runs_dir))
    if promoting.is_decided(run_dir):
        return Completed(name="Unchanged", message=f"The data is that of {run_dir}.")
    if not promoting.was_compared(run_dir):  # Training would refuse a reward that was fixed for the comparison.
        trained = _outcome(lambda log: pipelines.train(recipe, *settings, run_dir=run_dir, listener=log))
        if not trained.is_completed():
            return trained
    comparison = task(promoting.compare)(recipe, settings, run_dir)
    task(promoting.decide)(resolved, run_dir, comparison)
    if comparison.verdict.outcome == "undecided":
        return Failed(name="Undecided", message=comparison.describe(run_dir))
    name = "Promoted" if comparison.verdict.outcome == "better" else "NotPromoted"
    return Completed(name=name, message=comparison.describe(run_dir))


@flow(name="kubernetes", persist_result=False)
def on_kubernetes(
    recipe: str, infra: str = kubernetes.DEFAULT_FILE, overrides: list[str] | None = None, name: str | None = None
) -> None:
    """Submit a run to Kubernetes, and wait for its end. Retry joins the job, or continues its run.

    Args:
        recipe: A YAML file, or a shipped recipe.
        infra: The infrastructure file.
        overrides: Recipe overrides, such as train.steps=20 or infra.queue.name=research.
        name: The name of the job and its run directory. Default: a new name.
    """
    name, logger = name or _flow_run_folder(Path(), Path(recipe).stem).name, get_run_logger()
    kubernetes.run(recipe, *overrides or (), infra=infra, name=name)
    settings = kubernetes.infra_overrides(overrides or ())
    kubernetes.wait(name, *settings, infra=infra, listener=lambda event: logger.info("%s", event))


def _flow_run_folder(parent: Path, stem: str) -> Path:
    """Return a folder named after the flow run's id, which Retry keeps."""
    return parent / f"{re.sub('[{}]', '', stem)}-{str(flow_run.id)[-8:]}"


def _log_notes() -> Listener:
    """Return a listener that logs its notes to the current flow run."""
    logger = get_run_logger()

    def log(event: str | StepFinished) -> None:
        if isinstance(event, str):
            logger.info("%s", event)

    return log


def _outcome(work: Callable[[Listener], dict[str, Any]]) -> State:
    """Call `work` with a listener that logs its notes to Prefect, and return the flow's final state."""
    try:
        run = work(_log_notes())
    except RunStoppedError as error:
        return Cancelled(message=str(error))
    return Completed(message=f"{run['run_dir']} is finished at step {run['step']}.")
