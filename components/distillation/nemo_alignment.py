"""NeMo RL's alignment, which matches the tokens' strings. Between its anchors it takes quadratic time."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import groupby

from pawl.components.distillation.alignment import Chunk

_ANCHOR = 3
_MATCH, _GAP, _PER_JOINED, _MOST_JOINED = 3.0, -1.5, 1.5, 4
_MERGED_SHARE, _WIDEST_WINDOW = 0.8, 10
_SPACE = "\u0120"
_WHOLE_TOKENS = {"\u0109": "\n", "<|begin_of_text|>": "<bos>", "<pad>": ""} | {_SPACE + mark: mark for mark in ",.;:"}


def align_like_nemo(student_tokens: Sequence[str], teacher_tokens: Sequence[str]) -> list[Chunk]:
    texts = _Texts([*map(_canonical, student_tokens)], [*map(_canonical, teacher_tokens)])
    chunks, own, other = list[Chunk](), 0, 0
    for at, theirs in _anchors(texts.student, texts.teacher):
        chunks += texts.best_alignment(range(own, at), range(other, theirs))
        chunks += [texts.chunk(range(at + i, at + i + 1), range(theirs + i, theirs + i + 1)) for i in range(_ANCHOR)]
        own, other = at + _ANCHOR, theirs + _ANCHOR
    chunks += texts.best_alignment(range(own, len(texts.student)), range(other, len(texts.teacher)))
    return texts.repaired(texts.with_runs_merged(chunks))


def _canonical(token: str) -> str:
    if match := re.fullmatch("<0x([0-9A-Fa-f]{2})>", token):
        return chr(int(match[1], 16))
    token = re.sub("^[ _\u2581]", _SPACE, token).replace("\u010a", "\n")
    return _WHOLE_TOKENS.get(token, token)


def _anchors(student: list[str], teacher: list[str]) -> list[tuple[int, int]]:
    """Where runs begin that occur once on each side, without those that overlap or cross an earlier one."""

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

    def chunk(self, own: range, other: range) -> Chunk:
        is_exact = "".join(self.student[own.start : own.stop]) == "".join(self.teacher[other.start : other.stop])
        return Chunk(own, other, is_exact)

    def merged(self, chunks: Sequence[Chunk]) -> Chunk:
        first, last = chunks[0], chunks[-1]
        return self.chunk(range(first.student.start, last.student.stop), range(first.teacher.start, last.teacher.stop))

    def best_alignment(self, own: range, other: range) -> list[Chunk]:
        student, teacher = self.student[own.start : own.stop], self.teacher[other.start : other.stop]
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
            at, theirs_at = own.start + i, other.start + j
            chunks.append(self.chunk(range(at - back, at), range(theirs_at - back_theirs, theirs_at)))
            i, j = i - back, j - back_theirs
        return chunks[::-1]

    def with_runs_merged(self, chunks: list[Chunk]) -> list[Chunk]:
        count, result = int(_MERGED_SHARE * len(chunks)), list[Chunk]()
        for is_exact, run in groupby(chunks[:count], lambda chunk: chunk.is_exact):
            members = list(run)
            result += members if is_exact else [self.merged(members)]
        return result + chunks[count:]

    def repaired(self, chunks: list[Chunk]) -> list[Chunk]:
        result, at = list[Chunk](), 0
        while at < len(chunks):
            ends = () if chunks[at].is_exact else range(at + 2, min(at + _WIDEST_WINDOW, len(chunks)) + 1)
            end = next((end for end in ends if self.merged(chunks[at:end]).is_exact), at + 1)
            window = self.merged(chunks[at:end])
            pieces = self.best_alignment(window.student, window.teacher) if end > at + 1 else [window]
            result += pieces if all(piece.is_exact for piece in pieces) else [window]
            at = end
        return result
