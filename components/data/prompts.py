"""A checked dataset of prompts, and the order in which a run draws them."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from pawl.components.data.columns import Columns
from pawl.components.data.rendering import Renderer
from pawl.components.data.tables import Table
from pawl.components.errors import InputError
from pawl.components.recipe.data import MathSettings
from pawl.components.recipe.schema import Recipe
from pawl.components.records import Prompt
from pawl.components.seeds import derive_seed

_ADDED_TOKENS = 8  # What a tokenizer may add to the text's own: an opening token, a leading space.


@dataclass(frozen=True)
class PromptSet:
    table: Table
    columns: Columns
    renderer: Renderer
    usable: list[int]  # The rows that fit.
    overlong: list[int]
    num_cramped: int  # Rows that fit, but leave less room than `max_new_tokens`.

    def __len__(self) -> int:
        return len(self.usable)

    def draw(self, draws: Iterable[int], shuffle_seed: int | None = None) -> list[Prompt]:
        """The prompts with these draw numbers. The rows cycle, in a new order each epoch if there is a seed."""
        prompts = []
        for draw in draws:
            epoch, place = divmod(draw, len(self))
            index = self.usable[place if shuffle_seed is None else _order(shuffle_seed, epoch, len(self))[place]]
            row = self.table[index]
            token_ids = self.renderer.encode(self.renderer.text(self.columns.messages(row)))
            prompts.append(Prompt(draw, index, self.columns.prompt_text(row), row, token_ids))
        return prompts


@lru_cache(maxsize=2)
def _order(seed: int, epoch: int, size: int) -> np.ndarray:
    return np.random.default_rng(derive_seed(seed, "order", epoch)).permutation(size)


def scan_prompts(
    table: Table, recipe: Recipe, renderer: Renderer, max_length: int, max_new_tokens: int, max_rows: int | None = None
) -> PromptSet:
    """Check every row, and tokenise only those long enough that they might not fit."""
    columns = Columns(recipe.data.prompt_key, recipe.data.answer_key)
    usable: list[int] = []
    overlong: list[int] = []
    num_cramped = 0
    for index, row in enumerate(table):
        try:
            text = renderer.text(columns.messages(row))
            if not text.strip():
                raise ValueError("the chat template renders it as nothing; a template reads `messages`")
            if isinstance(recipe.environment, MathSettings):
                columns.answer(row)
            length = len(text.encode()) + _ADDED_TOKENS  # An upper bound, as a token is at least a byte.
        except ValueError as error:
            raise InputError(f"{table.where(index)}: {error}") from None
        if length + max_new_tokens > max_length:
            length = len(renderer.encode(text))
        if length < max_length:
            usable.append(index)
            num_cramped += length + max_new_tokens > max_length
        elif recipe.data.overlong == "drop":
            overlong.append(index)
        else:
            raise InputError(
                f"{table.where(index)}: the prompt has {length} tokens and cannot fit model.max_length ({max_length}). "
                "Raise that, or set data.overlong=drop."
            )
        if len(usable) == max_rows:
            break
    if not usable:
        raise InputError(
            f"{table.where(overlong[0])}: neither this prompt nor any other fits model.max_length ({max_length} tokens)"
        )
    return PromptSet(table, columns, renderer, usable, overlong, num_cramped)
