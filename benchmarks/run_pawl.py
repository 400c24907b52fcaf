"""Steps of `pawl train`, with Prefect, Ray, MLflow and the journal."""

import os
from pathlib import Path

from benchmarks import workload as workload_module
from benchmarks.workload import WARM_UP_STEPS, TimedStep, Workload
from pawl import pipelines
from pawl.components.storage.files import write_lines
from pawl.components.storage.run_directory import RunDirectory


def run(workload: Workload, microbatch_tokens: int, scratch: Path) -> list[TimedStep]:
    os.environ["PAWL_HOME"] = str(scratch / "home")
    steps = WARM_UP_STEPS + workload.steps + 1  # The last step saves a checkpoint, which the peer is not asked to do.
    write_lines(scratch / "prompts.jsonl", ({"prompt": text} for text in workload.prompt_texts(steps)))
    recipe = {
        "model": {"name": workload.model, "precision": workload.precision},
        "data": {"train": scratch / "prompts.jsonl", "shuffle": False},
        "environment": {"type": "python", "function": f"{workload_module.__file__}:reward"},
        "algorithm": {"kl_coef": workload.kl_coef},
        "rollout": {
            "prompts_per_step": workload.prompts,
            "samples_per_prompt": workload.samples,
            "max_new_tokens": workload.new_tokens,
        },
        "train": {"steps": steps, "microbatch_tokens": microbatch_tokens, "optimizer": {"lr": workload.lr}},
        "checkpoint": {"every": steps},
    }
    pipelines.train(recipe, run_dir=scratch / "run", listener=print)
    return [
        TimedStep(line["timing/train/total_step_time"], line["train/prompt_tokens"], line["train/generated_tokens"])
        for line in RunDirectory(scratch / "run").metrics.read()[WARM_UP_STEPS:-1]
    ]
