"""Cutting two tokenisations of one text into chunks, wherever both have a boundary at the same byte."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

NO_CUT = -1  # In place of a token's end, where that is not a place in the text.


class Chunk(NamedTuple):
    """Some consecutive tokens of each side. One side may have none."""

    student: range
    teacher: range
    is_exact: bool  # Whether both spell the same.


def align_by_bytes(
    student: Sequence[bytes],
    teacher: Sequence[bytes],
    teacher_ends: Sequence[int] | None = None,
    may_add_space: bool = False,
) -> list[Chunk]:
    """In linear time. The text is what the student's tokens spell.

    A teacher whose tokenizer normalises spells something else, so `teacher_ends` say where in the text its tokens end.
    Where a text begins, SentencePiece `may_add_space` of its own.
    """
    own_ends = list(accumulate(map(len, student)))
    ends = list(accumulate(map(len, teacher))) if teacher_ends is None else teacher_ends
    cuts = {end: index + 1 for index, end in enumerate(ends) if end > 0}
    edges = [(0, 0)]
    for index, end in enumerate(own_ends):
        if cuts.get(end, 0) > edges[-1][1]:
            edges.append((index + 1, cuts[end]))
    if edges[-1] != (len(student), len(teacher)):
        edges.append((len(student), len(teacher)))
    chunks = []
    for (a, c), (b, d) in pairwise(edges):
        own, other = b"".join(student[a:b]), b"".join(teacher[c:d])
        chunks.append(
            Chunk(range(a, b), range(c, d), own == other or (may_add_space and c == 0 and b" " + own == other))
        )
    return chunks


def ends_from_offsets(text: str, offsets: Sequence[tuple[int, int]]) -> list[int]:
    """From spans of characters to ends in bytes. Tokens that share a character cannot be parted by them."""
    in_bytes = [0, *accumulate(len(character.encode()) for character in text)]
    following = [*offsets[1:], (len(text), len(text) + 1)][: len(offsets)]
    return [
        in_bytes[end] if end <= next_start and end < next_end else NO_CUT
        for (_, end), (next_start, next_end) in zip(offsets, following, strict=True)
    ]


def chunk_numbers(chunks: Sequence[Chunk], sizes: tuple[int, int], exact_only: bool) -> tuple[np.ndarray, np.ndarray]:
    """For each side's tokens, from 0. A token has -1 unless its chunk has both sides."""
    student, teacher = (np.full(size, -1, dtype=np.int32) for size in sizes)
    counted = (chunk for chunk in chunks if chunk.student and chunk.teacher and (chunk.is_exact or not exact_only))
    for number, chunk in enumerate(counted):
        student[chunk.student.start : chunk.student.stop] = teacher[chunk.teacher.start : chunk.teacher.stop] = number
    return student, teacher


def shifted(chunk: Chunk, student: int, teacher: int) -> Chunk:
    own, other = chunk.student, chunk.teacher
    return Chunk(
        range(own.start + student, own.stop + student),
        range(other.start + teacher, other.stop + teacher),
        chunk.is_exact,
    )
