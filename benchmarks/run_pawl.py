"""Times steps of `pawl train`, with Prefect, Ray, MLflow and the journal."""

import contextlib
import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from benchmarks.workload import WARM_UP_STEPS, TimedStep, Workload
from pawl import pipelines
from pawl.components.core.handles import StepFinished
from pawl.components.storage.run_directory import RunDirectory

_STAGES = {"generate": "generation", "logprob": "policy_and_reference_logprobs", "train": "policy_training"}


def _side_cpu_seconds() -> float:
    """Return the processor seconds so far of the driver, the servers, Ray's own processes and the graders."""
    total = 0.0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            if not " ".join(process.cmdline()).startswith(("ray::PawlTrainer", "ray::PawlEngine")):
                total += sum(process.cpu_times()[:2])
    return total


def run(workload: Workload, scratch: Path) -> list[TimedStep]:
    os.environ["PAWL_HOME"] = str(scratch / "home")
    # One more step goes first, as a run opens its trackers after the first. The last step saves a checkpoint.
    steps = 1 + WARM_UP_STEPS + workload.steps + 1
    directory, side = RunDirectory(scratch / "run"), dict[int, float]()

    def listener(event: object) -> None:
        if isinstance(event, StepFinished):
            side[event.step] = _side_cpu_seconds()

    pipelines.train(workload.recipe(steps, scratch), run_dir=directory.path, listener=listener)
    from benchmarks.matrix_work import step_flops

    def flops(step: int) -> float:
        rows = [json.loads(line) for line in directory.rollouts_file(step, False).read_text().splitlines()]
        return step_flops(workload.model, [(row["token_ids"], row["prompt_length"]) for row in rows])

    return [
        replace(_timed(x), matrix_flops=flops(x["step"]), side_cpu_seconds=side[x["step"]] - side[x["step"] - 1])
        for x in directory.metrics.read()[1 + WARM_UP_STEPS : -1]
    ]


def run_briefly(workload: Workload, scratch: Path) -> list[TimedStep]:
    """Time all steps but the first, for a model whose steps are so slow that none can be spared."""
    os.environ["PAWL_HOME"] = str(scratch / "home")
    directory = RunDirectory(scratch / "run")
    pipelines.train(workload.recipe(WARM_UP_STEPS + workload.steps, scratch), run_dir=directory.path)
    return [_timed(line) for line in directory.metrics.read()[WARM_UP_STEPS:]]


def _timed(line: dict[str, Any]) -> TimedStep:
    """Read a step's line of `metrics.jsonl`, leaving out the time of any checkpoint."""
    seconds = line["timing/train/total_step_time"] - line.get("timing/train/checkpoint", 0)
    stages = {stage: line[f"timing/train/{name}"] for stage, name in _STAGES.items()}
    return TimedStep(seconds, line["train/prompt_tokens"], line["train/generated_tokens"], stages)
