"""Seconds from `pawl train` to the first sampled token: `python -m benchmarks.start_up gsm8k/train.jsonl`.

The model is cached and the Prefect server is running. Samples have one token, and the clock stops when the journal has
a group of them.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.workload import MODEL, Workload
from pawl.infra.environment import prepare_environment
from pawl.infra.prefect_server import local_prefect


def _until_first_token(recipe: Path, run_dir: Path) -> float:
    began = time.perf_counter()
    command = [sys.executable, "-m", "pawl.cli", "train", str(recipe), "--run-dir", str(run_dir)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as run:
        while not any(run_dir.glob("journal/*/generate-*/[!.]*")):
            if run.poll() is not None:
                raise SystemExit(f"pawl train ended with status {run.returncode} before it had sampled.")
            time.sleep(0.1)
        seconds = time.perf_counter() - began
        run.terminate()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="GSM8K's train.jsonl")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--starts", type=int, default=3, help="timed ones, after one that makes the databases")
    arguments = parser.parse_args()
    prepare_environment()
    with tempfile.TemporaryDirectory() as folder:
        scratch, os.environ["PAWL_HOME"] = Path(folder), f"{folder}/home"
        recipe = Workload(arguments.model, arguments.data, 0, 1, new_tokens=1).recipe(10, scratch)
        (scratch / "recipe.yaml").write_text(json.dumps(recipe))
        with local_prefect() as server:
            server.wait_until_ready()
            runs = (scratch / f"run-{number}" for number in range(1 + arguments.starts))
            seconds = [_until_first_token(scratch / "recipe.yaml", run_dir) for run_dir in runs][1:]
    print(f"First token after {statistics.median(seconds):.1f} s ({min(seconds):.1f} to {max(seconds):.1f}).")


if __name__ == "__main__":
    main()
