"""A teacher's model, which only runs forward passes. It is whole on one device, or sharded over several ranks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from pawl.components.config.model import ModelSettings
from pawl.components.config.parallelism import TorchSettings
from pawl.components.core.hardware import choose_dtype, release_cached_memory
from pawl.components.distillation.teacher_head import FrozenHead, to_stored
from pawl.components.errors import InputError
from pawl.components.images.inputs import ImageInputs
from pawl.components.losses.top_k import LEAST_LOGPROB, TOP_IDS, TOP_LOGPROBS, with_remainder
from pawl.components.models.files import ModelFiles, policy_class
from pawl.components.models.offload import CpuOffloader
from pawl.components.models.token_outputs import predicting_rows, token_outputs
from pawl.components.packing.microbatches import Packing, model_input, pack_samples
from pawl.components.records import Sample, Sampling
from pawl.components.trainers.base import FILLER
from pawl.components.trainers.rank_group import RankGroup

LOGPROBS, FEATURES = "logprobs", "features"
Answer = dict[str, np.ndarray]  # A row for each trained token.


@dataclass(frozen=True)
class TopK:
    count: int
    temperature: float
    below: int  # The ids from here on are padding, or unknown to the student. They count among the rest.

    def hash_fields(self) -> dict[str, object]:
        return {"count": self.count, "temperature": self.temperature, "below": self.below}


@dataclass(frozen=True)
class Question:
    """What to compute for each trained token: its logprob and optionally the top k, or else only its hidden state."""

    temperature: float = 1.0
    top_k: TopK | None = None
    features: bool = False

    def hash_fields(self) -> dict[str, object]:
        return {"temperature": self.temperature, "top_k": self.top_k, "features": self.features}


class _TopKFinder:
    """The `LogitReader` whose terms are the top k ids, their logprobs, and the logprob of all other tokens."""

    widest_row = 0

    def __init__(self, wanted: TopK, tokens: int) -> None:
        self._wanted, self.terms, self.may_begin = wanted, 2 * wanted.count + 1, np.ones(tokens, dtype=bool)

    def __call__(self, logits: Tensor, tokens: slice) -> Tensor:
        logprobs = (logits / self._wanted.temperature).log_softmax(-1)
        ids = logprobs[:, : self._wanted.below].topk(self._wanted.count).indices
        return torch.cat([ids.double(), with_remainder(logprobs, ids).clamp(min=LEAST_LOGPROB).double()], 1)


class FrozenModel:
    def __init__(
        self,
        files: ModelFiles,
        settings: ModelSettings,
        device: torch.device,
        image_inputs: ImageInputs | None,
        is_sharded: bool,
    ) -> None:
        """With `is_sharded`, shard over the default process group, whose ranks must then all make the same calls."""
        self._name, self._dtype, self._rank_group = files.name, choose_dtype(settings.precision, device), RankGroup()
        if is_sharded:
            from pawl.components.trainers.sharding.rank_group import ShardedRankGroup
            from pawl.components.trainers.torch_building import ModelSpec, load_model

            self._rank_group = ShardedRankGroup(TorchSettings(), device, self._dtype)
            spec = ModelSpec(policy_class(files), files, settings, TorchSettings(), device, self._dtype, image_inputs)
            self._model, _, _ = load_model(spec, self._rank_group, is_frozen=True)
        else:
            folder = files.local_folder()
            self._model = policy_class(files).load(folder, self._dtype, device, settings.trust_remote_code)
            self._model.image_inputs = image_inputs
            self._model.tune_passes()
        self._offloader = CpuOffloader(device)

    def answers(
        self, passages: Sequence[Sample], question: Question, budget: int | None
    ) -> Iterator[tuple[Sample, Answer]]:
        """Yield each passage with its outputs, computed in microbatches of `budget` tokens.

        With no budget each passage is computed alone, so that no other passage can change its rounding.
        """
        model = self._model
        packing = Packing(budget or 1, model.slow_reason is None, keys=model.keys)
        microbatches = pack_samples(passages, packing) if budget and passages else [[x] for x in passages]
        for samples in self._rank_group.rounds(model, microbatches):
            with torch.no_grad():
                arrays = model(lambda samples=samples: self._answer(samples or [FILLER], question))
            model.release_images()
            ends = np.cumsum([sample.num_trained for sample in samples], dtype=int).tolist()
            for sample, end in zip(samples, ends, strict=True):
                yield sample, {name: x[end - sample.num_trained : end].copy() for name, x in arrays.items()}
        if model.image_inputs:
            model.image_inputs.forget()

    def head(self) -> FrozenHead:
        """Return a copy of the output layer, in host memory."""
        from pawl.components.models.shards import gathered  # The driver imports this module, and needs no DTensor.

        if reason := self._model.slow_reason:
            raise InputError(f"{self._name} cannot teach by xtoken, because {reason}. Type opd takes any teacher.")
        layer = self._model.module.get_output_embeddings()
        weight, bias = (
            x if x is None else gathered(x, self._dtype).to("cpu", copy=True) for x in (layer.weight, layer.bias)
        )
        assert weight is not None
        return FrozenHead(weight, bias, *self._model.logit_scale_and_cap)

    def sleep(self) -> None:
        from pawl.components.models.shards import on_device

        self._offloader.offload(on_device(self._model.parameters()), are_frozen=True)
        release_cached_memory(self._model.device)

    def wake(self) -> None:
        self._offloader.restore()

    def _answer(self, samples: Sequence[Sample], question: Question) -> Answer:
        model = self._model
        # A student whose vocabulary has more padding than the teacher's may sample an id that the teacher lacks.
        samples = [replace(x, token_ids=np.where(x.token_ids < model.vocab_size, x.token_ids, 0)) for x in samples]
        features, paths = model.features([model_input(sample, model.keys) for sample in samples])
        if question.features:
            return {FEATURES: to_stored(features[model.indices(predicting_rows(paths, samples))].to(self._dtype))}
        top_k = question.top_k
        finder = _TopKFinder(top_k, sum(sample.num_trained for sample in samples)) if top_k else None
        outputs = token_outputs(model, features, paths, samples, Sampling(question.temperature), ["logprobs"], finder)
        answer = {LOGPROBS: outputs["logprobs"].clamp(min=LEAST_LOGPROB).cpu().numpy()}
        if top_k:
            ids, logprobs = np.hsplit(outputs["terms"].cpu().numpy(), [top_k.count])
            answer |= {TOP_IDS: ids.astype(np.int32), TOP_LOGPROBS: logprobs.astype(np.float32)}
        return answer
