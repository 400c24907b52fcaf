"""Encoding of a row as the tokens that an algorithm needs, within the length limit."""

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np

from pawl.components.chat.rendering import Renderer
from pawl.components.chat.supervision import Supervisor, Tokens
from pawl.components.config.data import DataSource, EnvironmentSettings
from pawl.components.config.derived import is_episodic
from pawl.components.config.episodes import GymSettings, MultiTurnSettings
from pawl.components.config.schema import Recipe
from pawl.components.errors import RowError
from pawl.components.images.messages import RowImages, require_text
from pawl.components.images.sources import Picture
from pawl.components.models.files import ModelInfo
from pawl.components.records import Row
from pawl.components.rewards.identity import grading_keys
from pawl.components.rows.columns import Columns
from pawl.components.rows.episodes import read_task
from pawl.components.rows.labelled import read_labelled, read_labels
from pawl.components.rows.messages import SYSTEM_ROLES, Conversation
from pawl.components.rows.shapes import framed, has_prompt, read_demonstration, read_pair, read_prompt


class Fit(IntEnum):
    """Whether a row can be used, and how it fits the length limit."""

    WHOLE = 0
    SHORTENED = 1  # A prompt that leaves less room than `max_new_tokens`, or an example that was cut.
    OVERLONG = 2
    MALFORMED = 3
    UNKNOWN = 4  # In a large dataset: long enough that it might not fit, and not measured until it is drawn.
    UNWANTED = 5  # The row says that it must not be trained on.


@dataclass(frozen=True)
class Encoded:
    conversations: tuple[Conversation, ...]  # As written. One, or the chosen and the rejected.
    sequences: tuple[Tokens, ...]
    lengths: tuple[int, ...]  # The length of each sequence's longest context, before truncation.
    fit: Fit
    pictures: tuple[Picture, ...] = ()
    labels: tuple[bool, ...] = ()  # For a labelled row, whether each conversation is desirable.

    @property
    def prompt_ids(self) -> tuple[int, ...]:
        """The tokens before the first that is trained."""
        ids, trained = self.sequences[0].ids, self.sequences[0].trained
        return tuple(ids[: trained.argmax() if trained.any() else len(ids)].tolist())


