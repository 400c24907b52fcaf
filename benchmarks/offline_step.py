"""Times an SFT or a DPO step of Pawl beside TRL's: `python -m benchmarks.offline_step --help`.

Every step trains on all the rows, so that both systems do the same work however each packs it.
"""

import argparse
import json
import os
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from benchmarks.measuring import add_precision_arguments, measure, print_table
from benchmarks.workload import WARM_UP_STEPS, TimedStep
from pawl.infra.process.environment import prepare_environment

_PAIR_TOKENS = range(104, 113)  # Of a prompt and of each answer, so that TRL has next to no padding.
_LEARNING_RATE = 1e-6


@dataclass(frozen=True)
class Workload:
    algorithm: str
    model: str
    rows: list[dict[str, Any]]
    steps: int
    precision: str


def make_rows(algorithm: str, model: str, data: Path, count: int) -> list[dict[str, Any]]:
    from transformers import AutoTokenizer

    def turn(role: str, text: str) -> list[dict[str, str]]:
        return [{"role": role, "content": text}]

    problems = [json.loads(line) for line in data.read_text().splitlines()]
    prompts, answers = (
        [turn(r, row[key]) for row in problems] for r, key in (("user", "question"), ("assistant", "answer"))
    )
    if algorithm == "sft":
        return [{"prompt": x, "completion": y} for x, y in islice(zip(prompts, answers, strict=True), count)]
    tokenizer = AutoTokenizer.from_pretrained(model)
    render = partial(tokenizer.apply_chat_template, add_generation_prompt=True)
    fitting = (prompt for prompt in prompts if len(render(prompt)["input_ids"]) in _PAIR_TOKENS)
    replies = (answer for answer in answers if len(tokenizer.encode(answer[0]["content"])) + 1 in _PAIR_TOKENS)
    return [{"prompt": next(fitting), "chosen": next(replies), "rejected": next(replies)} for _ in range(count)]


def _pawl(workload: Workload, microbatch_tokens: int, scratch: Path) -> list[TimedStep]:
    from pawl import pipelines
    from pawl.components.core.files import write_lines
    from pawl.components.storage.run_directory import RunDirectory

    os.environ["PAWL_HOME"] = str(scratch / "home")
    write_lines(scratch / "rows.jsonl", workload.rows)
    # One more step goes first, as a run opens its trackers after the first. The last step saves a checkpoint.
    steps = 1 + WARM_UP_STEPS + workload.steps + 1
    sizes = {"steps": steps, "batch_size": len(workload.rows), "microbatch_tokens": microbatch_tokens}
    recipe = {
        "model": {"name": workload.model, "precision": workload.precision},
        "data": {"train": scratch / "rows.jsonl"},
        "algorithm": {"type": workload.algorithm},
        "train": sizes | {"optimizer": {"lr": _LEARNING_RATE}},
        "checkpoint": {"every": steps},
        "logging": {"register": False},
    }
    pipelines.train(recipe, run_dir=scratch / "run", listener=print)
    return [
        TimedStep(x["timing/train/total_step_time"], x["train/total_tokens"] - (n := x["train/global_valid_toks"]), n)
        for x in RunDirectory(scratch / "run").metrics.read()[1 + WARM_UP_STEPS : -1]
    ]


def _trl(workload: Workload, size: int, scratch: Path) -> list[TimedStep]:
    """`size` is a packed row's tokens for SFT, and a microbatch's pairs for DPO."""
    import trl
    from datasets import Dataset

    from benchmarks.run_trl import Clock, best_settings
    from pawl.components.core.hardware import keep_freed_memory

    keep_freed_memory()  # Pawl's workers tune the allocator, so the peer gets the same.
    settings = best_settings(workload.precision, scratch) | {
        "num_train_epochs": WARM_UP_STEPS + workload.steps,
        "gradient_accumulation_steps": len(workload.rows),  # At least all the microbatches.
        "learning_rate": _LEARNING_RATE,
        "lr_scheduler_type": "constant",
        "pad_to_multiple_of": None,
        "logging_steps": 1,
    }
    clock, is_sft = Clock(), workload.algorithm == "sft"
    given = {"train_dataset": Dataset.from_list(workload.rows), "callbacks": [clock]}
    if is_sft:
        config = trl.SFTConfig(**settings, packing=True, max_length=size, per_device_train_batch_size=1)
        trainer = trl.SFTTrainer(workload.model, config, **given)
        masks = [[label != -100 for label in row["labels"]] for row in trainer.train_dataset]
        trained, total = sum(map(sum, masks)), sum(map(len, masks))
    else:
        config = trl.DPOConfig(**settings, per_device_train_batch_size=size)
        trainer = trl.DPOTrainer(workload.model, args=config, **given)
        trained = sum(len(row["chosen_ids"]) + len(row["rejected_ids"]) for row in trainer.train_dataset)
        total = trained + 2 * sum(len(row["prompt_ids"]) for row in trainer.train_dataset)
    trainer.train()
    return [TimedStep(seconds, total - trained, trained) for seconds in clock.seconds()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algorithm", choices=["sft", "dpo"])
    parser.add_argument("data", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=16)
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one to warm up")
    add_precision_arguments(parser)
    parser.add_argument("--microbatch-tokens", type=int, default=1024, help="Pawl's")
    parser.add_argument("--trl-sizes", type=int, nargs="*", help="to try: tokens of a packed row, or pairs at once")
    arguments = parser.parse_args()
    prepare_environment()
    rows = make_rows(arguments.algorithm, arguments.model, arguments.data, arguments.rows)
    workload = Workload(arguments.algorithm, arguments.model, rows, arguments.steps, arguments.precision)
    usual = [512, 1024] if arguments.algorithm == "sft" else [2, 4]
    pawl = measure("Pawl", partial(_pawl, workload, arguments.microbatch_tokens))
    sizes = usual if arguments.trl_sizes is None else arguments.trl_sizes
    peers = [
        measure(f"TRL, {precision}, size {size}", partial(_trl, replace(workload, precision=precision), size))
        for precision in arguments.trl_precisions
        for size in sizes
    ]
    print_table(pawl, peers)


if __name__ == "__main__":
    main()
