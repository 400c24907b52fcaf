"""Times a whole GRPO step of Pawl beside TRL's, each in a fresh process: `python -m benchmarks.step --help`."""

import argparse
import json
import statistics
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import run_pawl
from benchmarks.measuring import Result, add_precision_arguments, measure, print_table
from benchmarks.workload import MODEL, TimedStep, Workload
from pawl.infra.process.environment import prepare_environment


def _trl(workload: Workload, microbatch: int, options: dict[str, Any], scratch: Path) -> list[TimedStep]:
    from benchmarks import run_trl
    from pawl.components.core.hardware import keep_freed_memory

    keep_freed_memory()  # Pawl's workers tune the allocator, so the peer gets the same.
    return run_trl.run(workload, microbatch, options, scratch)


def _compare(workload: Workload, arguments: argparse.Namespace) -> list[Result]:
    import torch

    from benchmarks.matrix_work import matrix_rate
    from pawl.components.core.hardware import choose_dtype

    dtype = choose_dtype(workload.precision, torch.device("cpu"))
    before, pawl, after = matrix_rate(dtype), measure("Pawl", partial(run_pawl.run, workload)), matrix_rate(dtype)
    peers = [
        measure(
            f"TRL, {precision}, microbatch {size}",
            partial(_trl, replace(workload, precision=precision), size, arguments.trl_options),
        )
        for precision in arguments.trl_precisions
        for size in arguments.trl_microbatch
    ]
    print(f"\n{workload.shots} worked examples")
    print_table(pawl, peers)
    print("Pawl's stages:", ", ".join(f"{stage} {seconds:.1f} s" for stage, seconds in pawl.stages.items()))
    side = statistics.fmean(step.side_cpu_seconds for step in pawl.steps)
    print(f"Its processes without a model took {side:.2f} CPU seconds a step.")
    flops, rate = statistics.fmean(step.matrix_flops for step in pawl.steps), (before + after) / 2
    print(
        f"A step needs {flops / 1e12:.2f} TFLOP: {flops / pawl.seconds / rate:.0%} of the CPU's rate in {dtype}, "
        f"which was {before / 1e9:.0f} GFLOP/s before and {after / 1e9:.0f} after.",
        flush=True,
    )
    return [pawl, *peers]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="GSM8K's train.jsonl")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--shots", type=int, nargs="+", default=[0], help="worked examples before each question")
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one to warm up")
    add_precision_arguments(parser)
    parser.add_argument("--microbatch-tokens", type=int, default=Workload.microbatch_tokens, help="Pawl's")
    parser.add_argument("--trl-microbatch", type=int, nargs="*", default=[4, 8], help="sizes to try, in samples")
    parser.add_argument("--trl-options", type=json.loads, default={}, help="more GRPOConfig settings, as JSON")
    parser.add_argument("--chart", type=Path, help="an SVG or PNG file to draw the results in")
    arguments = parser.parse_args()
    prepare_environment()
    settings = {name: vars(arguments)[name] for name in ("model", "data", "steps", "precision", "microbatch_tokens")}
    results = {f"{x}-shot GSM8K": _compare(Workload(shots=x, **settings), arguments) for x in arguments.shots}
    if arguments.chart:
        from benchmarks.chart import draw_steps

        draw_steps(results, arguments.chart)


if __name__ == "__main__":
    main()
