"""From a row to the tokens that an algorithm needs, within the length limit. Faults are `ValueError`s."""

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np

from pawl.components.data.columns import Columns
from pawl.components.data.messages import Conversation
from pawl.components.data.rendering import Renderer
from pawl.components.data.shapes import framed, has_prompt, read_answer, read_demonstration, read_pair, read_prompt
from pawl.components.data.supervision import Supervisor, Tokens
from pawl.components.environments.row_checks import check_row, row_demands
from pawl.components.episodes.rows import read_task
from pawl.components.images.messages import require_text
from pawl.components.images.rows import RowImages
from pawl.components.images.sources import Picture
from pawl.components.models.files import ModelInfo
from pawl.components.recipe.data import DataSource, EnvironmentSettings
from pawl.components.recipe.data_rules import is_episodic, learns_from_pairs
from pawl.components.recipe.episodes import PlayedSettings
from pawl.components.recipe.schema import Recipe
from pawl.components.records import Row


class Fit(IntEnum):
    WHOLE = 0
    SHORTENED = 1  # A prompt that leaves less room than `max_new_tokens`, or an example that was cut.
    OVERLONG = 2
    MALFORMED = 3
    UNKNOWN = 4  # In a large dataset: long enough that it might not fit, and not measured until it is drawn.


@dataclass(frozen=True)
class Encoded:
    conversations: tuple[Conversation, ...]  # As written. One, or the chosen and the rejected.
    sequences: tuple[Tokens, ...]
    lengths: tuple[int, ...]  # Before any cut.
    fit: Fit
    pictures: tuple[Picture, ...] = ()

    @property
    def prompt_ids(self) -> tuple[int, ...]:
        """The tokens before the first that is trained."""
        ids, trained = self.sequences[0]
        return tuple(ids[: trained.argmax() if trained.any() else len(ids)].tolist())


