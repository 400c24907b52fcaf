"""Which tokens to draft, and whether that pays. It goes by counts and not by the clock, so that a run repeats."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from pawl.components.engines.ngrams import Guess, NgramTable
from pawl.components.recipe.engine import SpeculationSettings

# A step costs as much for running at all as for this many tokens. The figure for GPUs is an estimate.
_FIXED_COST = {"cpu": 16, "cuda": 128}
# Drafts make a step ragged, and save no step at all unless the slowest sequence gains from them.
_MARGIN = 0.2
_MEMORY = 0.99  # The weight that a guess keeps at each later one.

Prompt = tuple[int, ...]


@dataclass(frozen=True)
class Draft:
    token_ids: tuple[int, ...] = ()
    guesses: tuple[Guess, ...] = ()  # For those tokens, and perhaps for one more, which is checked at no cost.


@dataclass
class _Record:
    """How recent guesses have fared."""

    right: float = 0
    made: float = 0

    @property
    def chance(self) -> float:
        return self.right / (self.made + 1)

    def add(self, was_right: bool) -> None:
        self.right, self.made = self.right * _MEMORY + was_right, self.made * _MEMORY + 1


def break_even(width: int, device: torch.device) -> float:
    """The chance that a drafted token needs: its cost, over that of a token of a plain step of `width` sequences."""
    return _MARGIN + (1 - _MARGIN) * width / (width + _FIXED_COST[device.type])


class Drafter:
    """The samples of a prompt share a table. It goes on guessing while it drafts nothing, and so notices a change."""

    def __init__(self, settings: SpeculationSettings, device: torch.device) -> None:
        self._settings, self._device = settings, device
        self._tables: dict[Prompt, NgramTable] = {}
        self._records: dict[int, _Record] = defaultdict(_Record)  # By the number of tokens matched.

    def follow(self, prompts: Iterable[Prompt]) -> None:
        """Have tables for these, and for no others."""
        self._tables = {prompt: self._tables.get(prompt) or self._new_table(prompt) for prompt in set(prompts)}

    def draft(self, prompt: Prompt, sampled: Sequence[int], room: int, width: int) -> Draft:
        """At most `room` tokens to follow those sampled, for one sequence in a batch of `width`."""
        table, context = self._tables[prompt], _tail(prompt, sampled, self._settings.ngram_max)
        limit, needed = min(room, self._settings.tokens), break_even(width, self._device)
        token_ids: list[int] = []
        guesses, chance = [], 1.0
        while (guess := table.guess(context + token_ids)) and guess.token_id >= 0:  # Not the key of an image.
            guesses.append(guess)
            chance *= self._records[guess.matched].chance
            if len(token_ids) == limit or chance < needed:
                break
            token_ids.append(guess.token_id)
        return Draft(tuple(token_ids), tuple(guesses))

    def learn(self, prompt: Prompt, sampled: Sequence[int], new: int, draft: Draft) -> None:
        """The last `new` of the sampled tokens are what really followed when this draft was made."""
        for guess, token_id in zip(draft.guesses, sampled[-new:], strict=False):
            self._records[guess.matched].add(guess.token_id == token_id)
        context = _tail(prompt, sampled, self._settings.ngram_max + new)
        self._tables[prompt].add(context, len(context) - new)

    def _new_table(self, prompt: Prompt) -> NgramTable:
        table = NgramTable(self._settings.ngram_min, self._settings.ngram_max)
        table.add(prompt)
        return table


def _tail(prompt: Prompt, sampled: Sequence[int], length: int) -> list[int]:
    return [*prompt[-length:], *sampled[-length:]][-length:]
