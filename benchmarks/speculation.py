"""Times the built-in engine with and without n-gram drafts, on the same requests and one thread."""

import argparse
import time
from dataclasses import dataclass, field

import torch
from transformers import AutoTokenizer

from pawl.components.config.engine import SpeculationSettings
from pawl.components.core.hardware import choose_dtype, keep_freed_memory
from pawl.components.engines.base import Engine, Request
from pawl.components.engines.native.builtin import BuiltinEngine
from pawl.components.models.files import find_files
from pawl.components.models.language_model import LanguageModel
from pawl.components.records import Sampling

EDIT = """Rename the variable `total` to `result` in this function, and give the whole function again.

```python
def weighted_mean(values, weights):
    if len(values) != len(weights):
        raise ValueError("values and weights must have the same length")
    total = 0.0
    for value, weight in zip(values, weights):
        total += value * weight
    return total / sum(weights)
```"""
STORY = "Write a story about a lighthouse keeper."
# The prompt, the samples of it, and the tokens of each at most.
CASES = {"edit-1": (EDIT, 1, 80), "edit-4": (EDIT, 4, 80), "story-4": (STORY, 4, 48), "story-32": (STORY, 32, 32)}


@dataclass
class Side:
    engine: Engine
    seconds: float = 0.0
    steps: int = 0
    token_ids: dict[object, list[int]] = field(default_factory=dict)

    def step(self) -> None:
        start = time.process_time()
        finished = self.engine.step()
        self.seconds += time.process_time() - start
        self.steps += 1
        self.token_ids |= {name: completion.token_ids.tolist() for name, completion in finished.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--temperature", type=float, default=1.0)
    parser.add_argument("--rounds", type=int, default=3, help="each with seeds of its own")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    keep_freed_memory()
    folder = find_files(arguments.model, None, "--model", with_weights=True).folder
    cpu = torch.device("cpu")
    model, tokenizer = (
        LanguageModel.load(folder, choose_dtype("auto", cpu), cpu),
        AutoTokenizer.from_pretrained(folder),
    )
    sampling, stops = Sampling(arguments.temperature), frozenset({tokenizer.eos_token_id})

    for case in arguments.cases:
        text, samples, budget = CASES[case]
        prompt = tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)
        plain, drafting = (Side(BuiltinEngine(model, str, samples, x)) for x in (None, SpeculationSettings()))
        for number in range(arguments.rounds):
            seeds = range(number * samples, (number + 1) * samples)
            requests = {seed: Request(tuple(prompt["input_ids"]), seed, budget, sampling, stops) for seed in seeds}
            for side in (plain, drafting):
                side.engine.submit(requests)
            # The two take turns step by step, so that other load on the machine slows both alike.
            while busy := [side for side in (plain, drafting) if side.engine.is_busy]:
                for side in busy:
                    side.step()
        counts, tokens = drafting.engine.take_counts(), sum(map(len, plain.token_ids.values()))
        same = sum(ids == drafting.token_ids[seed] for seed, ids in plain.token_ids.items())
        print(
            f"{case}: {plain.seconds / drafting.seconds:.2f} times as fast "
            f"({plain.seconds:.1f} s -> {drafting.seconds:.1f} s, {plain.steps} -> {drafting.steps} steps), "
            f"{tokens} tokens, {counts['drafted_tokens']} drafted, {counts['accepted_tokens']} accepted, "
            f"{same} of {len(plain.token_ids)} completions the same",
            flush=True,
        )


if __name__ == "__main__":
    main()
