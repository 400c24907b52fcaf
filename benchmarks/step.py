"""Times a whole GRPO step of Pawl beside TRL's, each in a fresh process: `python -m benchmarks.step --help`."""

import argparse
import json
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.measuring import measure, print_table
from benchmarks.workload import TimedStep, Workload
from pawl.infra.environment import prepare_environment


def _pawl(workload: Workload, microbatch_tokens: int, scratch: Path) -> list[TimedStep]:
    from benchmarks import run_pawl

    return run_pawl.run(workload, microbatch_tokens, scratch)


def _trl(workload: Workload, microbatch: int, options: dict[str, Any], scratch: Path) -> list[TimedStep]:
    from benchmarks import run_trl
    from pawl.components.models.hardware import keep_freed_memory

    keep_freed_memory()  # Pawl's workers tune the allocator, so the peer gets the same.
    return run_trl.run(workload, microbatch, options, scratch)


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
