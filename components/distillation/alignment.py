"""Cutting two tokenisations of one text into matching chunks: at shared byte boundaries, or as NeMo RL does."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

import numpy as np

NO_CUT = -1  # The end offset of a token that ends within a character.
_ANCHOR = 3
_MATCH, _GAP, _PER_JOINED, _MOST_JOINED = 3.0, -1.5, 1.5, 4
_MERGED_FRACTION, _WIDEST_WINDOW = 0.8, 10
_SPACE = "\u0120"
_WHOLE_TOKENS = {"\u0109": "\n", "<|begin_of_text|>": "<bos>", "<pad>": ""} | {_SPACE + mark: mark for mark in ",.;:"}


class Chunk(NamedTuple):
    """A run of the student's tokens and the matching run of the teacher's. One of the two may be empty."""

    student: range
    teacher: range
    is_exact: bool  # Whether both sides spell the same text.


def align_by_bytes(
    student: Sequence[bytes],
    teacher: Sequence[bytes],
    teacher_ends: Sequence[int] | None = None,
    may_add_space: bool = False,
) -> list[Chunk]:
    """Cut both token sequences wherever both have a boundary at the same byte of the student's text, in linear time.

    A tokenizer that normalises spells another text, so `teacher_ends` give the byte at which each teacher token ends.
    `may_add_space` allows the space that SentencePiece puts at the start of a text.
    """
    student_ends = list(accumulate(map(len, student)))
    ends = list(accumulate(map(len, teacher))) if teacher_ends is None else teacher_ends
    cuts = {end: index + 1 for index, end in enumerate(ends) if end > 0}
    edges = [(0, 0)]
    for index, end in enumerate(student_ends):
        if cuts.get(end, 0) > edges[-1][1]:
            edges.append((index + 1, cuts[end]))
    if edges[-1] != (len(student), len(teacher)):
        edges.append((len(student), len(teacher)))
    chunks = []
    for (a, c), (b, d) in pairwise(edges):
        ours, other = b"".join(student[a:b]), b"".join(teacher[c:d])
        is_exact = ours == other or (may_add_space and c == 0 and b" " + ours == other)
        chunks.append(Chunk(range(a, b), range(c, d), is_exact))
    return chunks


def ends_from_offsets(text: str, offsets: Sequence[tuple[int, int]]) -> list[int]:
    """Convert tokens' character spans to end offsets in bytes. Tokens that share a character get `NO_CUT`."""
    in_bytes = [0, *accumulate(len(character.encode()) for character in text)]
    following = [*offsets[1:], (len(text), len(text) + 1)][: len(offsets)]
    return [
        in_bytes[end] if end <= next_start and end < next_end else NO_CUT
        for (_, end), (next_start, next_end) in zip(offsets, following, strict=True)
    ]


