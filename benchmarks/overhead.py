"""Times what Prefect, Ray, MLflow and the journal add: `python -m benchmarks.overhead gsm8k/train.jsonl`.

`pawl train` and a plain loop over the same components take turns, each in a fresh process.
"""

import argparse
import statistics
import tempfile
from functools import partial
from pathlib import Path

from benchmarks import run_pawl
from benchmarks.measuring import measure
from benchmarks.workload import MODEL, WARM_UP_STEPS, TimedStep, Workload, shrunken_model
from pawl.infra.process.environment import prepare_environment

_SETTLING = 4  # Steps that are left out, in which a new server makes its tables and compiles its queries.


def _plain(workload: Workload, _: Path) -> list[TimedStep]:
    from benchmarks.plain_loop import pretrained_loop

    loop, prompt_ids = pretrained_loop(workload)
    return [loop.step(ids) for ids in prompt_ids][WARM_UP_STEPS:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="GSM8K's train.jsonl")
    parser.add_argument("--model", help="default: a tiny random one, as a real one's steps vary by more than is sought")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    prepare_environment()
    systems = {"pawl train": run_pawl.run, "Plain loop": _plain}
    seconds: dict[str, list[float]] = {name: [] for name in systems}
    with tempfile.TemporaryDirectory() as folder:
        workload = Workload(arguments.model or shrunken_model(MODEL, Path(folder)), arguments.data, 0, arguments.steps)
        for name in [*systems] * arguments.rounds:
            seconds[name] += [
                step.seconds for step in measure(name, partial(systems[name], workload)).steps[_SETTLING:]
            ]
    for name, own in seconds.items():
        print(f"{name}: {statistics.fmean(own):.2f} s a step ({min(own):.2f} to {max(own):.2f})")
    whole, plain = map(statistics.fmean, seconds.values())
    print(f"Orchestration adds {whole - plain:.2f} s a step.")


if __name__ == "__main__":
    main()
