"""Transforms for those of NeMo RL's built-in datasets whose rows have none of the usual shapes."""

import re
from collections.abc import Iterable, Iterator

from pawl.components.data.messages import say
from pawl.components.records import Row


def squad(rows: Iterable[Row]) -> Iterator[Row]:
    for row in rows:
        answer = row["answers"]["text"][0]
        yield {"messages": [say("system", row["context"]), say("user", row["question"]), say("assistant", answer)]}


def helpsteer3(rows: Iterable[Row]) -> Iterator[Row]:
    """A preference below 0 is for the first response. A tie teaches nothing, and is left out."""
    for row in rows:
        if row["overall_preference"] and row["response1"] != row["response2"]:
            chosen, rejected = (row["response1"], row["response2"])[:: 1 if row["overall_preference"] < 0 else -1]
            yield {"prompt": row["context"], "chosen": chosen, "rejected": rejected}


def running_text(rows: Iterable[Row], text_key: str = "text", characters: int | None = None) -> Iterator[Row]:
    """Texts in a row are joined, a line apart, until they have that many characters."""
    texts, size = list[str](), 0
    for row in rows:
        if text := row[text_key]:
            texts.append(text)
            size += len(text)
        if texts and size >= (characters or 0):
            yield {"text": "\n".join(texts)}
            texts, size = [], 0
    if texts:
        yield {"text": "\n".join(texts)}


def picture_problems(rows: Iterable[Row], rewards: dict[str, float] | None = None) -> Iterator[Row]:
    """`rewards` are the weights that `rewards.tagged_answer` is to use."""
    for row in rows:
        answer = re.sub("</?answer>", "", str(row.get("solution") or row["answer"])).strip()
        problem, images = row["problem"].replace("<image>", "").strip(), row.get("images") or row["image"]
        yield {"prompt": problem, "images": images, "answer": answer} | ({"rewards": rewards} if rewards else {})


def responses(rows: Iterable[Row], input_key: str = "input", output_key: str = "output") -> Iterator[Row]:
    """Only these columns count, or else `messages`, whatever others Pawl would recognise."""
    for row in rows:
        yield {"messages": row.get("messages") or [say("user", row[input_key]), say("assistant", str(row[output_key]))]}
