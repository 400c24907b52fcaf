"""The work that every system is given, and what each reports of it."""

import json
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

WARM_UP_STEPS = 1


@dataclass(frozen=True)
class Workload:
    model: str
    data: str  # GSM8K's train.jsonl.
    shots: int
    steps: int  # Timed ones.
    precision: str
    prompts: int = 4
    samples: int = 8
    new_tokens: int = 64
    kl_coef: float = 0.01
    lr: float = 1e-6

    def prompt_texts(self, steps: int) -> list[str]:
        """The file's first questions, after the same worked examples from its end."""
        rows = [json.loads(line) for line in Path(self.data).read_text().splitlines()]
        examples = "".join(
            f"Question: {row['question']}\nAnswer: {row['answer']}\n\n" for row in rows[len(rows) - self.shots :]
        )
        questions = [row["question"] for row in rows[: steps * self.prompts]]
        return [f"{examples}Question: {question}\nAnswer:" if examples else question for question in questions]


@dataclass(frozen=True)
class TimedStep:
    seconds: float
    prompt_tokens: int  # Counted for every sample, whether or not a system shares them.
    trained_tokens: int


def reward(prompt: str, completion: str, row: dict[str, Any]) -> float:
    """Free to compute, and different within every group, so that no sample's backward pass can be skipped."""
    return zlib.crc32(completion.encode()) / 2**32
