"""One loaded checkpoint, which serves all of a recipe's teachers that have the same weights."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.distributed as dist

from pawl.components.config.algorithms import OfflineTeacherSettings
from pawl.components.config.images import ImageSettings
from pawl.components.config.schema import Recipe
from pawl.components.core.files import arrays_digest, digest_of
from pawl.components.core.hardware import choose_dtype
from pawl.components.distillation.cache import AnswerCache
from pawl.components.distillation.frozen_model import Answer, FrozenModel, Question
from pawl.components.distillation.inputs import TeacherInfo, as_model
from pawl.components.distillation.teacher import Teacher, question_of
from pawl.components.distillation.teacher_head import FrozenHead
from pawl.components.images.inputs import ImageInputs
from pawl.components.images.store import ImageStore
from pawl.components.kernels.parallel_groups import largest
from pawl.components.models.files import ModelInfo, open_format
from pawl.components.records import Annotation, Group, Sample, samples_of


class TeacherHost:
    """A teacher model and its cache, sharded over the default process group if the recipe asks for that.

    `counts` has the numbers of tokens that were `computed` and that were found `cached`.
    """

    def __init__(
        self,
        recipe: Recipe,
        student: ModelInfo,
        teachers: Sequence[TeacherInfo],
        cache: Path | None,
        index: int,
        device: torch.device,
        images: ImageStore | None = None,
        copies: int = 1,
    ) -> None:
        self._recipe, self._student, self._infos, self._device = recipe, student, teachers, device
        self._info, self._settings = teachers[index], as_model(recipe, index)
        self._teachers = [Teacher(recipe, n, student, x) for n, x in enumerate(teachers) if x.host == index]
        image_format = open_format(self._settings, self._info.model.files.local_folder())
        limits = recipe.data.images or ImageSettings()
        self._image_inputs = ImageInputs(image_format, limits, images or ImageStore()) if image_format else None
        self._cache, self.counts = None, Counter[str]()
        if isinstance(recipe.algorithm, OfflineTeacherSettings) and cache:
            self._cache = AnswerCache(cache, recipe.algorithm.cache_gb * 1e9, copies)
        self._is_sharded = recipe.teachers[index].shard and dist.is_initialized()
        self._model: FrozenModel | None = None
        if self._cache is None or self._is_sharded:  # With a warm cache, the model may never be needed.
            self._loaded()

    def any_rank_has_work(self, work: bool) -> bool:
        """Return whether any rank has work. All ranks of a sharded model must call `annotate` while one does."""
        ranks = dist.group.WORLD if self._is_sharded else None
        return bool(largest(torch.tensor(int(work), device=self._device), ranks))

    def head(self, is_wanted: bool = True) -> FrozenHead | None:
        """Return the output layer if `is_wanted`. Every rank of a sharded model must call this, to gather the layer."""
        head = self._loaded().head() if is_wanted or self._is_sharded else None
        return head if is_wanted else None

    def sleep(self) -> None:
        if self._model:
            self._model.sleep()

    def wake(self) -> None:
        if self._model:
            self._model.wake()

    def annotate(self, groups: Sequence[Group], held_out: bool = False) -> dict[str, Annotation]:
        """Return the teacher outputs for every sample. A sample of another host's teacher gets an empty annotation."""
        question = question_of(self._recipe, self._student, self._infos, held_out)
        notes = {sample.id: Annotation() for sample in samples_of(groups)}
        for teacher in self._teachers:
            for id, note in teacher.annotate(groups, question, self._ask).items():
                columns = {**notes[id].columns, **note.columns}
                outputs = {**notes[id].teacher_outputs, **note.teacher_outputs}
                notes[id] = Annotation(columns, teacher_outputs=outputs)
        return notes

    def _loaded(self) -> FrozenModel:
        if self._model is None:
            self._model = FrozenModel(
                self._info.model.files, self._settings, self._device, self._image_inputs, self._is_sharded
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
        """Return a passage's cache key. It depends on the student only through the tokens, so runs share entries."""
        tokens = arrays_digest({"ids": passage.token_ids.astype("int64"), "mask": passage.loss_mask})
        images = (passage.media, self._image_inputs.format.digest) if self._image_inputs else None
        arithmetic = self._device.type, str(choose_dtype(self._settings.precision, self._device))
        return digest_of(self._info.digest, arithmetic, question, tokens, images)
