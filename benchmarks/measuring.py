"""Runs each system in a fresh process, and prints a table that compares them."""

import argparse
import contextlib
import multiprocessing
import statistics
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.workload import TimedStep

_MEMORY_INTERVAL_SECONDS = 0.5
_PRECISIONS = ["bfloat16", "float32"]


@dataclass(frozen=True)
class Result:
    name: str
    steps: list[TimedStep]
    peak_gb: float

    @property
    def seconds(self) -> float:
        return statistics.fmean(step.seconds for step in self.steps)

    @property
    def stages(self) -> dict[str, float]:
        return {name: statistics.fmean(step.stages[name] for step in self.steps) for name in self.steps[0].stages}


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


def add_precision_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--precision", choices=["auto", *_PRECISIONS], default="auto", help="Pawl's")
    parser.add_argument(
        "--trl-precisions",
        nargs="+",
        choices=_PRECISIONS,
        default=_PRECISIONS,
        help="to try. bfloat16 is autocast, which is slow on a processor that has to emulate it",
    )


def print_table(pawl: Result, peers: list[Result], peers_name: str = "the best of TRL") -> None:
    print("| System | Seconds a step (range) | Prompt tokens | Trained tokens | Peak memory |\n|---|---|---|---|---|")
    for result in (pawl, *peers):
        seconds = [step.seconds for step in result.steps]
        prompt = statistics.fmean(step.prompt_tokens for step in result.steps)
        trained = statistics.fmean(step.trained_tokens for step in result.steps)
        spread = f"{result.seconds:.1f} ({min(seconds):.1f} to {max(seconds):.1f})"
        print(f"| {result.name} | {spread} | {prompt:.0f} | {trained:.0f} | {result.peak_gb:.1f} GB |")
    if peers:
        print(f"\nPawl is {min(peer.seconds for peer in peers) / pawl.seconds:.2f} times as fast as {peers_name}.")
