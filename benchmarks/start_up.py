"""Times `pawl train` until its first sampled token: `python -m benchmarks.start_up gsm8k/train.jsonl`.

The model is cached. Samples have one token, and the clock stops when the journal has a group of them.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.workload import MODEL, Workload
from pawl.infra.process.environment import prepare_environment
from pawl.infra.services.prefect_server import local_prefect


def _until_first_token(recipe: Path, home: Path) -> tuple[float, float]:
    """Return the wall seconds and the processor seconds."""
    run_dir = Path(tempfile.mkdtemp(dir=recipe.parent), "run")
    command = [sys.executable, "-m", "pawl.cli", "train", str(recipe), "--run-dir", str(run_dir)]
    began = time.perf_counter()
    with psutil.Popen(command, stdout=subprocess.DEVNULL, env=os.environ | {"PAWL_HOME": str(home)}) as run:
        while not any(run_dir.glob("journal/*/generate-*/[!.]*")):
            if run.poll() is not None:
                raise SystemExit(f"pawl train ended with status {run.returncode} before it had sampled.")
            time.sleep(0.1)
        seconds, used = time.perf_counter() - began, 0.0
        for process in (run, *run.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                used += sum(process.cpu_times()[:4])  # With its children that have ended.
        run.terminate()
    return seconds, used


def _report(name: str, starts: list[tuple[float, float]]) -> None:
    seconds, used = zip(*starts, strict=True)
    spread = f"{statistics.median(seconds):.1f} ({min(seconds):.1f} to {max(seconds):.1f})"
    print(f"| {name} | {spread} | {statistics.median(used):.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="GSM8K's train.jsonl")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--starts", type=int, default=3, help="timed ones of each kind")
    arguments = parser.parse_args()
    prepare_environment()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed Pawl is compiled, and a checkout after one start.
    with tempfile.TemporaryDirectory() as folder:
        recipe, home, starts = Path(folder, "recipe.yaml"), Path(folder, "home"), range(arguments.starts)
        workload = Workload(arguments.model, arguments.data, 0, 1, new_tokens=1)
        recipe.write_text(json.dumps(workload.recipe(10, Path(folder))))
        _until_first_token(recipe, home)
        print("| Start | Seconds to the first token (range) | Processor seconds |\n|---|---|---|")
        _report("The first in a `PAWL_HOME`", [_until_first_token(recipe, Path(folder, f"new-{x}")) for x in starts])
        _report("A later one", [_until_first_token(recipe, home) for _ in starts])
        os.environ["PAWL_HOME"] = str(home)
        with local_prefect() as server:
            server.wait_until_ready()
            _report("With Prefect running", [_until_first_token(recipe, home) for _ in starts])


if __name__ == "__main__":
    main()
