"""Measures time and memory at ten times the samples or rows: `python -m benchmarks.growth gsm8k/train.jsonl`."""

import argparse
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks import run_pawl
from benchmarks.measuring import measure
from benchmarks.workload import MODEL, Workload, shrunken_model
from pawl.infra.process.environment import prepare_environment


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="GSM8K's train.jsonl")
    parser.add_argument("--model", help="default: a tiny random one, which hides nothing else that grows")
    parser.add_argument("--prompts", type=int, default=8, help="in the smaller step")
    parser.add_argument("--rows", type=int, default=100_000, help="in the smaller file")
    parser.add_argument("--steps", type=int, default=2)
    arguments = parser.parse_args()
    prepare_environment()
    print("| Samples a step | Rows | Seconds a step | Seconds for the run | Peak memory |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        model = arguments.model or shrunken_model(MODEL, Path(folder))
        base = Workload(model, arguments.data, 0, arguments.steps, prompts=arguments.prompts, rows=arguments.rows)
        for workload in (base, replace(base, prompts=10 * base.prompts), replace(base, rows=10 * base.rows)):
            began = time.perf_counter()
            result = measure("Pawl", partial(run_pawl.run, workload))
            metrics = f"{result.seconds:.1f} | {time.perf_counter() - began:.0f} | {result.peak_gb:.1f} GB"
            print(f"| {workload.prompts * workload.samples} | {workload.rows:,} | {metrics} |", flush=True)


if __name__ == "__main__":
    main()
