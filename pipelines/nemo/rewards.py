"""The rewards of NeMo RL's vision-language recipes, whose prompts ask for the answer in tags or in a box."""

import re
from itertools import accumulate

from pawl.components.records import Row

NAMES = ("format", "exact_alnum", "math_expr")  # Those that `tagged_answer` combines.


def tagged_answer(prompt: str, completion: str, row: Row) -> dict[str, float]:
    """Return each reward component that the row's `rewards` column names, times the weight given there."""
    found = re.search("<answer>(.*)</answer>", completion, re.DOTALL)
    has_thought = re.search("<think>.*</think>", completion, re.DOTALL)
    scores = {"format": 0.25 * bool(has_thought) + 0.75 * bool(found)}
    scores["exact_alnum"] = float(bool(found and _plain(found[1]) == _plain(row["answer"])))
    if "math_expr" in row["rewards"]:
        from math_verify import parse, verify

        scores["math_expr"] = float(bool(found and verify(parse(f"${row['answer']}$"), parse(f"${found[1].strip()}$"))))
    return {name: weight * scores[name] for name, weight in row["rewards"].items()}


def boxed_answer(prompt: str, completion: str, row: Row, format_score: float = 0.1) -> dict[str, float]:
    """Return NeMo RL's `geo3k` reward, of which `format_score` is for a box after the reasoning."""
    has_form = bool(re.search(r"</think>.*\\boxed\{.*\}", completion, re.DOTALL))
    return {"answer": (1 - format_score) * _boxes_answer(completion, row["answer"]), "format": format_score * has_form}


def _boxes_answer(completion: str, answer: str) -> float:
    """Return 1 if the last `\\boxed{}` holds the answer."""
    from pawl.components.rewards.maths.verifiers import by_math_verify

    _, opening, rest = completion.rpartition("\\boxed{")
    depths = accumulate((sign == "{") - (sign == "}") for sign in rest)
    end = next((index for index, depth in enumerate(depths) if depth < 0), None)
    return by_math_verify(answer, opening + rest[: end + 1]).reward if opening and end is not None else 0.0


def _plain(text: str) -> str:
    return "".join(filter(str.isalnum, text)).lower()
