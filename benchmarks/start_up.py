"""Times `pawl train` until its first sampled token: `python -m benchmarks.start_up gsm8k/train.jsonl`.

The model is cached. Samples have one token, and the clock stops when the journal has a group of them. The last two
rows time `train()` in a process that has trained before. The second of them has a thread and torch, like a notebook.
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

_CALLER = """
import sys
from pawl import pipelines
for line in sys.stdin:
    pipelines.train(sys.argv[1], "train.steps=1", run_dir=line.strip(), listener=lambda event: None)
    print(flush=True)
"""


def _until_first_token(recipe: Path, home: Path) -> tuple[float, float]:
    """Return the wall seconds and the processor seconds."""
    run_dir = Path(tempfile.mkdtemp(dir=recipe.parent), "run")
    command = [sys.executable, "-m", "pawl.cli", "train", str(recipe), "--run-dir", str(run_dir)]
    began = time.perf_counter()
    with psutil.Popen(command, stdout=subprocess.DEVNULL, env=os.environ | {"PAWL_HOME": str(home)}) as run:
        _wait_for_a_group(run_dir, run)
        seconds, used = time.perf_counter() - began, _processor_seconds(run)
        run.terminate()
    return seconds, used


def _later_calls(recipe: Path, starts: int, is_like_notebook: bool) -> list[tuple[float, float]]:
    """Call `train` several times in one process, and time each call but the first."""
    script = ("import threading, torch; threading.Timer(1e6, int).start()\n" if is_like_notebook else "") + _CALLER
    timed = []
    with psutil.Popen([sys.executable, "-c", script, recipe], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as caller:
        try:
            for _ in range(starts + 1):
                run_dir = Path(tempfile.mkdtemp(dir=recipe.parent), "run")
                began, used = time.perf_counter(), _processor_seconds(caller)
                os.write(caller.stdin.fileno(), f"{run_dir}\n".encode())
                _wait_for_a_group(run_dir, caller)
                timed.append((time.perf_counter() - began, _processor_seconds(caller) - used))
                caller.stdout.readline()
        finally:
            caller.kill()
    return timed[1:]


def _wait_for_a_group(run_dir: Path, run: psutil.Popen) -> None:
    while not any(run_dir.glob("journal/*/generate-*/[!.]*")):
        if run.poll() is not None:
            raise SystemExit(f"The run ended with status {run.returncode} before it had sampled.")
        time.sleep(0.1)


def _processor_seconds(root: psutil.Process) -> float:
    used = 0.0
    for process in (root, *root.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            used += sum(process.cpu_times()[:4])  # With its children that have ended.
    return used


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
        _report("A later `train()` in a script", _later_calls(recipe, arguments.starts, is_like_notebook=False))
        _report("A later `train()` in a notebook", _later_calls(recipe, arguments.starts, is_like_notebook=True))


if __name__ == "__main__":
    main()
