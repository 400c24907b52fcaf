"""A model that only answers questions about given tokens, whole on its device or sharded over a team."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from pawl.components.backends import policy_kind
from pawl.components.distillation.lent import FrozenHead, to_stored
from pawl.components.errors import InputError
from pawl.components.images.sight import Sight
from pawl.components.losses.top_k import LEAST_LOGPROB, TOP_IDS, TOP_LOGPROBS, with_remainder
from pawl.components.models.files import ModelFiles
from pawl.components.models.hardware import choose_dtype, release_cached_memory
from pawl.components.models.token_outputs import predicting_rows, token_outputs
from pawl.components.packing.microbatches import Packing, model_input
from pawl.components.packing.plan import pack_samples
from pawl.components.recipe.parallelism import TorchSettings
from pawl.components.recipe.schema import ModelSettings
from pawl.components.records import Sample, Sampling
from pawl.components.trainers.base import FILLER
from pawl.components.trainers.team import Team

LOGPROBS, FEATURES = "logprobs", "features"
Answer = dict[str, np.ndarray]  # A row for each trained token.


@dataclass(frozen=True)
class TopK:
    count: int
    temperature: float
    below: int  # The ids from here on are padding, or unknown to the student. They count among the rest.


@dataclass(frozen=True)
class Question:
    """The tokens' logprobs at a temperature, with or without the top k. Or else only the last hidden states."""

    temperature: float = 1.0
    top_k: TopK | None = None
    features: bool = False


class _TopKFinder:
    widest_row = 0

    def __init__(self, wanted: TopK, tokens: int) -> None:
        self._wanted, self.terms, self.may_begin = wanted, 2 * wanted.count + 1, np.ones(tokens, dtype=bool)

    def __call__(self, logits: Tensor, tokens: slice) -> Tensor:
        logprobs = (logits / self._wanted.temperature).log_softmax(-1)
        ids = logprobs[:, : self._wanted.below].topk(self._wanted.count).indices
        return torch.cat([ids.double(), with_remainder(logprobs, ids).clamp(min=LEAST_LOGPROB).double()], 1)


class FrozenModel:
    def __init__(
        self, files: ModelFiles, settings: ModelSettings, device: torch.device, sight: Sight | None, is_sharded: bool
    ) -> None:
        """If it `is_sharded`, that is over the default process group, whose ranks then make the same calls."""
        self._name, self._dtype, self._team = files.name, choose_dtype(settings.precision, device), Team()
        if is_sharded:
            from pawl.components.trainers.sharding.team import ShardedTeam
            from pawl.components.trainers.torch_building import Blueprint, load_model

            self._team = ShardedTeam(TorchSettings(), device, self._dtype)
            blueprint = Blueprint(policy_kind(files), files, settings, TorchSettings(), device, sight)
            self._model, _ = load_model(blueprint, self._team)
        else:
            self._model = policy_kind(files).load(files.local_folder(), self._dtype, device, settings.trust_remote_code)
            self._model.sight = sight

    def answers(
        self, passages: Sequence[Sample], question: Question, budget: int | None
    ) -> Iterator[tuple[Sample, Answer]]:
        """`budget` is a microbatch's tokens. With None each passage goes alone, so no other changes its rounding."""
        model = self._model
        packing = Packing(budget or 1, model.slow_reason is None, keys=model.keys)
        microbatches = pack_samples(passages, packing) if budget and passages else [[x] for x in passages]
        for samples in self._team.rounds(model, microbatches):
            with torch.no_grad(), torch.autocast(model.device.type, torch.bfloat16, self._dtype == torch.bfloat16):
                arrays = model(lambda samples=samples: self._answer(samples or [FILLER], question))
            model.release_images()
            ends = np.cumsum([sample.num_trained for sample in samples], dtype=int).tolist()
            for sample, end in zip(samples, ends, strict=True):
                yield sample, {name: x[end - sample.num_trained : end].copy() for name, x in arrays.items()}
        if model.sight:
            model.sight.forget()

    def head(self) -> FrozenHead:
        """A copy on the host."""
        from pawl.components.models.shards import gathered  # The driver imports this module, and needs no DTensor.

        if reason := self._model.slow_reason:
            raise InputError(f"{self._name} cannot teach by xtoken, because {reason}. Type opd takes any teacher.")
        layer = self._model.module.get_output_embeddings()
        weight, bias = (x if x is None else gathered(x, self._dtype).detach().cpu() for x in (layer.weight, layer.bias))
        assert weight is not None
        return FrozenHead(weight, bias, *self._model.logit_scale_and_cap)

    def sleep(self) -> None:
        self._model.to("cpu")
        release_cached_memory(self._model.device)

    def wake(self) -> None:
        self._model.to(self._model.device)

    def _answer(self, samples: Sequence[Sample], question: Question) -> Answer:
        model = self._model
        # A student with more padding than the teacher may sample from it.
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
