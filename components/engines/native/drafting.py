"""N-gram drafts for speculative decoding. Whether drafting pays is judged from counts, not time, so runs repeat."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from pawl.components.config.engine import SpeculationSettings

# The fixed cost of a step, in tokens. The value for GPUs is an estimate.
_FIXED_COST = {"cpu": 16, "cuda": 128}
# Drafts make a step ragged, and save no step at all unless the slowest sequence gains from them.
_MARGIN = 0.2
_DECAY = 0.99  # Each new guess multiplies the weight of earlier ones by this.

Prompt = tuple[int, ...]


class Guess(NamedTuple):
    token_id: int
    matched: int  # The length of the n-gram that matched.


class NgramTable:
    """A map from each n-gram that has been seen, within a range of lengths, to the token that last followed it."""

    def __init__(self, settings: SpeculationSettings, prompt: Prompt) -> None:
        self._lengths = range(settings.ngram_max, settings.ngram_min - 1, -1)
        self._followers: dict[tuple[int, ...], int] = {}
        self.add(prompt)

    def add(self, token_ids: Sequence[int], start: int = 0) -> None:
        """Record the n-grams that precede each token from index `start` on."""
        for index in range(start, len(token_ids)):
            for length in self._lengths:
                if length <= index:
                    self._followers[tuple(token_ids[index - length : index])] = token_ids[index]

    def guess(self, token_ids: Sequence[int]) -> Guess | None:
        """Guess the next token from the longest suffix of `token_ids` that has been seen."""
        for length in self._lengths:
            if length <= len(token_ids) and (follower := self._followers.get(tuple(token_ids[-length:]))) is not None:
                return Guess(follower, length)
        return None


@dataclass(frozen=True)
class Draft:
    token_ids: tuple[int, ...] = ()
    guesses: tuple[Guess, ...] = ()  # One for each drafted token, and perhaps one more that is checked for free.


@dataclass
class _HitRate:
    """A decaying count of how many recent guesses were right."""

    right: float = 0
    made: float = 0

    @property
    def chance(self) -> float:
        return self.right / (self.made + 1)

    def add(self, was_right: bool) -> None:
        self.right, self.made = self.right * _DECAY + was_right, self.made * _DECAY + 1


def break_even(batch_size: int, device: torch.device) -> float:
    """Return the chance of acceptance above which a drafted token is cheaper than a token of a plain step."""
    return _MARGIN + (1 - _MARGIN) * batch_size / (batch_size + _FIXED_COST[device.type])


class Drafter:
    """A drafter with one table per prompt. It guesses even while it drafts nothing, to notice when that would pay."""

    def __init__(self, settings: SpeculationSettings, device: torch.device) -> None:
        self._settings, self._device = settings, device
        self._tables: dict[Prompt, NgramTable] = {}
        self._hit_rates: dict[int, _HitRate] = defaultdict(_HitRate)  # By the length of the n-gram that matched.

    def follow(self, prompts: Iterable[Prompt]) -> None:
        """Keep or create the tables of `prompts`, and drop all others."""
        self._tables = {x: self._tables.get(x) or NgramTable(self._settings, x) for x in set(prompts)}

    def draft(self, prompt: Prompt, sampled: Sequence[int], room: int, batch_size: int) -> Draft:
        """Draft at most `room` tokens to follow the sampled ones."""
        table, context = self._tables[prompt], _tail(prompt, sampled, self._settings.ngram_max)
        limit, needed = min(room, self._settings.tokens), break_even(batch_size, self._device)
        token_ids: list[int] = []
        guesses, chance = [], 1.0
        while (guess := table.guess(context + token_ids)) and guess.token_id >= 0:  # Image keys are negative.
            guesses.append(guess)
            chance *= self._hit_rates[guess.matched].chance
            if len(token_ids) == limit or chance < needed:
                break
            token_ids.append(guess.token_id)
        return Draft(tuple(token_ids), tuple(guesses))

    def learn(self, prompt: Prompt, sampled: Sequence[int], new: int, draft: Draft) -> None:
        """Update the table and the hit rates from the last `new` sampled tokens, which are what followed `draft`."""
        for guess, token_id in zip(draft.guesses, sampled[-new:], strict=False):
            self._hit_rates[guess.matched].add(guess.token_id == token_id)
        context = _tail(prompt, sampled, self._settings.ngram_max + new)
        self._tables[prompt].add(context, len(context) - new)


def _tail(prompt: Prompt, sampled: Sequence[int], length: int) -> list[int]:
    return [*prompt[-length:], *sampled[-length:]][-length:]
