"""What `pawl projection` prints."""

from collections.abc import Iterator
from typing import Any

_KINDS = {"one_to_one": "lead to one token", "to_several": "lead to several", "to_none": "lead nowhere"}


def projection_lines(result: dict[str, Any]) -> Iterator[str]:
    student, teacher, coverage = result["student"], result["teacher"], result["coverage"]
    yield f"Matrix:    {result['file']}, [{student['tokens']}, {result['top_k']}], SHA-256 {result['sha256'][:16]}"
    if result["format"] != "pawl":
        yield "           In NeMo RL's format, which has no hashes of the tokenizers."
    yield f"Student:   {student['name']}, {student['tokens']} tokens"
    for kind, words in _KINDS.items():
        yield f"           {coverage[kind]} ({coverage[kind] / student['tokens']:.1%}) {words}"
    yield f"Teacher:   {teacher['name']}, {teacher['tokens']} tokens"
    reached = coverage["teacher_tokens_reached"]
    yield f"           {reached} ({reached / teacher['tokens']:.1%}) are reached\n"
    for row in result["rows"]:
        targets = ", ".join(f"{target['text']!r} {target['weight']:.3g}" for target in row["to"])
        yield f"{row['id']:>8}  {row['text']!r:24} -> {targets or 'nothing'}"
