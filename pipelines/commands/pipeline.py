"""The command that runs a pipeline's stages as one Prefect flow."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pawl.components.core.handles import Listener
from pawl.components.errors import InputError, RunStoppedError
from pawl.components.models.files import find_files
from pawl.components.recipe.overrides import Override
from pawl.components.storage.outputs import OutputFile, OutputFolder, is_evaluation_metrics, is_evaluation_samples
from pawl.infra.driver.services import kept_services
from pawl.infra.process.stop import handling_signals
from pawl.infra.services.prefect_server import reporting_to
from pawl.pipelines.launch.pipeline_source import PipelineSource
from pawl.pipelines.staged.definition import Pipeline, PipelineStage
from pawl.pipelines.staged.directory import PipelineDirectory
from pawl.pipelines.staged.loading import load_pipeline
from pawl.pipelines.staged.versions import METRICS_FILE, SAMPLES_FILE

if TYPE_CHECKING:
    from pawl.pipelines.staged.running import PipelineRun

PathText = str | os.PathLike[str]


def pipeline(
    source: PipelineSource,
    *overrides: Override,
    run_dir: PathText | None = None,
    stage: str | None = None,
    results: PathText | None = None,
    listener: Listener | None = None,
) -> dict[str, Any]:
    """Run the stages whose inputs have changed, and return each stage's result under `stages`.

    An override is `key=value` for all stages, or `STAGE.key=value`. With `stage`, only that stage and those that it
    needs are run. With `results` too, it alone runs: it reads their models from that folder, and adds its own result.
    Bad input in any stage raises `InputError` before the first starts, and a stop raises `RunStoppedError`.
    """
    loaded = load_pipeline(source, overrides)
    directory = checked_directory(loaded, run_dir)
    if stage is not None and stage not in loaded.stages:
        raise InputError(f"{loaded.source} has no stage {stage}, only {', '.join(loaded.stages)}", key="--stage")
    names, given, copy = loaded.leading_to(stage) if stage else list(loaded.stages), dict[str, Path](), None
    if results is not None:
        if stage is None:
            raise InputError("--results is for one stage: name it with --stage.")
        names, given = [stage], _earlier_results(loaded, stage, Path(results))
        if Path(results).resolve() == directory.path.resolve():
            raise InputError(f"{results} is the pipeline's own directory", key="--results", hint="Choose another.")
        copy = _copier(loaded.stages[stage], directory.path / stage, Path(results, stage))
    with handling_signals(), kept_services() as services:
        from pawl.pipelines.staged.running import PipelineRun

        with reporting_to(services.prefect):
            result = _in_flow(PipelineRun(loaded, names, given, directory, listener))
    if copy:
        copy()
    return result


def checked_directory(loaded: Pipeline, run_dir: PathText | None) -> PipelineDirectory:
    directory = PipelineDirectory(Path(run_dir) if run_dir else Path("runs", loaded.name))
    directory.check(loaded.stages)
    return directory


def _earlier_results(loaded: Pipeline, name: str, results: Path) -> dict[str, Path]:
    stage = loaded.stages[name]
    if not (stage.makes_model or stage.is_evaluation):
        raise InputError(f"stage {name} only collects rollouts, which stay in its run", key="--results")
    given = {needed: (results / needed).absolute() for needed in stage.needs}
    for needed, folder in given.items():
        if not folder.is_dir():
            hint = f"Run --stage {needed} first."
            raise InputError(f"stage {name} needs the model in {folder}", key="--results", hint=hint)
    return given


def _copier(stage: PipelineStage, link: Path, target: Path) -> Callable[[], None]:
    """Check that `target` can take the stage's result, and return the function that copies it there."""
    kinds = {METRICS_FILE: is_evaluation_metrics, SAMPLES_FILE: is_evaluation_samples} if stage.is_evaluation else {}
    outputs = [OutputFile(target / name, "--results", is_ours) for name, is_ours in kinds.items()]
    model = OutputFolder(target, "--results")

    def copy_evaluation() -> None:
        for output in outputs:
            output.write((link / output.path.name).read_bytes())

    def copy_model() -> None:
        with model.filling() as folder:  # The snapshot says which run and step it is from, and so does its copy.
            shutil.copytree(find_files(str(link), None, "--results", True).folder, folder, dirs_exist_ok=True)

    for check in [output.check for output in outputs] or [model.check]:
        check()
    return copy_evaluation if outputs else copy_model


def _in_flow(attempt: "PipelineRun") -> dict[str, Any]:
    from prefect import flow
    from prefect.exceptions import CancelledRun
    from prefect.states import Cancelled

    @flow(name="pipeline", flow_run_name=attempt.directory.path.name.replace("{", "{{").replace("}", "}}"))
    def stages() -> object:
        try:
            result.update(attempt.run())
        except RunStoppedError as error:
            return Cancelled(message=str(error))
        return None

    result: dict[str, Any] = {}
    try:
        stages.with_options(persist_result=False)()
    except CancelledRun as error:
        raise RunStoppedError(str(error)) from None
    return result
