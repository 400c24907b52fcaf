"""The reward of the shipped `gdpo` recipe."""

from pawl.components.records import Row
from pawl.components.rewards.maths.final_answer import final_answer

_LONGEST = 80  # A completion of this many characters earns nothing for being brief.


def right_and_brief(prompt: str, completion: str, row: Row, answer_part: str | None = None) -> dict[str, float]:
    answer = final_answer(completion if answer_part is None else answer_part)
    return {"right": float(answer == row["answer"]), "brief": max(1 - len(completion) / _LONGEST, 0)}
