"""Measures steps a minute by maximum age, with a reward of long-tailed latency: `python -m benchmarks.asynchronous`."""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from pawl.components.core.handles import StepFinished
from pawl.infra.process.environment import prepare_environment

# A row's delay is its own, so every run meets the same ones.
_REWARD = """
import asyncio

async def score(prompt, completion, row):
    await asyncio.sleep(row["delay"])
    return completion.count(row["digit"]) / 3
"""
_MEDIAN_SECONDS, _SIGMA, _PROMPTS, _SAMPLES = 0.2, 1.5, 16, 4


def _recipe(folder: Path, steps: int) -> dict[str, Any]:
    import numpy as np

    from tests.tiny import toy_recipe, write_rows

    recipe, random = toy_recipe(folder), np.random.default_rng(0)
    (folder / "slow.py").write_text(_REWARD)
    rows = [
        {"prompt": f"{random.choice(list('abcdefghijklm'))} {digit}", "digit": digit, "delay": delay}
        for delay in _MEDIAN_SECONDS * random.lognormal(0, _SIGMA, steps * _PROMPTS)
        for digit in [str(random.choice([1, 7]))]
    ]
    return recipe | {
        "data": {"train": str(write_rows(folder / "slow.jsonl", rows))},
        "environment": {"type": "python", "function": f"{folder}/slow.py:score", "timeout": 120},
        "rollout": {"prompts_per_step": _PROMPTS, "samples_per_prompt": _SAMPLES, "max_new_tokens": 3},
        "train": {"steps": steps, "optimizer": {"lr": 5e-3}},
        "logging": {"register": False},
        "health": {"drift_steps": None},
    }


def _run(recipe: dict[str, Any], max_age: int, run_dir: Path) -> tuple[float, float, float]:
    """Return the steps a minute, and the mean reward of the first and the last three steps."""
    from pawl import pipelines

    def listener(event: object) -> None:
        if isinstance(event, StepFinished):
            steps.append((time.monotonic(), event.metrics))

    steps: list[tuple[float, Any]] = []
    pipelines.train(recipe, f"rollout.max_age={max_age}", run_dir=run_dir, listener=listener)
    seconds = steps[-1][0] - steps[0][0] + steps[0][1]["timing/train/total_step_time"]
    first, last = (statistics.fmean(metrics["train/reward"] for _, metrics in some) for some in (steps[:3], steps[-3:]))
    return 60 * len(steps) / seconds, first, last


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--ages", type=int, nargs="+", default=[1, 3], help="to compare with 0")
    arguments = parser.parse_args()
    prepare_environment()
    from pawl.infra.services.prefect_server import local_prefect

    with tempfile.TemporaryDirectory() as scratch:
        os.environ["PAWL_HOME"] = f"{scratch}/home"
        with local_prefect():
            recipe, rates = _recipe(Path(scratch), arguments.steps), {}
            print("| `max_age` | Steps a minute | Ratio | Reward, first and last three steps |\n|---|---|---|---|")
            for age in (0, *arguments.ages):
                rates[age], first, last = _run(recipe, age, Path(scratch, f"age-{age}"))
                print(
                    f"| {age} | {rates[age]:.1f} | {rates[age] / rates[0]:.2f} | {first:.2f}, {last:.2f} |", flush=True
                )


if __name__ == "__main__":
    main()
