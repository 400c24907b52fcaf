"""Times a GRPO step on the components alone, with a random model. Needs only torch and transformers."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch

from benchmarks.plain_loop import PlainLoop
from benchmarks.random_model import SHAPES, save_random_model
from benchmarks.workload import WARM_UP_STEPS, Workload


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--shape", choices=SHAPES, default="135m")
    parser.add_argument("--precision", choices=["auto", "float32", "bfloat16"], default="auto")
    sizes = {"prompts": 4, "samples": 8, "prompt-tokens": 96, "new-tokens": 64, "microbatch-tokens": 1024, "steps": 3}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    device, vocab = torch.device(arguments.device), SHAPES[arguments.shape][-1]
    names = ("steps", "precision", "prompts", "samples", "new_tokens", "microbatch_tokens")
    with tempfile.TemporaryDirectory() as scratch:
        model = str(save_random_model(arguments.shape, Path(scratch), device))
        loop = PlainLoop(Workload(model, "", 0, **{name: vars(arguments)[name] for name in names}), device)
    size = WARM_UP_STEPS + arguments.steps, arguments.prompts, arguments.prompt_tokens
    steps = [loop.step(rows) for rows in np.random.default_rng(0).integers(vocab, size=size).tolist()][WARM_UP_STEPS:]

    means = {stage: np.mean([step.stages[stage] for step in steps]) for stage in steps[0].stages}
    print(f"{arguments.shape} on {arguments.device} in {loop.trainer.model.dtype}: {sum(means.values()):.2f} s a step")
    print(", ".join(f"{stage} {mean:.2f} s" for stage, mean in means.items()))
    error = loop.metrics["token_mult_prob_error"]
    print(f"{steps[-1].trained_tokens} generated tokens, token_mult_prob_error {error:.5f}")


if __name__ == "__main__":
    main()
