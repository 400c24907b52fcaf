"""The flows that `pawl serve` serves and `prefect.yaml` deploys. Retry runs one from the top, which continues it."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from prefect import flow, get_run_logger
from prefect.runtime import flow_run
from prefect.states import Cancelled, Completed, State

from pawl import pipelines
from pawl.components.errors import RunStoppedError
from pawl.components.handles import Listener, Stage, StepFinished
from pawl.pipelines import kubernetes, promoting
from pawl.pipelines.recipe_source import resolve_recipe
from pawl.tasks.stage import stage as task


@flow(name="train", persist_result=False)
def train(recipe: str, overrides: list[str] | None = None, run_dir: str | None = None) -> State:
    """Start a run, or continue it.

    Args:
        recipe: A YAML file, or a shipped recipe.
        overrides: Such as train.steps=20.
        run_dir: Where the run keeps everything. Unset: a new folder under runs/.
    """
    folder = run_dir or _own_folder(Path("runs"), Path(recipe).stem)
    return _outcome(lambda log: pipelines.train(recipe, *overrides or (), run_dir=folder, listener=log))


@flow(name="rerun", persist_result=False)
def rerun(run_dir: str, step: int, stage: Stage = "generate", overrides: list[str] | None = None) -> State:
    """Do a step again from one of its stages, and go on. A step that was trained on is forked.

    Args:
        run_dir: The run's directory.
        step: The step to do again.
        stage: The first stage to do again. Those before it are reused.
        overrides: Such as environment.function=mended.py:score.
    """
    folder = _own_folder(Path(run_dir).parent, Path(run_dir).name)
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
        overrides: Such as train.steps=20.
        runs_dir: Where each version of the data gets its run directory.
    """
    settings = list(overrides or ())
    if resolve_recipe(recipe, settings).logging.model_name is None:
        settings.append(f"logging.model_name={Path(recipe).stem}")
    resolved = resolve_recipe(recipe, settings)
    promoting.require_promotable(resolved)

    run_dir = task(promoting.run_dir_for_the_data)(resolved, Path(runs_dir))
    if promoting.is_decided(run_dir):
        return Completed(name="Unchanged", message=f"The data is that of {run_dir}.")
    trained = _outcome(lambda log: pipelines.train(recipe, *settings, run_dir=run_dir, listener=log))
    if not trained.is_completed():
        return trained
    comparison = task(promoting.compare)(recipe, settings, run_dir)
    task(promoting.decide)(resolved, run_dir, comparison)
    current = f"version {comparison.current_version}" if comparison.current_version else "the base model"
    message = f"{run_dir} scores {comparison.candidate:.4g}, and {current} {comparison.current:.4g}."
    return Completed(name="Promoted" if comparison.is_better else "NotPromoted", message=message)


@flow(name="kubernetes", persist_result=False)
def on_kubernetes(
    recipe: str, infra: str = kubernetes.DEFAULT_FILE, overrides: list[str] | None = None, name: str | None = None
) -> None:
    """Submit a run to Kubernetes, and wait for its end. Retry joins the job, or continues its run.

    Args:
        recipe: A YAML file, or a shipped recipe.
        infra: The infrastructure file.
        overrides: Such as train.steps=20 or infra.queue.name=research.
        name: Of the job and its run directory. Unset: a new one.
    """
    name, logger = name or _own_folder(Path(), Path(recipe).stem).name, get_run_logger()
    kubernetes.run(recipe, *overrides or (), infra=infra, name=name)
    own = kubernetes.own_overrides(overrides or ())
    kubernetes.wait(name, *own, infra=infra, listener=lambda event: logger.info("%s", event))


def _own_folder(parent: Path, stem: str) -> Path:
    """By the flow run's id, which Retry keeps."""
    return parent / f"{re.sub('[{}]', '', stem)}-{str(flow_run.id)[-8:]}"


def _outcome(work: Callable[[Listener], dict[str, Any]]) -> State:
    logger = get_run_logger()

    def log(event: str | StepFinished) -> None:
        if isinstance(event, str):
            logger.info("%s", event)

    try:
        run = work(log)
    except RunStoppedError as error:
        return Cancelled(message=str(error))
    return Completed(message=f"{run['run_dir']} is finished at step {run['step']}.")
