"""The rewards of NeMo RL's vision-language recipes, whose prompts ask for `<think>` and `<answer>` tags."""

import re

from pawl.components.records import Row

NAMES = ("format", "exact_alnum", "math_expr")


def tagged_answer(prompt: str, completion: str, row: Row) -> dict[str, float]:
    """The row's `rewards` has the weight of each that is wanted."""
    found = re.search("<answer>(.*)</answer>", completion, re.DOTALL)
    has_thought = re.search("<think>.*</think>", completion, re.DOTALL)
    scores = {"format": 0.25 * bool(has_thought) + 0.75 * bool(found)}
    scores["exact_alnum"] = float(bool(found and _plain(found[1]) == _plain(row["answer"])))
    if "math_expr" in row["rewards"]:
        from math_verify import parse, verify

        scores["math_expr"] = float(bool(found and verify(parse(f"${row['answer']}$"), parse(f"${found[1].strip()}$"))))
    return {name: weight * scores[name] for name, weight in row["rewards"].items()}


def _plain(text: str) -> str:
    return "".join(filter(str.isalnum, text)).lower()
