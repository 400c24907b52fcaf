"""Measures the driver's cost of a step at two batch sizes: `python -m benchmarks.driver`.

Each run has a fresh process as its driver. The model is tiny, since the driver's work does not depend on it.
"""

import argparse
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import psutil

from pawl.components.core.handles import StepFinished
from pawl.infra.process.environment import prepare_environment

_SAMPLES_PER_PROMPT = 8
_ROWS = 20_000
_CHARACTERS = 120  # Of a prompt, and of an answer. Each is a token.
_WARM_UP_STEPS = 2
_IDLE_SECONDS = 10


@dataclass(frozen=True)
class Reading:
    """The driver's state at the end of a step. The processor time covers its threads, and no other process."""

    cpu_seconds: float
    wall_seconds: float
    resident_mb: float


def _base_recipe(folder: Path, steps: int) -> dict[str, Any]:
    from tests.tiny import toy_recipe, write_rows

    def text() -> str:
        return "".join(chooser.choices("abcdefghijklmnopqrstuvwxyz ", k=_CHARACTERS))

    chooser, recipe = random.Random(0), toy_recipe(folder)
    rows = [{"prompt": text(), "answer": text(), "digit": "7"} for _ in range(_ROWS)]
    recipe["data"] = {"train": str(write_rows(folder / "rows.jsonl", rows))}
    recipe["train"]["steps"] = steps
    return recipe | {"checkpoint": {"every": 2}, "logging": {"register": False}}  # So that pruning counts too.


def _with_batch(base: dict[str, Any], algorithm: str, rows: int) -> dict[str, Any]:
    if algorithm == "grpo":
        rollout = {"prompts_per_step": rows, "samples_per_prompt": _SAMPLES_PER_PROMPT, "max_new_tokens": 3}
        return base | {"algorithm": {"type": "grpo", "kl_coef": 0.1}, "rollout": rollout}
    offline = {name: section for name, section in base.items() if name not in ("rollout", "environment")}
    return offline | {"algorithm": {"type": algorithm}, "train": base["train"] | {"batch_size": rows}}


def _drive(recipe: dict[str, Any], run_dir: Path) -> tuple[list[Reading], float]:
    """Run the steps, and also measure the share of a core that an idle driver takes."""
    from pawl import pipelines

    def listener(event: object) -> None:
        if isinstance(event, StepFinished) and event.step >= _WARM_UP_STEPS:
            readings.append(Reading(time.process_time(), time.monotonic(), psutil.Process().memory_info().rss / 1e6))
            if event.step == event.total_steps:
                time.sleep(_IDLE_SECONDS / 2)  # For the step's records to reach the servers.
                began = time.process_time()
                time.sleep(_IDLE_SECONDS)
                idle.append((time.process_time() - began) / _IDLE_SECONDS)

    readings, idle = list[Reading](), list[float]()
    pipelines.train(recipe, run_dir=run_dir, listener=listener)
    return readings, idle[0]


def _row(algorithm: str, rows: int, readings: list[Reading], idle: float) -> str:
    cpu = [after.cpu_seconds - before.cpu_seconds for before, after in pairwise(readings)]
    wall = (readings[-1].wall_seconds - readings[0].wall_seconds) / len(cpu)
    batch = f"{rows} x {_SAMPLES_PER_PROMPT}" if algorithm == "grpo" else rows
    spread = f"{statistics.fmean(cpu):.2f} ({min(cpu):.2f} to {max(cpu):.2f})"
    memory = max(reading.resident_mb for reading in readings)
    return f"| {algorithm} | {batch} | {spread} | {memory:.0f} MB | {wall:.1f} | {idle:.1%} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=64, help="prompts or examples in the smaller batch")
    parser.add_argument("--steps", type=int, default=6, help="steps to measure in each run")
    parser.add_argument("--algorithms", nargs="+", default=["grpo", "sft"], choices=["grpo", "sft"])
    arguments = parser.parse_args()
    prepare_environment()
    from pawl.infra.services.prefect_server import local_prefect

    with tempfile.TemporaryDirectory() as scratch:
        os.environ["PAWL_HOME"] = f"{scratch}/home"
        with local_prefect():  # The runs join it, so that it starts once.
            base = _base_recipe(Path(scratch), _WARM_UP_STEPS + arguments.steps)
            print("| Algorithm | Batch | Driver's CPU seconds a step (range) | Its memory | Seconds a step | Idle |")
            print("|---|---|---|---|---|---|")
            for algorithm in arguments.algorithms:
                for rows in (arguments.rows, 10 * arguments.rows):
                    recipe, run_dir = _with_batch(base, algorithm, rows), Path(scratch, f"{algorithm}-{rows}")
                    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
                        print(_row(algorithm, rows, *executor.submit(_drive, recipe, run_dir).result()), flush=True)


if __name__ == "__main__":
    main()
