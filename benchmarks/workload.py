"""The workload that every system is given, and the result that each reports."""

import json
import zlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

WARM_UP_STEPS = 1
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Workload:
    model: str
    data: str  # GSM8K's train.jsonl.
    shots: int
    steps: int  # Timed ones.
    precision: str = "auto"
    prompts: int = 4
    samples: int = 8
    new_tokens: int = 64
    kl_coef: float = 0.01
    lr: float = 1e-6
    microbatch_tokens: int = 1024  # Pawl's.
    rows: int = 0  # In the training file, if more than the steps need.
    opens_zero_shot: bool = False  # Whether the first step of `recipe` has bare questions, to make it short.

    def prompt_texts(self, steps: int) -> list[str]:
        """Return the file's first questions, each after the same worked examples from its end."""
        rows = [json.loads(line) for line in Path(self.data).read_text().splitlines()]
        examples = "".join(
            f"Question: {row['question']}\nAnswer: {row['answer']}\n\n" for row in rows[len(rows) - self.shots :]
        )
        questions = [rows[number % len(rows)]["question"] for number in range(max(steps * self.prompts, self.rows))]
        return [f"{examples}Question: {question}\nAnswer:" if examples else question for question in questions]

    def prompt_ids(self, steps: int, tokenizer: Any) -> list[list[list[int]]]:
        """Return the token ids of each step's prompts."""
        chats = [[{"role": "user", "content": text}] for text in self.prompt_texts(steps)]
        ids = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
        return [ids[step * self.prompts : (step + 1) * self.prompts] for step in range(steps)]

    def recipe(self, steps: int, scratch: Path) -> dict[str, Any]:
        """Write the rows and return the recipe. Its first two steps share prompts, so the timed ones match TRL's."""
        from pawl.components.core.files import write_lines

        texts = self.prompt_texts(steps)
        opening = replace(self, shots=0).prompt_texts(1) if self.opens_zero_shot else texts
        write_lines(scratch / "prompts.jsonl", ({"prompt": text} for text in opening[: self.prompts] + texts))
        rollout = {"prompts_per_step": self.prompts, "samples_per_prompt": self.samples}
        return {
            "model": {"name": self.model, "precision": self.precision},
            "data": {"train": str(scratch / "prompts.jsonl"), "shuffle": False},
            "environment": {"type": "python", "function": f"{__file__}:reward"},
            "algorithm": {"kl_coef": self.kl_coef},
            "rollout": rollout | {"max_new_tokens": self.new_tokens},
            "train": {"steps": steps, "microbatch_tokens": self.microbatch_tokens, "optimizer": {"lr": self.lr}},
            "checkpoint": {"every": steps},
        }


@dataclass(frozen=True)
class TimedStep:
    seconds: float
    prompt_tokens: int  # Counted for every sample, whether or not a system shares them.
    trained_tokens: int
    stages: dict[str, float] = field(default_factory=dict)  # Seconds.
    matrix_flops: float = 0
    side_cpu_seconds: float = 0  # Of the processes that hold no model.


def reward(prompt: str, completion: str, row: dict[str, Any]) -> float:
    """Return a cheap reward that differs within every group, so that no sample's backward pass can be skipped."""
    return zlib.crc32(completion.encode()) / 2**32


def shrunken_model(name: str, folder: Path) -> str:
    """Save two narrow random layers with the model's tokenizer, so that a step is little but overhead."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    config = AutoConfig.from_pretrained(name, hidden_size=32, intermediate_size=64, num_hidden_layers=2, **heads)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    return str(folder)
