"""Times the built-in engine beside its peers: `python -m benchmarks.engines gsm8k/train.jsonl`.

They take turns on each batch, so that a change in the machine's speed meets all alike. No sample stops early.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

from benchmarks.workload import MODEL, WARM_UP_STEPS, Workload
from pawl.components.core.hardware import choose_dtype, keep_freed_memory
from pawl.components.models.files import inspect_model
from pawl.components.records import Prompt, RolloutSpec, Sampling, samples_of
from pawl.components.rollout.generation import roll_out
from pawl.components.runs.backends import build_engine
from pawl.pipelines.launch.recipe_source import resolve_recipe

Sampler = Callable[[Sequence[list[int]]], int]  # From prompts to the number of tokens that it sampled.


def _through_pawl(workload: Workload, engine_type: str, stack: ExitStack) -> Sampler:
    settings = {"model": {"name": workload.model, "precision": workload.precision}, "data": {"train": workload.data}}
    recipe = resolve_recipe(settings, [f"rollout.engine.type={engine_type}"])
    model, tokenizer = inspect_model(recipe.model)
    engine = build_engine(recipe, model, torch.device("cpu"), tokenizer.decode)
    stack.callback(engine.close)
    spec = RolloutSpec(0, workload.samples, workload.new_tokens, model.max_length, Sampling())

    def sample(prompt_ids: Sequence[list[int]]) -> int:
        prompts = [Prompt(index, index, "", {}, tuple(ids)) for index, ids in enumerate(prompt_ids)]
        return sum(sample.num_trained for sample in samples_of(roll_out(engine, prompts, spec, tokenizer.decode)))

    return sample


def _through_transformers(workload: Workload, batching: dict[str, Any] | None) -> Sampler:
    model = AutoModelForCausalLM.from_pretrained(
        workload.model, dtype=choose_dtype(workload.precision, torch.device("cpu"))
    )
    config = GenerationConfig(do_sample=True, top_k=0, max_new_tokens=workload.new_tokens, pad_token_id=0)
    config.eos_token_id, config.num_return_sequences = -1, workload.samples
    model.generation_config = config

    def generate(prompt_ids: Sequence[list[int]]) -> int:
        width = max(map(len, prompt_ids))
        ids = torch.tensor([[-1] * (width - len(ids)) + ids for ids in prompt_ids])
        return model.generate(ids.clamp(min=0), attention_mask=(ids >= 0).long())[:, width:].numel()

    def generate_batch(prompt_ids: Sequence[list[int]]) -> int:
        outputs = model.generate_batch(list(prompt_ids), config, ContinuousBatchingConfig(**batching or {}))
        return sum(len(output.generated_tokens) for output in outputs.values())

    return generate if batching is None else generate_batch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="GSM8K's train.jsonl")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--shots", type=int, default=0, help="worked examples before each question")
    parser.add_argument("--steps", type=int, default=3, help="timed batches, after one to warm up")
    peers = ["generate", "generate_batch", "sglang"]
    parser.add_argument("--peers", nargs="+", choices=[*peers, "vllm"], default=peers)
    batching = {"page_size": 16, "num_blocks": 1024, "max_batch_tokens": 256}
    parser.add_argument("--batching", type=json.loads, default=batching, help="ContinuousBatchingConfig, as JSON")
    arguments = parser.parse_args()
    keep_freed_memory()
    workload = Workload(arguments.model, arguments.data, arguments.shots, arguments.steps)
    _, tokenizer = inspect_model(resolve_recipe("quickstart", [f"model.name={workload.model}"]).model)
    seconds: dict[str, list[float]] = {name: [] for name in ("builtin", *arguments.peers)}
    with ExitStack() as stack:
        samplers = {
            name: _through_transformers(workload, None if name == "generate" else arguments.batching)
            if name.startswith("generate")
            else _through_pawl(workload, name, stack)
            for name in seconds
        }
        for prompt_ids in workload.prompt_ids(WARM_UP_STEPS + workload.steps, tokenizer):
            for name, sample in samplers.items():
                began = time.perf_counter()
                if (tokens := sample(prompt_ids)) != workload.prompts * workload.samples * workload.new_tokens:
                    raise SystemExit(f"{name} sampled {tokens} tokens, so the work is not equal.")
                seconds[name].append(time.perf_counter() - began)
    timed = {name: own[WARM_UP_STEPS:] for name, own in seconds.items()}
    print("| Sampler | Seconds a batch (range) | The built-in engine's speed |\n|---|---|---|")
    for name, own in timed.items():
        spread = f"{statistics.fmean(own):.1f} ({min(own):.1f} to {max(own):.1f})"
        print(f"| {name} | {spread} | {sum(own) / sum(timed['builtin']):.2f} times |")


if __name__ == "__main__":
    main()
