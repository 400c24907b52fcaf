"""Times a GRPO step on the components alone, with a random model. Needs only torch and transformers."""

import argparse

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.plain_loop import PlainLoop
from benchmarks.workload import WARM_UP_STEPS, Workload

_DIMENSIONS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SHAPES = {
    "tiny": (64, 128, 2, 4, 2, 512),
    "135m": (576, 1536, 30, 9, 3, 49152),
    "1.5b": (1536, 8960, 28, 12, 2, 151936),
}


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
    torch.manual_seed(0)
    *dimensions, vocab = SHAPES[arguments.shape]
    shape = dict(zip(_DIMENSIONS, dimensions, strict=True))
    with torch.device(arguments.device):
        config = AutoConfig.for_model("llama", vocab_size=vocab, tie_word_embeddings=True, **shape)
        module = AutoModelForCausalLM.from_config(config)
    names = ("steps", "precision", "prompts", "samples", "new_tokens", "microbatch_tokens")
    loop = PlainLoop(module, Workload("", "", 0, **{name: vars(arguments)[name] for name in names}))
    size = WARM_UP_STEPS + arguments.steps, arguments.prompts, arguments.prompt_tokens
    steps = [loop.step(rows) for rows in np.random.default_rng(0).integers(vocab, size=size).tolist()][WARM_UP_STEPS:]

    means = {stage: np.mean([step.stages[stage] for step in steps]) for stage in steps[0].stages}
    print(f"{arguments.shape} on {arguments.device} in {loop.dtype}: {sum(means.values()):.2f} s a step")
    print(", ".join(f"{stage} {mean:.2f} s" for stage, mean in means.items()))
    error = loop.metrics["token_mult_prob_error"]
    print(f"{steps[-1].trained_tokens} generated tokens, token_mult_prob_error {error:.5f}")


if __name__ == "__main__":
    main()
