"""Times steps of TRL's GRPOTrainer."""

import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.workload import WARM_UP_STEPS, TimedStep, Workload, reward


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self._ends: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self._ends.append(time.perf_counter())

    def seconds(self) -> list[float]:
        return [end - start for start, end in pairwise(self._ends[WARM_UP_STEPS - 1 :])]


def best_settings(precision: str, scratch: Path) -> dict[str, Any]:
    return {
        "output_dir": str(scratch),
        "bf16": precision == "bfloat16",
        "model_init_kwargs": {"dtype": torch.float32},
        "use_cpu": not torch.cuda.is_available(),
        "activation_checkpointing": False,  # On by default, at the price of a second forward pass.
        "optim": "adamw_torch_fused",
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def run(workload: Workload, microbatch_samples: int, options: dict[str, Any], scratch: Path) -> list[TimedStep]:
    steps, clock = WARM_UP_STEPS + workload.steps, Clock()
    tokenizer = AutoTokenizer.from_pretrained(workload.model)
    tokens: list[tuple[int, int]] = []

    def rewards(prompts: list[Any], completions: list[Any], completion_ids: list[list[int]], **_: Any) -> list[float]:
        rendered = tokenizer.apply_chat_template(prompts, add_generation_prompt=True)["input_ids"]
        tokens.append((sum(map(len, rendered)), sum(map(len, completion_ids))))
        return [reward("", completion[0]["content"], {}) for completion in completions]

    settings = best_settings(workload.precision, scratch) | {
        "max_steps": steps,
        "num_generations": workload.samples,
        "per_device_train_batch_size": microbatch_samples,
        "gradient_accumulation_steps": workload.prompts * workload.samples // microbatch_samples,
        "max_completion_length": workload.new_tokens,
        "beta": workload.kl_coef,
        "learning_rate": workload.lr,
        "shuffle_dataset": False,
    }
    rows = [{"prompt": [{"role": "user", "content": text}]} for text in workload.prompt_texts(steps)]
    config = GRPOConfig(**settings | options)
    GRPOTrainer(workload.model, rewards, config, train_dataset=Dataset.from_list(rows), callbacks=[clock]).train()
    return [TimedStep(taken, *counts) for taken, counts in zip(clock.seconds(), tokens[WARM_UP_STEPS:], strict=True)]