@dataclass(frozen=True)
class RowEncoder:
    """For one dataset of a recipe."""

    recipe: Recipe
    source: DataSource
    model: ModelInfo
    renderer: Renderer
    room: int  # The tokens to leave for a completion.

    def read(
        self, row: Row, folder: Path | None, decodes: bool = False
    ) -> tuple[tuple[Conversation, ...], tuple[Picture, ...]]:
        """Checks all that can be checked without the tokenizer. `folder` is that of the row's file."""
        conversations = self._conversations(row)
        if self._images is None:
            for conversation in conversations:
                require_text(conversation.messages)
        elif self.kind != "task" or (self.environment.type != "nemo_gym" and has_prompt(row, self._columns)):
            return self._images.attach(conversations, row, folder, decodes)
        return conversations, ()

    def _conversations(self, row: Row) -> tuple[Conversation, ...]:
        if self.kind == "pair":
            return read_pair(row, self._columns)
        if self.kind == "demonstration":
            return (read_demonstration(row, self._columns),)
        if isinstance(self.environment, PlayedSettings):
            return (read_task(row, self._columns, self.environment),)
        prompt = read_prompt(row, self._columns)
        check_row(row, self.environment)
        if self.kind == "problem":
            read_answer(row, self._columns)
        return (prompt,)

    def encode(self, row: Row, folder: Path | None) -> Encoded:
        written, pictures = self.read(row, folder, decodes=True)
        sequences = [self.tokens(framed(conversation, self.source)) for conversation in written]
        lengths, limit = tuple(len(sequence.ids) for sequence in sequences), self.model.max_length
        fit = Fit.WHOLE if max(lengths) + self.room <= limit else Fit.OVERLONG
        if self.recipe.on_policy:
            fit = Fit.OVERLONG if lengths[0] > self.longest else Fit.SHORTENED if fit else fit
            return Encoded(written, tuple(sequences), lengths, fit, pictures)
        if self.kind == "pair":
            _start_together(*sequences)
        if not _teaches(sequences):
            raise ValueError("once it is tokenised, nothing is left to learn from")
        if fit and self.recipe.data.overlong == "truncate":
            sequences = [Tokens(ids[:limit], trained[:limit]) for ids, trained in sequences]
            fit = Fit.SHORTENED if _teaches(sequences) else Fit.OVERLONG
        return Encoded(written, tuple(sequences), lengths, fit, pictures)

    def opening(self, row: Row, encoded: Encoded) -> dict[str, Any] | None:
        """The `messages` that the row's episodes begin with. None if it has a single turn."""
        if not self.recipe.on_policy or not is_episodic(self.environment):
            return None
        conversation = framed(encoded.conversations[0], self.source)
        is_given = has_prompt(row, self._columns)
        messages = [message for message in conversation.messages if is_given or message["role"] == "system"]
        return {"messages": messages}

    def tokens(self, conversation: Conversation) -> Tokens:
        if self.kind == "task":  # Only the episode knows what the model will read.
            return Tokens(np.zeros(1, dtype=np.int32), np.zeros(1, dtype=bool))
        if self.recipe.on_policy:
            ids = np.array(self.renderer.token_ids(conversation, to_continue=True), dtype=np.int32)
            return Tokens(ids, np.zeros(len(ids), dtype=bool))
        answers = conversation.answers()
        return self._supervisor.tokens(
            conversation, answers[-1:] if self._only_last else answers, self.model.max_length
        )

    def identity(self) -> tuple[Any, ...]:
        """All that decides what becomes of a row."""
        data, tokenizer = self.recipe.data, self.renderer.tokenizer
        rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else type(tokenizer).__name__
        tokens = self.model.tokenizer_digest, rules, tokenizer.special_tokens_map, self.model.stop_token_ids
        limits = self.model.max_length, self.room, data.overlong, data.malformed, self.longest
        return (
            (self.kind, sorted(getattr(self.environment, "agents", ())), row_demands(self.environment)),
            self._only_last,
            self.source.row_settings(),
            self.recipe.model.chat_template_kwargs,
            tokens,
            limits,
            *([(sight.format.digest, sight.limits)] if (sight := self.renderer.sight) else []),
        )

    @cached_property
    def kind(self) -> Literal["prompt", "problem", "task", "demonstration", "pair"]:
        """A problem is a prompt with an answer to compare with. A task is for an environment with its own reward."""
        if not self.recipe.on_policy:
            return "pair" if learns_from_pairs(self.recipe) else "demonstration"
        if isinstance(self.environment, PlayedSettings):
            return "task"
        return "problem" if self.environment.type == "math" else "prompt"

    @property
    def longest(self) -> int:
        """The most tokens of a prompt, which must leave room for one more, or of a whole example."""
        room = self.model.max_length - bool(self.recipe.on_policy)
        return min(room, self.recipe.data.max_prompt_length or room)

    @property
    def environment(self) -> EnvironmentSettings:
        return self.source.environment or self.recipe.environment

    @property
    def _only_last(self) -> bool:
        return getattr(self.recipe.algorithm, "turns", None) == "last"

    @cached_property
    def _columns(self) -> Columns:
        return Columns.of(self.source)

    @cached_property
    def _images(self) -> RowImages | None:
        return RowImages(self.renderer.sight, self.source.image_key) if self.renderer.sight else None

    @cached_property
    def _supervisor(self) -> Supervisor:
        return Supervisor(self.renderer, self.model.stop_token_ids)


def _start_together(chosen: Tokens, rejected: Tokens) -> None:
    """Where only one answer merges with the prompt's last token, both are scored from that token."""
    starts = [int(sequence.trained.argmax()) for sequence in (chosen, rejected)]
    first = min(starts)
    if first and np.array_equal(chosen.ids[:first], rejected.ids[:first]):
        for sequence, start in zip((chosen, rejected), starts, strict=True):
            sequence.trained[first:start] = True


def _teaches(sequences: list[Tokens]) -> bool:
    is_tie = len(sequences) == 2 and np.array_equal(sequences[0].ids, sequences[1].ids)
    return not is_tie and all(sequence.trained.any() for sequence in sequences)
