"""Re-tokenising a student's sample for a teacher with another tokenizer, as one passage per trained turn."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pawl.components.chat.rendering import Renderer
from pawl.components.distillation.alignment import Chunk, align_by_bytes, align_like_nemo, ends_from_offsets, shifted
from pawl.components.distillation.vocabulary import Vocabulary
from pawl.components.models.files import ModelInfo
from pawl.components.records import Sample, true_spans
from pawl.components.rows.messages import Conversation, say

_PLACEHOLDER = "\ue000"


@dataclass(frozen=True)
class Translation:
    passages: list[Sample]  # In the teacher's tokens. Their trained ones spell the student's turns.
    chunks: list[Chunk]  # They index each side's trained tokens, concatenated over the turns.


@dataclass(frozen=True)
class Translator:
    student: Vocabulary
    student_stops: Collection[int]
    teacher: Vocabulary
    renderer: Renderer  # The teacher's.
    model: ModelInfo
    like_nemo: bool = False

    def translate(self, sample: Sample, histories: Sequence[Conversation] = ()) -> Translation:
        """Return the sample in the teacher's tokens. `histories` are the conversations before each trained turn.

        With them and a chat template, the teacher is prompted in its own format. Otherwise it reads the student's text.
        """
        turns = [(context, slice(*run)) for context in sample.contexts() for run in true_spans(context.loss_mask)]
        is_cut = sample.finish_reason == "length"
        is_known = len(histories) == len(turns) or (is_cut and len(histories) > len(turns))
        passages, chunks, counts = list[Sample](), list[Chunk](), [0, 0]
        for number, (context, span) in enumerate(turns):
            history = histories[number] if is_known else None
            before, turn = context.token_ids[: span.start].tolist(), context.token_ids[span].tolist()
            leading_ids, text = self._templated_prompt(history) or self._copied_prompt(before)
            prompt, scored, found = self._turn(leading_ids, text, turn, is_cut and number == len(turns) - 1)
            scored = scored[: max(self.model.max_length - len(prompt), 0)]
            chunks += [shifted(chunk, *counts) for chunk in found if chunk.teacher.stop <= len(scored)]
            if scored:
                ids = np.array(prompt + scored, dtype=np.int32)
                mask = np.arange(len(ids)) >= len(prompt)
                passages.append(Sample(f"{sample.id}.{number}", sample.group_id, ids, mask))
            counts = [counts[0] + len(turn), counts[1] + len(scored)]
        return Translation(passages, chunks)

    def _templated_prompt(self, history: Conversation | None) -> tuple[list[int], str] | None:
        if history is None or self.renderer.is_plain(history):
            return None
        try:
            return [], self.renderer.text(history, to_continue=True)
        except ValueError:  # Its template may not support tools, say. The student's text is used instead.
            return None

    def _copied_prompt(self, ids: list[int]) -> tuple[list[int], str]:
        # Drop the student's BOS only if its tokenizer adds one. In some tokenizers that token begins every turn.
        has_start = ids[:1] == [self.student.tokenizer.bos_token_id] == self.student.tokenizer.encode("a")[:1]
        text = _as_text(b"".join(self.student.spell(ids[has_start:])))
        return self.renderer.leading_ids(Conversation([], is_text=True), self.renderer.encode(text[:100])), text

    def _turn(
        self, leading_ids: list[int], prompt_text: str, turn: list[int], is_cut: bool
    ) -> tuple[list[int], list[int], list[Chunk]]:
        """Return the teacher's ids for the prompt and for the turn, and the turn's chunks."""
        has_end = turn[-1] in self.student_stops
        body = turn[:-1] if has_end else turn
        pieces = self.student.spell(body)
        text = _as_text(b"".join(pieces))
        prompt, scored, offsets, is_one_piece = self._encode(prompt_text, text)
        theirs = self.teacher.spell(scored)
        if self.like_nemo:
            ours = [token or "" for token in self.student.tokenizer.convert_ids_to_tokens(body)]
            chunks = align_like_nemo(ours, self.teacher.tokenizer.convert_ids_to_tokens(scored))
        elif b"".join(theirs) == text.encode():
            # Broken characters count as exact, so that the teacher's low score for them reaches the student.
            chunks = [chunk._replace(is_exact=True) for chunk in align_by_bytes(pieces, theirs)]
        else:
            chunks = align_by_bytes(pieces, theirs, ends_from_offsets(text, offsets), may_add_space=is_one_piece)
        if has_end and self._end is not None:
            chunks.append(Chunk(range(len(body), len(turn)), range(len(scored), len(scored) + 1), True))
            scored = [*scored, self._end]
        elif is_cut and not self.like_nemo:  # The teacher might have gone on within the same token.
            chunks = chunks[:-1]
        return leading_ids + prompt or [self._start], scored, chunks

    def _encode(self, prompt: str, text: str) -> tuple[list[int], list[int], list[tuple[int, int]], bool]:
        """Encode prompt and turn together, or separately if a token would straddle the start of the turn.

        Return the prompt's ids, the turn's ids, the turn's character offsets, and whether they were encoded together.
        """
        ids, offsets = self._with_offsets(prompt + text)
        first = next((index for index, (_, end) in enumerate(offsets) if end > len(prompt)), len(ids))
        alone = self.renderer.encode(prompt)
        if ids[:first] == alone:
            return alone, ids[first:], [(max(a - len(prompt), 0), b - len(prompt)) for a, b in offsets[first:]], True
        return alone, *self._with_offsets(text), False

    def _with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        encoded = self.teacher.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return encoded["input_ids"], encoded["offset_mapping"]

    @cached_property
    def _end(self) -> int | None:
        return end_of_turn(self.renderer, self.teacher.special)

    @property
    def _start(self) -> int:
        """The token to put before a text that has no prompt."""
        tokenizer = self.teacher.tokenizer
        return next((id for id in (tokenizer.bos_token_id, tokenizer.eos_token_id) if id is not None), 0)


def end_of_turn(renderer: Renderer, special: Collection[int]) -> int | None:
    """Return the id of the token with which the model ends an answer."""
    exchange = Conversation([say("user", "a"), say("assistant", _PLACEHOLDER)])
    try:
        closing = renderer.text(exchange).rpartition(_PLACEHOLDER)[2]
    except ValueError:
        closing = ""
    unknown = renderer.tokenizer.unk_token_id
    found = (id for id in renderer.encode(closing) if id in special and id != unknown)
    return next(found, renderer.tokenizer.eos_token_id)


def _as_text(spelt: bytes) -> str:
    """Decode sampled bytes. Each byte that is invalid UTF-8 becomes one control character, which keeps the offsets."""
    return re.sub("[\udc80-\udcff]", "\x1a", spelt.decode(errors="surrogateescape"))
