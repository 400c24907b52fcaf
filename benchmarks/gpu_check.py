"""Checks and times Pawl's GPU path on one GPU, with no network, Ray or Prefect: `python -m benchmarks.gpu_check DIR`.

DIR gets `gpu_check.json`, which is rewritten as each check ends, and a log for each. The exit status is 1 if a check
fails or runs out of time. A missed speed target is reported, and is no failure.
"""

import argparse
import contextlib
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from benchmarks.gpu_checks.setting import SIZES, Setting

# A check is a module of `gpu_checks`, and has a process to itself, since a CUDA error spoils all that follows it.
# The timed ones have the GPU alone. The others run side by side.
ROUNDS = (
    ("steps",),
    ("baseline",),
    ("kernels", "decoding", "hybrid_decoding", "layouts", "cuda_tests"),
    ("weight_link",),
    ("hybrid_steps",),
)
CHECKS = [name for names in ROUNDS for name in names]
SPEED_TARGET, FLOPS_TARGET = 5.0, 0.4  # For the 1.5b shape on an H100.
_POLL_SECONDS, _LAST_WORDS_SECONDS = 0.2, 5
_OUT_OF_TIME = "It ran out of time; see --minutes."


def main() -> int:
    arguments = _parse_arguments()
    if arguments.child:
        return _run_check(arguments.child, Setting(arguments.device, arguments.shape, arguments.scratch))
    arguments.folder.mkdir(parents=True, exist_ok=True)
    path, began = arguments.folder / "gpu_check.json", time.monotonic()
    versions = {name: version(name) for name in ("torch", "transformers")}
    report: dict[str, Any] = {"device": arguments.device, "shape": arguments.shape, "versions": versions, "checks": {}}
    rounds = [[name for name in names if name in arguments.only] for names in ROUNDS]
    if arguments.device == "cpu":  # There the checks would compete for the cores.
        rounds = [[name] for names in rounds for name in names]
    with tempfile.TemporaryDirectory(prefix="pawl-") as scratch:
        for names in rounds:
            for name, result in _run_round(names, arguments, Path(scratch), began + 60 * arguments.minutes):
                report["checks"][name] = result
                report |= {"seconds": round(time.monotonic() - began), "speed": _speed(report)}
                path.write_text(json.dumps(report, indent=2))
                print(f"{name}: {result['status']} in {result['seconds']} s. {result.get('reason', '')}", flush=True)
    print(json.dumps(report["speed"]), f"The metrics are in {path}.", sep="\n")
    return int(any(result["status"] == "failed" for result in report["checks"].values()))


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--shape", choices=SIZES, default="1.5b")
    parser.add_argument("--only", nargs="+", choices=CHECKS, default=CHECKS)
    parser.add_argument("--minutes", type=float, default=12, help="for all the checks together")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    parser.add_argument("--scratch", type=Path, help=argparse.SUPPRESS)
    return parser.parse_args()


def _run_round(
    names: Sequence[str], arguments: argparse.Namespace, scratch: Path, deadline: float
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Run the checks, and yield each result as it ends."""
    began, running = time.monotonic(), {}
    options = ["--device", arguments.device, "--shape", arguments.shape, "--scratch", scratch]
    try:
        for name in names:
            with (arguments.folder / f"{name}.log").open("w") as log:
                command = [sys.executable, "-m", "benchmarks.gpu_check", arguments.folder, *options, "--child", name]
                running[name] = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
        while running:
            time.sleep(_POLL_SECONDS)
            for name in [name for name, x in running.items() if x.poll() is not None or time.monotonic() > deadline]:
                code, written = _end(running.pop(name)), scratch / f"{name}.json"
                reason = _OUT_OF_TIME if code is None else f"Its process ended with {code}."
                result = json.loads(written.read_text()) if written.exists() else {"status": "failed", "reason": reason}
                yield name, result | {"seconds": round(time.monotonic() - began)}
    finally:
        for process in running.values():
            _end(process)


def _end(process: subprocess.Popen[bytes]) -> int | None:
    """Ends a check's processes, and returns the status with which it had ended by itself."""
    code = process.poll()
    process.terminate()  # It then writes the metrics that it has.
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_LAST_WORDS_SECONDS)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    return code


def _run_check(name: str, setting: Setting) -> int:
    def give_up(*_: object) -> None:
        raise TimeoutError(_OUT_OF_TIME)

    metrics: dict[str, Any] = {}
    signal.signal(signal.SIGTERM, give_up)
    try:
        importlib.import_module(f"benchmarks.gpu_checks.{name}").check(setting, metrics)
        result = (
            {"status": "skipped", "reason": metrics.pop("skipped")} if "skipped" in metrics else {"status": "passed"}
        )
    except Exception as error:
        traceback.print_exc()
        result = {"status": "failed", "reason": f"{type(error).__name__}: {error}"[:1000]}
    (setting.scratch / f"{name}.json").write_text(json.dumps(result | metrics))
    return 0


def _speed(report: dict[str, Any]) -> dict[str, Any]:
    steps, baseline = (report["checks"].get(name, {}) for name in ("steps", "baseline"))
    speed = {"share_of_peak_flops_in_training": steps.get("share_of_peak_flops_in_training")}
    if "seconds_a_step" in steps and "seconds_a_step" in baseline:
        speed["times_the_baseline"] = round(baseline["seconds_a_step"] / steps["seconds_a_step"], 2)
    if "seconds_a_step" in (hybrid := report["checks"].get("hybrid_steps", {}).get("qwen3_5_text", {})):
        speed["seconds_a_step_of_qwen3_5"] = round(hybrid["seconds_a_step"], 2)
    if report["shape"] == "1.5b" and "H100" in steps.get("device_name", ""):
        targets = {"times_the_baseline": SPEED_TARGET, "share_of_peak_flops_in_training": FLOPS_TARGET}
        speed["targets"] = {x: {"target": y, "met": (speed.get(x) or 0) >= y} for x, y in targets.items()}
    return speed


if __name__ == "__main__":
    sys.exit(main())
