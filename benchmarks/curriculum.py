"""Compares a curriculum with uniform draws, for the same number of samples: `python -m benchmarks.curriculum DIR`.

A tiny model answers each prompt with one digit. After SFT it has solved the easy prompts, which share an answer, and
guesses among four digits on the hard ones, whose answers GRPO must teach by heart. Accuracy is that of greedy answers
to the hard prompts.
"""

import argparse
import os
import random
import statistics
from pathlib import Path
from typing import Any

from pawl import pipelines
from pawl.infra.process.environment import prepare_environment

_EASY = [f"{number:02}" for number in range(72)]
_HARD, _GUESSES = "abcdefghijklmnopqrstuvwx", "2345"
_DRAWS = {"Uniform": "null", "Curriculum": "{}"}
_QUIET = {"checkpoint": {"every": 1000}, "logging": {"register": False}}


def right_digit(completion: str, digit: str) -> float:
    return float(completion == digit)


def _guessing_model(folder: Path) -> str:
    from tests.tiny import save_tiny_model

    answers = [(prompt, "1") for prompt in _EASY] + [(prompt, digit) for prompt in _HARD for digit in _GUESSES]
    recipe = {
        "model": {"name": str(save_tiny_model(folder / "random", initializer_range=0.1)), "precision": "float32"},
        "data": {"train": [{"prompt": prompt, "completion": digit} for prompt, digit in answers]},
        "algorithm": {"type": "sft"},
        "train": {"steps": 60, "batch_size": len(answers), "optimizer": {"lr": 1e-2}},
    }
    return pipelines.train(recipe | _QUIET, run_dir=folder / "sft")["model"]


def _recipe(model: str, steps: int) -> dict[str, Any]:
    chooser = random.Random(0)
    hard = [{"prompt": prompt, "digit": chooser.choice(_GUESSES)} for prompt in _HARD]
    return _QUIET | {
        "model": {"name": model, "precision": "float32"},
        "data": {"train": [*({"prompt": prompt, "digit": "1"} for prompt in _EASY), *hard], "validation": hard},
        "environment": {"type": "python", "function": f"{__file__}:right_digit"},
        "rollout": {"prompts_per_step": 16, "samples_per_prompt": 8, "max_new_tokens": 1},
        "train": {"steps": steps, "optimizer": {"lr": 2e-3}},
        "validation": {"every": steps // 4},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the runs")
    parser.add_argument("overrides", nargs="*", help="for both kinds of run")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=40)
    arguments = parser.parse_args()
    prepare_environment()
    os.environ["PAWL_HOME"] = str(arguments.folder.absolute() / "home")
    recipe = _recipe(_guessing_model(arguments.folder), arguments.steps)
    print("| Draws | Seed | Groups whose rewards differ | Accuracy at the start and each quarter |\n|---|---|---|---|")
    for seed in arguments.seeds:
        for name, curriculum in _DRAWS.items():
            settings = *arguments.overrides, f"seed={seed}", f"rollout.curriculum={curriculum}"
            lines = pipelines.train(recipe, *settings, run_dir=arguments.folder / f"{name}-{seed}")["history"]
            mixed = statistics.fmean(line["train/groups/mixed"] for line in lines[1:])
            accuracies = (f"{line['validation/accuracy']:.2f}" for line in lines if "validation/accuracy" in line)
            print(f"| {name} | {seed} | {mixed:.0%} | {', '.join(accuracies)} |", flush=True)


if __name__ == "__main__":
    main()