@dataclass(frozen=True)
class RowEncoder:
    """The reader and tokeniser of the rows of one dataset in a recipe. It raises `RowError` for a malformed row."""

    recipe: Recipe
    source: DataSource
    model: ModelInfo
    renderer: Renderer
    room: int  # The tokens to leave for a completion.

    def read(
        self, row: Row, folder: Path | None, decodes: bool = False
    ) -> tuple[tuple[Conversation, ...], tuple[Picture, ...]]:
        """Read and check a row without tokenising it. Image paths are relative to `folder`."""
        conversations = self._conversations(row)
        self._require_usable(conversations[0])
        if self._images is None:
            for conversation in conversations:
                require_text(conversation.messages)
        elif self.kind != "task" or (not isinstance(self.environment, GymSettings) and has_prompt(row, self._columns)):
            return self._images.attach(conversations, row, folder, decodes)
        return conversations, ()

    def _conversations(self, row: Row) -> tuple[Conversation, ...]:
        if self.kind == "pair":
            return read_pair(row, self._columns)
        if self.kind == "labelled":
            return read_labelled(row, self._columns)
        if self.kind == "demonstration":
            return (read_demonstration(row, self._columns),)
        if isinstance(self.environment, MultiTurnSettings):
            return (read_task(row, self._columns, self.environment),)
        prompt = read_prompt(row, self._columns, needs_answer=self.kind == "problem")
        self.environment.check_row(row, self._columns)
        return (prompt,)

    def _require_usable(self, conversation: Conversation) -> None:
        """Refuse a prompt that must be used as written, if the recipe or an episode would add to it."""
        is_templated = self.renderer.is_templated(conversation)
        if is_templated and (self.source.system_prompt is not None or self.source.prompt_template is not None):
            raise RowError(
                "its prompt is already in the model's chat format, so data.system_prompt and prompt_template cannot "
                "act on it"
            )
        if (is_templated or conversation.prefill or conversation.template_kwargs) and self._has_episodes:
            what = "chat_template_kwargs" if conversation.template_kwargs else "the start of an answer"
            what = "a prompt that is already in the chat format" if is_templated else what
            raise RowError(f"it has {what}, but an episode begins with whole messages and nothing else")

    def encode(self, row: Row, folder: Path | None) -> Encoded:
        written, pictures = self.read(row, folder, decodes=True)
        sequences = [self.tokens(framed(conversation, self.source)) for conversation in written]
        lengths, limit = tuple(sequence.length for sequence in sequences), self.model.max_length
        fit = Fit.WHOLE if max(lengths) + self.room <= limit else Fit.OVERLONG
        if self.recipe.on_policy:
            fit = Fit.OVERLONG if lengths[0] > self.longest else Fit.SHORTENED if fit else fit
            return Encoded(written, tuple(sequences), lengths, fit, pictures)
        if len(sequences) == 2:
            _start_together(*sequences)
        if not fit and not _is_trainable(sequences):
            raise RowError("once it is tokenised, nothing is left to learn from")
        if fit and self.recipe.data.overlong == "truncate":
            sequences = [sequence.cut(limit) for sequence in sequences]
            fit = Fit.SHORTENED if _is_trainable(sequences) else Fit.OVERLONG
        return Encoded(written, tuple(sequences), lengths, fit, pictures, self.labels(row))

    def labels(self, row: Row) -> tuple[bool, ...]:
        """Return whether each of the row's answers is desirable, or nothing if the algorithm reads no labels."""
        return read_labels(row, self._columns) if self.kind == "labelled" else ()

    def initial_messages(self, row: Row, encoded: Encoded) -> list[dict[str, Any]] | None:
        """Return the `messages` that the row's episodes begin with, or None if it has a single turn."""
        if not self._has_episodes:
            return None
        conversation = framed(encoded.conversations[0], self.source)
        is_given = has_prompt(row, self._columns)
        return [x for x in conversation.messages if is_given or x["role"] in SYSTEM_ROLES]

    def tokens(self, conversation: Conversation) -> Tokens:
        if self.kind == "task":  # Only the episode knows what the model will read.
            return Tokens(np.zeros(1, dtype=np.int32), np.zeros(1, dtype=bool))
        if self.recipe.on_policy:
            return self._supervisor.prompt(conversation)
        if self.recipe.algorithm.spec.model_head == "score":
            return self._supervisor.scored(conversation)
        answers = conversation.answers()
        return self._supervisor.answers(conversation, answers[-1:] if self._only_last else answers)

    def identity(self) -> tuple[Any, ...]:
        """Return all the values that decide how a row is encoded. All but the first are part of stored hashes."""
        data, tokenizer = self.recipe.data, self.renderer.tokenizer
        rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else type(tokenizer).__name__
        tokens = self.model.tokenizer_digest, rules, tokenizer.special_tokens_map, self.model.stop_token_ids
        limits = self.model.max_length, self.room, data.overlong, data.malformed, self.longest
        today = str(self.renderer.today) if self.renderer.uses_date else None
        checks = self.kind, sorted(getattr(self.environment, "agents", ())), grading_keys(self.environment), today
        settings = self._only_last, self.source.row_settings(), self.recipe.model.chat_template_kwargs
        images = self.renderer.image_inputs
        return checks, *settings, tokens, limits, *([(images.format.digest, images.limits)] if images else [])

    @cached_property
    def kind(self) -> Literal["prompt", "problem", "task", "demonstration", "pair", "labelled"]:
        """The kind of row. A problem is a prompt with an expected answer; a task starts a self-graded episode."""
        if not self.recipe.on_policy:
            return self.recipe.algorithm.spec.row_kind
        if isinstance(self.environment, MultiTurnSettings):
            return "task"
        return "problem" if self.environment.spec.reads_answer else "prompt"

    @property
    def longest(self) -> int:
        """The length limit of a whole example, or of a prompt, which must leave room for one more token."""
        room = self.model.max_length - bool(self.recipe.on_policy)
        return min(room, self.recipe.data.max_prompt_length or room)

    @property
    def environment(self) -> EnvironmentSettings:
        return self.source.environment or self.recipe.environment

    @property
    def _has_episodes(self) -> bool:
        return bool(self.recipe.on_policy) and is_episodic(self.environment)

    @property
    def _only_last(self) -> bool:
        return getattr(self.recipe.algorithm, "turns", None) == "last"

    @cached_property
    def _columns(self) -> Columns:
        return Columns.of(self.source)

    @cached_property
    def _images(self) -> RowImages | None:
        return RowImages(self.renderer.image_inputs, self.source.image_key) if self.renderer.image_inputs else None

    @cached_property
    def _supervisor(self) -> Supervisor:
        return Supervisor(self.renderer, self.model.stop_token_ids, self.model.max_length)


def _start_together(chosen: Tokens, rejected: Tokens) -> None:
    """Train both answers from the same token, even where only one of them merges with the prompt's last token."""
    starts = [int(sequence.trained.argmax()) for sequence in (chosen, rejected)]
    first = min(starts)
    if first and np.array_equal(chosen.ids[:first], rejected.ids[:first]):
        for sequence, start in zip((chosen, rejected), starts, strict=True):
            sequence.trained[first:start] = True


def _is_trainable(sequences: list[Tokens]) -> bool:
    is_tie = len(sequences) == 2 and np.array_equal(sequences[0].ids, sequences[1].ids)
    return not is_tie and all(sequence.trained.any() for sequence in sequences)
