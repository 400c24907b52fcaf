"""One of a recipe's teachers: which samples are its own, what it is asked about them, and what they keep of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from pawl.components.data.columns import Columns
from pawl.components.data.messages import Conversation
from pawl.components.data.rendering import Renderer
from pawl.components.data.shapes import framed, read_demonstration, read_prompt
from pawl.components.distillation.alignment import Chunk, chunk_numbers
from pawl.components.distillation.frozen_model import FEATURES, LOGPROBS, Answer, Question, TopK
from pawl.components.distillation.inputs import TeacherInfo, as_model
from pawl.components.distillation.lent import teaching_names
from pawl.components.distillation.translation import Translation, Translator
from pawl.components.distillation.vocabulary import Vocabulary
from pawl.components.episodes.rows import gym_agent_name
from pawl.components.models.files import ModelInfo, load_tokenizer
from pawl.components.recipe.algorithms import TaughtOfflineSettings, XTokenSettings
from pawl.components.recipe.data_rules import environments
from pawl.components.recipe.episodes import GymSettings
from pawl.components.recipe.schema import Recipe
from pawl.components.recipe.teacher_rules import teachers_of
from pawl.components.recipe.teachers import TopKSettings
from pawl.components.records import TEACHER_CHUNKS, TEACHER_LOGPROBS, Annotation, Group, Prompt, Sample
from pawl.components.storage.files import digest_of

Ask = Callable[[Sequence[Sample], Question], Mapping[str, Answer]]  # By the passages' ids.


def question_of(recipe: Recipe, student: ModelInfo, teachers: Sequence[TeacherInfo], held_out: bool) -> Question:
    """Logprobs are at the temperature that the samples were drawn at, as the student's are."""
    if isinstance(recipe.algorithm, XTokenSettings):
        return Question(features=True)
    if recipe.on_policy and held_out:
        return Question(recipe.validation.temperature or 1.0)
    question = Question(recipe.rollout.temperature if recipe.on_policy else 1.0)
    if not isinstance(settings := getattr(recipe.algorithm, "divergence", None), TopKSettings):
        return question
    below = min(student.vocab_size, student.tokenizer_size, *(teacher.model.vocab_size for teacher in teachers))
    return replace(question, top_k=TopK(min(settings.top_k, below), settings.temperature, below))


def question_key(recipe: Recipe, student: ModelInfo, teachers: Sequence[TeacherInfo], held_out: bool) -> str:
    """A hash of all that decides the teachers' notes on given samples."""
    asked = question_of(recipe, student, teachers, held_out)
    who = [
        (info.digest, info.reading, as_model(recipe, index).precision, x.datasets, x.agents)
        for index, (info, x) in enumerate(zip(teachers, recipe.teachers, strict=True))
    ]
    return digest_of(asked, who, [getattr(recipe.algorithm, name, None) for name in ("alignment", "exact_chunks_only")])


class Teacher:
    def __init__(self, recipe: Recipe, index: int, student: ModelInfo, info: TeacherInfo) -> None:
        self._recipe, self._index, self._translator = recipe, index, None
        self._sources, self._environments = recipe.data.sources(), environments(recipe)
        self._xtoken = recipe.algorithm if isinstance(recipe.algorithm, XTokenSettings) else None
        if info.reading is not None:
            settings = as_model(recipe, index)
            own = Vocabulary(load_tokenizer(student.tokenizer_files, recipe.model), recipe.model.name)
            theirs = Vocabulary(load_tokenizer(info.model.tokenizer_files, settings), settings.name)
            renderer = Renderer(theirs.tokenizer, settings.chat_template_kwargs)
            stops = {*student.stop_token_ids, *recipe.rollout.stop_token_ids} & own.special
            like_nemo = self._xtoken is not None and self._xtoken.alignment == "nemo"
            self._translator = Translator(own, stops, theirs, renderer, info.model, like_nemo)

    def annotate(self, groups: Sequence[Group], question: Question, ask: Ask) -> dict[str, Annotation]:
        """For the samples of those groups that are its own. It asks once, even if there are none."""
        read = [
            (x, self._read(group.prompt, x)) for group in groups if self._teaches(group.prompt) for x in group.samples
        ]
        answers = ask([passage for _, translation in read for passage in translation.passages], question)
        return {
            x.id: self._note(x, translation, [answers[p.id] for p in translation.passages]) for x, translation in read
        }

    def _teaches(self, prompt: Prompt) -> bool:
        environment = self._environments[prompt.source]
        agent = gym_agent_name(prompt.row, environment) if isinstance(environment, GymSettings) else ""
        return self._index in teachers_of(self._recipe, prompt.source, agent)

    def _read(self, prompt: Prompt, sample: Sample) -> Translation:
        if self._translator:
            return self._translator.translate(sample, self._histories(prompt))
        contexts = (context for context in sample.contexts() if context.num_trained)
        passages = [replace(context, id=f"{sample.id}.{number}") for number, context in enumerate(contexts)]
        return Translation(passages, [])

    def _histories(self, prompt: Prompt) -> list[Conversation]:
        """What leads up to each trained turn. Of an episode, only the student's text says that exactly."""
        source, algorithm = self._sources[prompt.source], self._recipe.algorithm
        if not isinstance(algorithm, TaughtOfflineSettings):
            return [] if prompt.opening is not None else [framed(read_prompt(prompt.row, Columns.of(source)), source)]
        whole = framed(read_demonstration(prompt.row, Columns.of(source)), source)
        turns = whole.answers()[-1:] if algorithm.turns == "last" else whole.answers()
        return [whole._replace(messages=whole.messages[:turn]) for turn in turns]

    def _note(self, sample: Sample, translation: Translation, answers: Sequence[Answer]) -> Annotation:
        arrays = {name: np.concatenate([x[name] for x in answers]) for name in (answers[0] if answers else ())}
        targets = np.concatenate([np.zeros(0, np.int32), *(x.token_ids[x.loss_mask] for x in translation.passages)])
        own, theirs = self._chunks(translation.chunks, sample.num_trained, len(targets))
        if self._xtoken:
            names, features = teaching_names(self._index), arrays.get(FEATURES, np.zeros((0, 0), np.float32))
            teaching = {names.chunks: theirs, names.targets: targets, names.features: features}
            return Annotation({names.student_chunks: sample.spread(own)}, teaching=teaching)
        logprobs, is_taught = arrays.pop(LOGPROBS, np.zeros(0)), own >= 0
        of_chunks = np.bincount(theirs[theirs >= 0], logprobs[theirs >= 0]) / np.bincount(own[is_taught])
        shares = np.zeros(len(own))
        shares[is_taught] = of_chunks[own[is_taught]]
        return Annotation(
            {TEACHER_LOGPROBS: sample.spread(shares), TEACHER_CHUNKS: sample.spread(own)}, teaching=arrays
        )

    def _chunks(self, chunks: Sequence[Chunk], own: int, theirs: int) -> tuple[np.ndarray, np.ndarray]:
        if self._translator is None:
            return np.arange(own, dtype=np.int32), np.arange(theirs, dtype=np.int32)
        # The logprobs of two different texts must not make an advantage.
        return chunk_numbers(chunks, (own, theirs), self._xtoken is None or self._xtoken.exact_chunks_only)
