"""The reward function. Try it with `pawl score recipe.yaml FILE` on rows that hold a "completion"."""

import re


def score(prompt: str, completion: str, row: dict) -> float:
    """Return 1 if the last number in the completion is the row's answer, and 0 otherwise."""
    return float(re.findall(r"-?\d+", completion)[-1:] == [row["answer"]])
