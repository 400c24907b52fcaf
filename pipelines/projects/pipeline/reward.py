"""The reward function of the stages grpo and compare. `pawl check pipeline.yaml` tries it."""

import re


def score(completion: str, row: dict) -> float:
    """Return 1 if the last number in the completion is the row's answer, and 0 otherwise."""
    return float(re.findall(r"-?\d+", completion)[-1:] == [row["answer"]])
