"""The grader, which decodes each of a recipe's samples and grades it with its dataset's reward."""

import re
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property
from typing import Any

from pawl.components.config.derived import environments
from pawl.components.config.episodes import MultiTurnSettings
from pawl.components.config.schema import Recipe
from pawl.components.errors import PawlError
from pawl.components.models.files import find_files, load_tokenizer
from pawl.components.records import WEIGHT_VERSION, Annotation, Grade, Group, Prompt, Sample, true_spans
from pawl.components.rewards.base import Attempt
from pawl.components.rewards.failures import settle_group
from pawl.components.rewards.functions.arguments import Binding
from pawl.components.rewards.identity import combined_code, distinct_graders, environment_name
from pawl.components.rewards.isolation import EDITED
from pawl.components.rewards.reasoning import MARKERS, answer_part, open_reasoning
from pawl.components.rewards.weighted_sum import start_reward

_BRACKETED = re.compile(r"[<\[].+[>\]]")


def policy_tokenizer(recipe: Recipe) -> Any:
    """Load the tokenizer of the recipe's model, without its weights."""
    model = recipe.model
    name, revision = (model.tokenizer, None) if model.tokenizer else (model.name, model.revision)
    key = "model.tokenizer" if model.tokenizer else "model.name"
    return load_tokenizer(find_files(name, revision, key, with_weights=False), model)


class AttemptReader:
    """A decoder of completions. It needs the policy's tokenizer, since special tokens may mark the reasoning."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        special = {id: token.content for id, token in added.items() if token.special}
        self._hidden_markers = {id for id, text in special.items() if text in MARKERS}
        self._special = re.compile("|".join(map(re.escape, sorted(special.values(), key=len, reverse=True))) or "(?!)")
        bracketed = {id for id, token in added.items() if _BRACKETED.fullmatch(token.content)}
        self._turn_markers = {id for id in bracketed | special.keys() if added[id].content not in MARKERS}

    def of_sample(self, prompt: Prompt, sample: Sample) -> Attempt:
        """Return the attempt for a sample. For an episode, the completion is the last turn."""
        start, end = (true_spans(sample.loss_mask) or [[0, 0]])[-1]
        ids, versions = sample.token_ids[start:end].tolist(), sample.columns.get(WEIGHT_VERSION)
        raw, prefix = self._tokenizer.decode(ids), self._open_reasoning(sample.token_ids[:start].tolist())
        answer = answer_part(sample.completion if self._hidden_markers.isdisjoint(ids) else raw, prefix)
        first_turn = len(prompt.initial_messages or ())
        return Attempt(
            prompt.text,
            sample.completion,
            prompt.row,
            prompt.source,
            raw_completion=raw,
            completion_ids=sample.token_ids[sample.loss_mask].tolist(),
            finish_reason=sample.finish_reason,
            turns=sample.episode.messages[first_turn:] if sample.episode else [],
            policy_version=0 if versions is None else int(versions[end - 1]),
            decoded_answer=self._special.sub("", answer),
        )

    def of_text(self, attempt: Attempt, prompt_ids: Sequence[int]) -> Attempt:
        """Complete an attempt as if its text, which may spell out special tokens, had been sampled."""
        text = attempt.completion
        return replace(
            attempt,
            completion=self._special.sub("", text),
            raw_completion=text,
            completion_ids=attempt.completion_ids or self._tokenizer.encode(text, add_special_tokens=False),
            decoded_answer=self._special.sub("", answer_part(text, self._open_reasoning(prompt_ids))),
        )

    def _open_reasoning(self, prompt_ids: Sequence[int]) -> str:
        start = len(prompt_ids)
        while start and prompt_ids[start - 1] not in self._turn_markers:
            start -= 1
        return open_reasoning(self._tokenizer.decode(prompt_ids[start:]))


class Grader(ExitStack):
    """A recipe's rewards, each running in a process until the grader is closed. It is not thread-safe."""

    def __init__(self, recipe: Recipe, tokenizer: Any = None) -> None:
        """`tokenizer` is the policy's. Without it, `annotate` loads it."""
        super().__init__()
        self._recipe, self._tokenizer = recipe, tokenizer
        self._settings = environments(recipe)
        self._is_mixed = any(x != next(iter(self._settings.values())) for x in self._settings.values())
        with ExitStack() as stack:
            self._running = [stack.enter_context(closing(start_reward(recipe, x))) for x in distinct_graders(recipe)]
            self.push(stack.pop_all())
        self.code_digest = combined_code(recipe, [reward.code_digest for reward in self._running])

    def grade(self, attempts: Sequence[Attempt]) -> list[Grade]:
        """Return exactly one grade for each attempt, in order, whatever the rewards do."""
        self._require_known({attempt.source for attempt in attempts})
        grades: dict[int, Grade] = {}
        for reward in self._running:
            indices = [index for index, x in enumerate(attempts) if self._settings[x.source] == reward.settings]
            grades.update(zip(indices, reward.grade([attempts[index] for index in indices]), strict=True))
        return [self._named(grades[index], attempt.source) for index, attempt in enumerate(attempts)]

    def annotate(self, groups: Sequence[Group]) -> dict[str, Annotation]:
        """Return each sample's grade by its id. An episode keeps its grade if it failed, or if it gives the reward."""
        self._require_known({group.prompt.source for group in groups})
        attempts = {
            sample.id: self._reader.of_sample(group.prompt, sample)
            for group in groups
            for sample in group.samples
            if not sample.grade.error and not isinstance(self._settings[group.prompt.source], MultiTurnSettings)
        }
        grades = dict(zip(attempts, self.grade(list(attempts.values())), strict=True))
        notes: dict[str, Annotation] = {}
        for group in groups:
            source = group.prompt.source
            group_grades = [grades.get(sample.id) or self._named(sample.grade, source) for sample in group.samples]
            notes |= settle_group(group, group_grades, self._settings[source].on_error)
        return notes

    def bindings(self, source: str) -> list[Binding]:
        """Return how the user's functions that grade a dataset are called. A built-in reward has none."""
        return [binding for x in self._running if x.settings == self._settings[source] for binding in x.bindings]

    def require_code(self, digest: str | None) -> None:
        if digest != self.code_digest:
            self.close()
            raise PawlError(EDITED)

    @cached_property
    def _reader(self) -> "AttemptReader":
        return AttemptReader(policy_tokenizer(self._recipe) if self._tokenizer is None else self._tokenizer)

    def _require_known(self, sources: set[str]) -> None:
        if unknown := sources - set(self._settings):
            raise PawlError(f"These samples are from data.{min(unknown)}, which the recipe no longer has.")

    def _named(self, grade: Grade, source: str) -> Grade:
        """Make a plain reward a named component in a mixture, or an algorithm that reads components would lose it."""
        if self._is_mixed and not grade.components and grade.is_graded:
            return replace(grade, components={environment_name(self._settings[source]): grade.reward})
        return grade
