"""Transforms for the built-in NeMo RL datasets whose rows have none of the shapes that Pawl reads."""

import re
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from pawl.components.core import locks
from pawl.components.records import Row
from pawl.components.rows.messages import say

MMPR_TINY = "OpenGVLab/MMPR-Tiny"


def squad(rows: Iterable[Row]) -> Iterator[Row]:
    for row in rows:
        answer = row["answers"]["text"][0]
        yield {"messages": [say("system", row["context"]), say("user", row["question"]), say("assistant", answer)]}


def helpsteer3(rows: Iterable[Row]) -> Iterator[Row]:
    """Yield preference pairs, leaving out ties. A preference below 0 favours the first response."""
    for row in rows:
        if row["overall_preference"] and row["response1"] != row["response2"]:
            chosen, rejected = (row["response1"], row["response2"])[:: 1 if row["overall_preference"] < 0 else -1]
            yield {"prompt": row["context"], "chosen": chosen, "rejected": rejected}


def running_text(rows: Iterable[Row], text_key: str = "text", characters: int | None = None) -> Iterator[Row]:
    """Join consecutive texts with newlines until each row has at least `characters` characters."""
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
    """Yield prompts with images and answers. `rewards` holds the weights for `rewards.tagged_answer`."""
    for row in rows:
        answer = re.sub("</?answer>", "", str(row.get("solution") or row["answer"])).strip()
        problem, images = row["problem"].replace("<image>", "").strip(), row.get("images") or row["image"]
        yield {"prompt": problem, "images": images, "answer": answer} | ({"rewards": rewards} if rewards else {})


def mmpr_tiny(rows: Iterable[Row], folder: str, rewards: dict[str, float] | None = None) -> Iterator[Row]:
    """Yield MMPR-Tiny's problems, each with its first image. The images are unpacked into `folder` if need be."""
    root = _with_mmpr_images(Path(folder).expanduser().absolute())
    problems = (
        {
            "problem": row["extra_info"]["question"],
            "image": str(root / row["images"][0]["path"]),
            "answer": row["reward_model"]["ground_truth"],
        }
        for row in rows
    )
    return picture_problems(problems, rewards)


def _with_mmpr_images(root: Path) -> Path:
    from huggingface_hub import hf_hub_download

    (parent := root / "MMPR-Tiny").mkdir(parents=True, exist_ok=True)
    with locks.lock(parent / ".lock"):
        if not (parent / "images").is_dir():
            with zipfile.ZipFile(hf_hub_download(MMPR_TINY, "images.zip", repo_type="dataset")) as archive:
                archive.extractall(parent / "partial")
            (parent / "partial" / "images").rename(parent / "images")
    return root


def responses(rows: Iterable[Row], input_key: str = "input", output_key: str = "output") -> Iterator[Row]:
    """Yield conversations from `messages` or the two named columns, ignoring others that Pawl would recognise."""
    for row in rows:
        yield {"messages": row.get("messages") or [say("user", row[input_key]), say("assistant", str(row[output_key]))]}