def chunk_numbers(chunks: Sequence[Chunk], sizes: tuple[int, int], exact_only: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the chunk number, from 0, of each side's tokens. It is -1 in a chunk that is one-sided or left out."""
    student, teacher = (np.full(size, -1, dtype=np.int32) for size in sizes)
    counted = (chunk for chunk in chunks if chunk.student and chunk.teacher and (chunk.is_exact or not exact_only))
    for number, chunk in enumerate(counted):
        student[chunk.student.start : chunk.student.stop] = teacher[chunk.teacher.start : chunk.teacher.stop] = number
    return student, teacher


def shifted(chunk: Chunk, student: int, teacher: int) -> Chunk:
    """Return the chunk moved by a number of tokens on each side."""
    ours, other = chunk.student, chunk.teacher
    return Chunk(
        range(ours.start + student, ours.stop + student),
        range(other.start + teacher, other.stop + teacher),
        chunk.is_exact,
    )


def align_like_nemo(student_tokens: Sequence[str], teacher_tokens: Sequence[str]) -> list[Chunk]:
    """Align by the tokens' strings, as NeMo RL does. Between anchors this takes quadratic time."""
    texts = _Texts([*map(_canonical, student_tokens)], [*map(_canonical, teacher_tokens)])
    chunks, ours, other = list[Chunk](), 0, 0
    for at, theirs in _anchors(texts.student, texts.teacher):
        chunks += texts.best_alignment(range(ours, at), range(other, theirs))
        chunks += [texts.chunk(range(at + i, at + i + 1), range(theirs + i, theirs + i + 1)) for i in range(_ANCHOR)]
        ours, other = at + _ANCHOR, theirs + _ANCHOR
    chunks += texts.best_alignment(range(ours, len(texts.student)), range(other, len(texts.teacher)))
    return texts.repaired(texts.with_runs_merged(chunks))


def _canonical(token: str) -> str:
    if match := re.fullmatch("<0x([0-9A-Fa-f]{2})>", token):
        return chr(int(match[1], 16))
    token = re.sub("^[ _\u2581]", _SPACE, token).replace("\u010a", "\n")
    return _WHOLE_TOKENS.get(token, token)


def _anchors(student: list[str], teacher: list[str]) -> list[tuple[int, int]]:
    """Return the starts of token runs that occur once on each side and do not overlap or cross an earlier anchor."""

    def lone_runs(tokens: list[str]) -> dict[tuple[str, ...], int]:
        runs = [tuple(tokens[start : start + _ANCHOR]) for start in range(len(tokens) - _ANCHOR + 1)]
        counts = Counter(runs)
        return {run: start for start, run in enumerate(runs) if counts[run] == 1}

    theirs, anchors = lone_runs(teacher), [(-_ANCHOR, -_ANCHOR)]
    for run, start in lone_runs(student).items():
        if run in theirs and start >= anchors[-1][0] + _ANCHOR and theirs[run] >= anchors[-1][1] + _ANCHOR:
            anchors.append((start, theirs[run]))
    return anchors[1:]


class _Texts:
    def __init__(self, student: list[str], teacher: list[str]) -> None:
        self.student, self.teacher = student, teacher

    def chunk(self, ours: range, other: range) -> Chunk:
        is_exact = "".join(self.student[ours.start : ours.stop]) == "".join(self.teacher[other.start : other.stop])
        return Chunk(ours, other, is_exact)

    def merged(self, chunks: Sequence[Chunk]) -> Chunk:
        first, last = chunks[0], chunks[-1]
        return self.chunk(range(first.student.start, last.student.stop), range(first.teacher.start, last.teacher.stop))

    def best_alignment(self, ours: range, other: range) -> list[Chunk]:
        """Align two ranges by dynamic programming. One token may match several tokens of the other side, joined."""
        student, teacher = self.student[ours.start : ours.stop], self.teacher[other.start : other.stop]
        joins = range(2, _MOST_JOINED + 1)
        scores = [[(i + j) * _GAP for j in range(len(teacher) + 1)] for i in range(len(student) + 1)]
        moves = [[(1, 0) if i else (0, 1)] * (len(teacher) + 1) for i in range(len(student) + 1)]
        for i, token in enumerate(student, 1):
            for j, theirs in enumerate(teacher, 1):
                gains = {(1, 1): _MATCH if token == theirs else -_MATCH, (1, 0): _GAP, (0, 1): _GAP}
                if token.endswith(theirs):
                    gains |= {(1, k): _PER_JOINED * k for k in joins if k <= j and token == "".join(teacher[j - k : j])}
                if theirs.endswith(token):
                    gains |= {
                        (k, 1): _PER_JOINED * k for k in joins if k <= i and theirs == "".join(student[i - k : i])
                    }
                totals = {move: scores[i - move[0]][j - move[1]] + gain for move, gain in gains.items()}
                moves[i][j] = max(totals, key=totals.__getitem__)
                scores[i][j] = totals[moves[i][j]]
        chunks, i, j = [], len(student), len(teacher)
        while i or j:
            back, back_theirs = moves[i][j]
            at, theirs_at = ours.start + i, other.start + j
            chunks.append(self.chunk(range(at - back, at), range(theirs_at - back_theirs, theirs_at)))
            i, j = i - back, j - back_theirs
        return chunks[::-1]

    def with_runs_merged(self, chunks: list[Chunk]) -> list[Chunk]:
        """Merge consecutive inexact chunks. As in NeMo RL, only the first 80% of the chunks are considered."""
        count, result = int(_MERGED_FRACTION * len(chunks)), list[Chunk]()
        for is_exact, run in groupby(chunks[:count], lambda chunk: chunk.is_exact):
            members = list(run)
            result += members if is_exact else [self.merged(members)]
        return result + chunks[count:]

    def repaired(self, chunks: list[Chunk]) -> list[Chunk]:
        """Merge each inexact chunk with those that follow, if the two sides then spell the same text."""
        result, at = list[Chunk](), 0
        while at < len(chunks):
            ends = () if chunks[at].is_exact else range(at + 2, min(at + _WIDEST_WINDOW, len(chunks)) + 1)
            end = next((end for end in ends if self.merged(chunks[at:end]).is_exact), at + 1)
            window = self.merged(chunks[at:end])
            pieces = self.best_alignment(window.student, window.teacher) if end > at + 1 else [window]
            result += pieces if all(piece.is_exact for piece in pieces) else [window]
            at = end
        return result
