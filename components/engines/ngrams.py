"""Guessing a token from what came after the same few tokens before."""

from collections.abc import Sequence
from typing import NamedTuple


class Guess(NamedTuple):
    token_id: int
    matched: int  # So many tokens before it were the same.


class NgramTable:
    """What last followed each run of tokens, for runs of the given lengths."""

    def __init__(self, shortest: int, longest: int) -> None:
        self._lengths = range(longest, shortest - 1, -1)
        self._followers: dict[tuple[int, ...], int] = {}

    def add(self, token_ids: Sequence[int], start: int = 0) -> None:
        """Note what came before each token from `start` on."""
        for place in range(start, len(token_ids)):
            for length in self._lengths:
                if length <= place:
                    self._followers[tuple(token_ids[place - length : place])] = token_ids[place]

    def guess(self, token_ids: Sequence[int]) -> Guess | None:
        """The next token, by the longest run at the end of these that has been seen."""
        for length in self._lengths:
            if length <= len(token_ids) and (follower := self._followers.get(tuple(token_ids[-length:]))) is not None:
                return Guess(follower, length)
        return None
