"""The body of a pipeline's Prefect flow: check all stages, then take each as a task, reusing the results that exist."""

import gc
import json
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from prefect import Task
from prefect.cache_policies import NO_CACHE
from prefect.runtime import flow_run

from pawl.components.config.schema import Recipe
from pawl.components.config.section import as_mapping
from pawl.components.core import files
from pawl.components.core.handles import Listener
from pawl.components.core.pins import NO_PINS
from pawl.components.errors import RunStoppedError
from pawl.components.models.files import find_files
from pawl.components.runs.inputs import Inputs
from pawl.components.storage.outputs import OutputFolder
from pawl.components.storage.run_directory import RunDirectory
from pawl.infra.process.stop import handling_signals
from pawl.infra.services.flow_runs import close_abandoned
from pawl.pipelines.commands.evaluate import evaluate
from pawl.pipelines.commands.status import run_result
from pawl.pipelines.launch.launcher import launch
from pawl.pipelines.launch.notebook_progress import in_notebook
from pawl.pipelines.launch.watching import watching
from pawl.pipelines.staged.checking import survey
from pawl.pipelines.staged.definition import BASE, Pipeline, PipelineStage, naming_stage
from pawl.pipelines.staged.directory import PipelineDirectory
from pawl.pipelines.staged.versions import METRICS_FILE, SAMPLES_FILE, find_version, is_done, open_stage

Result = TypeVar("Result")
_GO_ON = "The same command continues the pipeline."


@dataclass(frozen=True)
class Outcome:
    version: Path
    is_reused: bool


@dataclass
class PipelineRun:
    """One attempt at some of a pipeline's stages. The directory, not Prefect's database, says what is done."""

    pipeline: Pipeline
    names: Sequence[str]  # The stages to bring up to date.
    given: Mapping[str, Path]  # The models of the other stages that those need.
    directory: PipelineDirectory
    listener: Listener | None
    began: float = field(default_factory=time.monotonic)
    outcomes: dict[str, Outcome] = field(default_factory=dict)

    def run(self) -> dict[str, Any]:
        """Run the stages within the current Prefect flow, and describe their results."""
        with self.directory.owned():
            self._take_over_from_last_flow_run()
            done = _as_task("check", self._check)
            for name in self.names:
                upstream = [self.outcomes[x] for x in self.pipeline.stages[name].needs if x in self.outcomes]
                label = f"{name} (reused)" if name in done else name
                self.outcomes[name] = _as_task(label, lambda: self._take(name, done.get(name)), upstream)  # noqa: B023
        return {"run_dir": str(self.directory.path), "stages": {name: self._describe(name) for name in self.names}}

    def _take_over_from_last_flow_run(self) -> None:
        file = self.directory.flow_run_file
        if file.exists() and (last := file.read_text()) != str(flow_run.id):
            close_abandoned(last)
        files.write_atomically(file, str(flow_run.id).encode())

    def _check(self) -> dict[str, Path]:
        """Check the stages, and remove the links to results that are out of date before any stage runs."""
        self._note(f"Checking {', '.join(self.names)}.")
        found = survey(self.pipeline, self.names, self.directory, self.given)
        for name, report in found.reports.items():
            for error in {trial["error"] for trial in report["rewards"]} - {None}:
                self._note(f"The reward of stage {name} gave no grade for a made-up completion: {error}")
        changed = [x for x in self.names if x not in found.done or self.directory.current(x) != found.done[x]]
        stale = self.pipeline.following(changed) - found.done.keys()
        self.directory.unlink_all_but(self.pipeline.stages.keys() - stale)
        for name, version in found.done.items():
            self.directory.link(name, version)
        return found.done

    def _take(self, name: str, done: Path | None) -> Outcome:
        heading = f"Stage {name} ({self.names.index(name) + 1} of {len(self.names)})"
        if done:
            self._note(f"{heading}: its inputs are those of {done}, so that is reused.")
            return Outcome(done, is_reused=True)
        self._note(heading)
        models = {**self.given, **{stage: outcome.version for stage, outcome in self.outcomes.items()}}
        stage = self.pipeline.stages[name].bound(models.__getitem__)
        with naming_stage(self.pipeline.source, name):
            return self._evaluate(stage) if stage.is_evaluation else self._train(stage)

    def _train(self, stage: PipelineStage) -> Outcome:
        was_done = False

        def choose_directory(inputs: Inputs) -> RunDirectory:
            nonlocal was_done
            version = find_version(self.directory, stage, [inputs])
            was_done = is_done(stage, version)
            self.directory.link(stage.name, version)  # The run has no model until it has finished.
            return RunDirectory(version)

        with watching(self.listener) as watcher:
            version = launch(self._within_pipeline(stage), choose_directory, watcher, NO_PINS).path
        return Outcome(version, was_done)

    def _within_pipeline(self, stage: PipelineStage) -> Recipe:
        """Return the stage's recipe with one registered name for all versions, and with the time that is left."""
        logging, saving = stage.recipe.logging, stage.recipe.checkpoint
        logging = replace(logging, model_name=logging.model_name or f"{self.pipeline.name}-{stage.name}")
        if saving.budget_seconds is not None:
            left = int(saving.budget_seconds - (time.monotonic() - self.began))
            if left <= 0 and not all(outcome.is_reused for outcome in self.outcomes.values()):
                raise RunStoppedError(f"Stopped: checkpoint.must_save_by leaves no time for {stage.name}. {_GO_ON}")
            saving = replace(saving, must_save_by="{}:{:02}".format(*divmod(max(left, 1), 60)))
        return replace(stage.recipe, logging=logging, checkpoint=saving)

    def _evaluate(self, stage: PipelineStage) -> Outcome:
        version = find_version(self.directory, stage, open_stage(stage))
        if not (was_done := is_done(stage, version)):
            scored = {
                key: name if name == BASE else str(find_files(name, None, f"evaluate.{key}", True).folder)
                for key, name in stage.scored.items()
            }
            with OutputFolder(version, "--run-dir").filling() as folder:
                output, samples = folder / METRICS_FILE, folder / SAMPLES_FILE
                model, against = scored["model"], scored.get("against")
                evaluate(as_mapping(stage.recipe), model=model, against=against, output=output, samples=samples)
            _release_gpu_memory()
        self.directory.link(stage.name, version)
        return Outcome(version, was_done)

    def _describe(self, name: str) -> dict[str, Any]:
        stage, outcome = self.pipeline.stages[name], self.outcomes[name]
        about = {"path": str(self.directory.path / name), "reused": outcome.is_reused}
        if not stage.is_evaluation:
            return about | run_result(RunDirectory(outcome.version))
        return about | {"evaluate": stage.scored, "metrics": json.loads((outcome.version / METRICS_FILE).read_bytes())}

    def _note(self, text: str) -> None:
        if self.listener is not None:
            self.listener(text)
        elif in_notebook():
            print(text)


def _release_gpu_memory() -> None:
    """An evaluation runs in this process, and the next stage's workers need the memory that it used."""
    import torch

    gc.collect()
    torch.cuda.empty_cache()


def _as_task(name: str, work: Callable[[], Result], upstream: Sequence[Outcome] = ()) -> Result:
    """Call `work` as a Prefect task. `upstream` are the results from which Prefect draws the task's edges."""

    def stage(upstream: Sequence[Outcome]) -> Result:
        try:
            with handling_signals():
                return work()
        except KeyboardInterrupt:
            raise RunStoppedError(f"Stopped. {_GO_ON}") from None

    return Task(stage, name="stage", task_run_name=name, cache_policy=NO_CACHE, persist_result=False)(upstream)
