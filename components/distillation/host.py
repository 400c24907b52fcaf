"""One copy of a checkpoint, which answers for all of a recipe's teachers that have its weights."""

from collections import Counter
from collections.abc import Sequence

import torch
import torch.distributed as dist

from pawl.components.algorithm_inputs import AlgorithmInputs
from pawl.components.distillation.cache import AnswerCache
from pawl.components.distillation.frozen_model import Answer, FrozenModel, Question
from pawl.components.distillation.inputs import as_model
from pawl.components.distillation.lent import FrozenHead
from pawl.components.distillation.teacher import Teacher, question_of
from pawl.components.images.sight import Sight, open_format
from pawl.components.images.store import ImageStore
from pawl.components.models.division import largest
from pawl.components.models.files import ModelInfo
from pawl.components.models.hardware import choose_dtype
from pawl.components.recipe.algorithms import TaughtOfflineSettings
from pawl.components.recipe.images import ImageSettings
from pawl.components.recipe.schema import Recipe
from pawl.components.records import Annotation, Group, Sample, samples_of
from pawl.components.storage.files import arrays_digest, digest_of


class TeacherHost:
    """It joins the default process group, if there is one. `counts` has the tokens that it computed or found cached."""

    def __init__(
        self,
        recipe: Recipe,
        student: ModelInfo,
        inputs: AlgorithmInputs,
        index: int,
        device: torch.device,
        images: ImageStore | None = None,
        copies: int = 1,
    ) -> None:
        self._recipe, self._student, self._infos, self._device = recipe, student, inputs.teachers, device
        self._info, self._settings = inputs.teachers[index], as_model(recipe, index)
        self._teachers = [Teacher(recipe, n, student, x) for n, x in enumerate(inputs.teachers) if x.host == index]
        image_format = open_format(self._settings, self._info.model.files.local_folder())
        limits = recipe.data.images or ImageSettings()
        self._sight = Sight(image_format, limits, images or ImageStore()) if image_format else None
        self._cache, self.counts = None, Counter[str]()
        if isinstance(recipe.algorithm, TaughtOfflineSettings) and inputs.teacher_cache:
            self._cache = AnswerCache(inputs.teacher_cache, recipe.algorithm.cache_gb * 1e9, copies)
        self._is_sharded = recipe.teachers[index].shard and dist.is_initialized()
        self._model: FrozenModel | None = None
        if self._cache is None or self._is_sharded:  # Otherwise it may never be needed.
            self._loaded()

    def anyone_has(self, work: bool) -> bool:
        """The ranks of a sharded model must all call `annotate` for as long as one has to."""
        ranks = dist.group.WORLD if self._is_sharded else None
        return bool(largest(torch.tensor(int(work), device=self._device), ranks))

    def head(self, is_wanted: bool = True) -> FrozenHead | None:
        head = self._loaded().head() if is_wanted or self._is_sharded else None
        return head if is_wanted else None

    def sleep(self) -> None:
        if self._model:
            self._model.sleep()

    def wake(self) -> None:
        if self._model:
            self._model.wake()

    def annotate(self, groups: Sequence[Group], held_out: bool = False) -> dict[str, Annotation]:
        """For every sample. Those of other teachers get an empty one."""
        question = question_of(self._recipe, self._student, self._infos, held_out)
        notes = {sample.id: Annotation() for sample in samples_of(groups)}
        for teacher in self._teachers:
            for id, note in teacher.annotate(groups, question, self._ask).items():
                notes[id] = Annotation(
                    {**notes[id].columns, **note.columns}, teaching={**notes[id].teaching, **note.teaching}
                )
        return notes

    def _loaded(self) -> FrozenModel:
        if self._model is None:
            self._model = FrozenModel(
                self._info.model.files, self._settings, self._device, self._sight, self._is_sharded
            )
        return self._model

    def _ask(self, passages: Sequence[Sample], question: Question) -> dict[str, Answer]:
        cache, train = self._cache, self._recipe.train
        keys = {passage.id: self._key(passage, question) for passage in passages} if cache else {}
        answers = {id: found for id, key in keys.items() if cache and (found := cache.get(key)) is not None}
        missing = [passage for passage in passages if passage.id not in answers]
        self.counts["cached"] += sum(passage.num_trained for passage in passages if passage.id in answers)
        self.counts["computed"] += sum(passage.num_trained for passage in missing)
        # On a CPU a run repeats bit for bit, so an answer must not depend on which others the cache lacked.
        budget = None if cache and self._device.type == "cpu" else train.logprob_tokens or train.microbatch_tokens
        for passage, answer in self._loaded().answers(missing, question, budget) if missing or self._is_sharded else ():
            answers[passage.id] = answer
            if cache:
                cache.put(keys[passage.id], answer)
        return answers

    def _key(self, passage: Sample, question: Question) -> str:
        """Nothing of the student is in it, besides the tokens."""
        tokens = arrays_digest({"ids": passage.token_ids.astype("int64"), "mask": passage.loss_mask})
        images = (passage.media, self._sight.format.digest) if self._sight else None
        arithmetic = self._device.type, str(choose_dtype(self._settings.precision, self._device))
        return digest_of(self._info.digest, arithmetic, question, tokens, images)
