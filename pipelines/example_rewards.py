"""The reward of the shipped `gdpo` recipe."""

from pawl.components.environments.final_answer import final_answer
from pawl.components.records import Row

_LONGEST = 80  # Characters, at which being brief earns nothing.


def right_and_brief(prompt: str, completion: str, row: Row) -> dict[str, float]:
    return {"right": float(final_answer(completion) == row["answer"]), "brief": max(1 - len(completion) / _LONGEST, 0)}
