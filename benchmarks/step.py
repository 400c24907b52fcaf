"""Times a whole GRPO step of Pawl beside TRL's, each in a fresh process: `python -m benchmarks.step --help`."""

import argparse
import contextlib
import json
import multiprocessing
import statistics
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from benchmarks.workload import TimedStep, Workload
from pawl.infra.environment import prepare_environment

_MEMORY_INTERVAL_SECONDS = 0.5


@dataclass(frozen=True)
class Result:
    name: str
    steps: list[TimedStep]
    peak_gb: float

    @property
    def seconds(self) -> float:
        return statistics.fmean(step.seconds for step in self.steps)


def _pawl(workload: Workload, microbatch_tokens: int, scratch: Path) -> list[TimedStep]:
    from benchmarks import run_pawl

    return run_pawl.run(workload, microbatch_tokens, scratch)


def _trl(workload: Workload, microbatch: int, options: dict[str, Any], scratch: Path) -> list[TimedStep]:
    from benchmarks import run_trl
    from pawl.components.models.hardware import keep_freed_memory

    keep_freed_memory()  # Pawl's workers tune the allocator, so the peer gets the same.
    return run_trl.run(workload, microbatch, options, scratch)


def _quietly(run: Callable[[Path], list[TimedStep]], scratch: Path) -> list[TimedStep]:
    with contextlib.redirect_stdout(sys.stderr):
        return run(scratch)


def _total(size: Callable[[psutil.Process], int]) -> int:
    total = 0
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            total += size(process)
    return total


def measure(name: str, run: Callable[[Path], list[TimedStep]]) -> Result:
    """Memory is the proportional set size of all the system's processes, which counts a shared page once."""
    peak = highest_resident = 0
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(1, spawn) as executor:
        future = executor.submit(_quietly, run, Path(scratch))
        while not wait([future], _MEMORY_INTERVAL_SECONDS).done:
            # Reading it walks the page tables, which slows the system. Resident size is free, and says when to look.
            resident = _total(lambda process: process.memory_info().rss)
            if resident > 1.005 * highest_resident:
                highest_resident, peak = resident, max(peak, _total(lambda process: process.memory_full_info().pss))
        return Result(name, future.result(), peak / 1e9)


def print_table(pawl: Result, peers: list[Result]) -> None:
    print("| System | Seconds a step (range) | Prompt tokens | Generated tokens | Peak memory |\n|---|---|---|---|---|")
    for result in (pawl, *peers):
        seconds = [step.seconds for step in result.steps]
        prompt = statistics.fmean(step.prompt_tokens for step in result.steps)
        generated = statistics.fmean(step.generated_tokens for step in result.steps)
        spread = f"{result.seconds:.1f} ({min(seconds):.1f} to {max(seconds):.1f})"
        print(f"| {result.name} | {spread} | {prompt:.0f} | {generated:.0f} | {result.peak_gb:.1f} GB |")
    if peers:
        print(f"\nPawl is {min(peer.seconds for peer in peers) / pawl.seconds:.2f} times as fast as the best of TRL.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="GSM8K's train.jsonl")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--shots", type=int, default=0, help="worked examples before each question")
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one to warm up")
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--microbatch-tokens", type=int, default=768, help="Pawl's")
    parser.add_argument("--trl-microbatch", type=int, nargs="*", default=[4, 8], help="sizes to try, in samples")
    parser.add_argument("--trl-options", type=json.loads, default={}, help="more GRPOConfig settings, as JSON")
    arguments = parser.parse_args()
    prepare_environment()
    workload = Workload(arguments.model, arguments.data, arguments.shots, arguments.steps, arguments.precision)
    pawl = measure("Pawl", partial(_pawl, workload, arguments.microbatch_tokens))
    peers = [
        measure(f"TRL, microbatch {size}", partial(_trl, workload, size, arguments.trl_options))
        for size in arguments.trl_microbatch
    ]
    print_table(pawl, peers)


if __name__ == "__main__":
    main()
