"""One of a recipe's teachers: which samples it scores, what it reads of them, and how its outputs are stored."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from pawl.components.chat.rendering import Renderer
from pawl.components.config.algorithms import OfflineTeacherSettings
from pawl.components.config.derived import environments, teachers_of
from pawl.components.config.episodes import GymSettings
from pawl.components.config.schema import Recipe
from pawl.components.config.teachers import TopKSettings
from pawl.components.core.files import digest_of
from pawl.components.distillation.alignment import chunk_numbers
from pawl.components.distillation.frozen_model import FEATURES, LOGPROBS, Answer, Question, TopK
from pawl.components.distillation.inputs import TeacherInfo, as_model
from pawl.components.distillation.teacher_head import teacher_output_names
from pawl.components.distillation.translation import Translation, Translator
from pawl.components.distillation.vocabulary import Vocabulary
from pawl.components.models.files import ModelInfo, load_tokenizer
from pawl.components.records import TEACHER_CHUNKS, TEACHER_LOGPROBS, Annotation, Group, Prompt, Sample
from pawl.components.rows.columns import Columns
from pawl.components.rows.episodes import gym_agent_name
from pawl.components.rows.messages import Conversation
from pawl.components.rows.shapes import framed, read_demonstration, read_prompt

QueryTeacher = Callable[[Sequence[Sample], Question], Mapping[str, Answer]]  # By the passages' ids.


def question_of(recipe: Recipe, student: ModelInfo, teachers: Sequence[TeacherInfo], held_out: bool) -> Question:
    """Return what the teachers must compute. Their logprobs are at the sampling temperature, as the student's are."""
    if recipe.algorithm.spec.needs_teacher_heads:
        return Question(features=True)
    if recipe.on_policy and held_out:
        return Question(recipe.validation.temperature or 1.0)
    question = Question(recipe.rollout.temperature if recipe.on_policy else 1.0)
    if not isinstance(settings := getattr(recipe.algorithm, "divergence", None), TopKSettings):
        return question
    below = min(student.vocab_size, student.tokenizer_size, *(teacher.model.vocab_size for teacher in teachers))
    return replace(question, top_k=TopK(min(settings.top_k, below), settings.temperature, below))


def question_key(recipe: Recipe, student: ModelInfo, teachers: Sequence[TeacherInfo], held_out: bool) -> str:
    """Return a hash of all the settings that decide the teachers' outputs for given samples."""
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
        # An advantage must not compare the logprobs of two different texts, so only X-Token may keep inexact chunks.
        self._exact_only = getattr(recipe.algorithm, "exact_chunks_only", True)
        if info.reading is not None:
            settings = as_model(recipe, index)
            ours = Vocabulary(load_tokenizer(student.tokenizer_files, recipe.model), recipe.model.name)
            theirs = Vocabulary(load_tokenizer(info.model.tokenizer_files, settings), settings.name)
            renderer = Renderer(theirs.tokenizer, settings.chat_template_kwargs)
            stops = {*student.stop_token_ids, *recipe.rollout.stop_token_ids} & ours.special
            like_nemo = getattr(recipe.algorithm, "alignment", None) == "nemo"
            self._translator = Translator(ours, stops, theirs, renderer, info.model, like_nemo)

    def annotate(self, groups: Sequence[Group], question: Question, ask: QueryTeacher) -> dict[str, Annotation]:
        """Return the outputs for this teacher's samples. `ask` is called exactly once, even if there are none."""
        taught = [group for group in groups if self._teaches(group.prompt)]
        read = [(sample, self._read(group.prompt, sample)) for group in taught for sample in group.samples]
        answers = ask([passage for _, translation in read for passage in translation.passages], question)
        return {sample.id: self._note(sample, translation, answers) for sample, translation in read}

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
        """Return the conversation before each trained turn. An episode has none: only its tokens are exact."""
        source, algorithm = self._sources[prompt.source], self._recipe.algorithm
        if not isinstance(algorithm, OfflineTeacherSettings):
            if prompt.initial_messages is not None:
                return []
            is_problem = self._environments[prompt.source].spec.reads_answer
            return [framed(read_prompt(prompt.row, Columns.of(source), needs_answer=is_problem), source)]
        whole = framed(read_demonstration(prompt.row, Columns.of(source)), source)
        turns = whole.answers()[-1:] if algorithm.turns == "last" else whole.answers()
        return [whole.before(turn) for turn in turns]

    def _note(self, sample: Sample, translation: Translation, by_passage: Mapping[str, Answer]) -> Annotation:
        answers = [by_passage[passage.id] for passage in translation.passages]
        arrays = {name: np.concatenate([x[name] for x in answers]) for name in (answers[0] if answers else ())}
        targets = np.concatenate([np.zeros(0, np.int32), *(x.token_ids[x.loss_mask] for x in translation.passages)])
        if self._translator:
            ours, theirs = chunk_numbers(translation.chunks, (sample.num_trained, len(targets)), self._exact_only)
        else:  # With one tokenizer, each token is a chunk.
            ours, theirs = np.arange(sample.num_trained, dtype=np.int32), np.arange(len(targets), dtype=np.int32)
        if self._recipe.algorithm.spec.needs_teacher_heads:
            names, features = teacher_output_names(self._index), arrays.get(FEATURES, np.zeros((0, 0), np.float32))
            teacher_outputs = {names.chunks: theirs, names.targets: targets, names.features: features}
            return Annotation({names.student_chunks: sample.spread(ours)}, teacher_outputs=teacher_outputs)
        logprobs, is_scored = arrays.pop(LOGPROBS, np.zeros(0)), ours >= 0
        of_chunks = np.bincount(theirs[theirs >= 0], logprobs[theirs >= 0]) / np.bincount(ours[is_scored])
        per_token = np.zeros(len(ours))
        per_token[is_scored] = of_chunks[ours[is_scored]]
        columns = {TEACHER_LOGPROBS: sample.spread(per_token), TEACHER_CHUNKS: sample.spread(ours)}
        return Annotation(columns, teacher_outputs=arrays)
