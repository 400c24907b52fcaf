"""The PyTorch trainer: float32 master weights on every rank, with gradients summed across ranks."""

import copy
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from pawl.components.errors import DamagedError
from pawl.components.losses.base import Loss, LossBatch, Totals
from pawl.components.losses.tally import Tally
from pawl.components.models.hardware import release_cached_memory
from pawl.components.models.language_model import LanguageModel
from pawl.components.models.opening import Opening
from pawl.components.models.token_outputs import token_outputs
from pawl.components.packing.microbatches import shared_opening
from pawl.components.recipe.schema import TrainSettings
from pawl.components.records import Sampling
from pawl.components.storage.checkpoints import Writer
from pawl.components.trainers.base import LogprobQuery, Microbatches, ModelRole, UpdateResult
from pawl.components.trainers.snapshot import Snapshot, in_buckets, read_snapshot

_WEIGHT = "weight"  # In a snapshot, what stands beside the optimiser's names for its kinds of state.


class TorchTrainer:
    """Joins the default process group if there is one. `dtype` is the precision of the computation."""

    def __init__(self, policy: LanguageModel, settings: TrainSettings, dtype: torch.dtype, reference: bool) -> None:
        self.device = policy.device
        self.slow_reason = policy.slow_reason
        self.models: dict[ModelRole, LanguageModel] = {"policy": policy}
        if reference:  # The same weights and precision as the policy, so that the divergence starts at 0.
            self.models["reference"] = copy.deepcopy(policy)
            self.models["reference"].module.requires_grad_(False)
        self._policy = policy
        self._dtype = dtype
        self._is_first_rank = not dist.is_initialized() or dist.get_rank() == 0
        self._parameters = {name: p for name, p in policy.module.named_parameters() if p.requires_grad}
        self._optimizer = torch.optim.AdamW(self._parameters.values(), fused=True)
        self._snapshot = Snapshot()
        self.configure(settings)

    def configure(self, settings: TrainSettings) -> None:
        adam, self._max_grad_norm = settings.optimizer, settings.max_grad_norm
        self._optimizer.param_groups[0].update(betas=adam.betas, eps=adam.eps, weight_decay=adam.weight_decay)

    @torch.no_grad()
    def logprobs(self, microbatches: Microbatches, query: LogprobQuery) -> dict[str, np.ndarray]:
        columns: dict[str, np.ndarray] = {}
        model = self.models[query.model]
        opening = self._opening(model, microbatches)
        for samples in microbatches:
            with self._autocast():
                values = token_outputs(model, samples, query.sampling, ["logprobs"], opening.layers)["logprobs"]
            parts = values.cpu().split([sample.num_trained for sample in samples])
            columns |= {sample.id: sample.spread(part.numpy()) for sample, part in zip(samples, parts, strict=True)}
        return columns

    def update(
        self, microbatches: Microbatches, loss: Loss, totals: Totals, sampling: Sampling, lr: float
    ) -> UpdateResult:
        try:
            tally = self.accumulate(microbatches, loss, totals, sampling)
            gradients = [parameter.grad for parameter in self._parameters.values() if parameter.grad is not None]
            norm = torch.nn.utils.get_total_norm(gradients)
            finite = math.isfinite(norm.item())
            if finite:
                if self._max_grad_norm is not None and norm > self._max_grad_norm:
                    torch.nn.utils.clip_grads_with_norm_(self._parameters.values(), self._max_grad_norm, norm)
                self._optimizer.param_groups[0]["lr"] = lr
                self._snapshot.detach()
                self._optimizer.step()
            return UpdateResult(tally, norm.item(), finite)
        finally:
            self._optimizer.zero_grad()

    def accumulate(self, microbatches: Microbatches, loss: Loss, totals: Totals, sampling: Sampling) -> Tally:
        """Leave the whole update's gradient on the policy's parameters."""
        tally, opening = Tally(), self._opening(self._policy, microbatches)
        for samples in microbatches:
            learns = any(loss.contributes(sample) for sample in samples)
            with torch.set_grad_enabled(learns):
                with self._autocast():
                    outputs = token_outputs(self._policy, samples, sampling, loss.outputs, opening.layers)
                output = loss(outputs, LossBatch.of(samples, self.device), totals)
            if learns:
                output.loss.backward()
            tally.add(Tally.of(output))
        opening.backward()
        for parameter in self._parameters.values():
            # AdamW passes over a missing gradient but not a zero one, and skipping work must not change the result.
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            if dist.is_initialized():
                dist.all_reduce(parameter.grad)
        return tally

    def weight_buckets(self, max_bytes: int) -> Iterator[dict[str, torch.Tensor]]:
        weights = self._policy.weights().items()
        return in_buckets(((n, x.to(self._dtype) if n in self._parameters else x) for n, x in weights), max_bytes)

    def snapshot(self) -> Writer:
        tensors = {f"{name}/{_WEIGHT}": tensor for name, tensor in self._policy.weights().items()}
        for name, parameter in self._parameters.items():
            tensors |= {f"{name}/{kind}": x for kind, x in sorted(self._optimizer.state.get(parameter, {}).items())}
        self._snapshot.detach()
        self._snapshot = Snapshot(tensors.items() if self._is_first_rank else ())
        return self._snapshot.write

    def load(self, folder: Path) -> None:
        self._snapshot.detach()
        self._optimizer.state.clear()
        weights = dict(self._policy.weights())
        for key, tensor in read_snapshot(folder):
            name, _, kind = key.rpartition("/")
            if kind == _WEIGHT:
                weights.pop(name).copy_(tensor)
            else:
                self._optimizer.state[self._parameters[name]][kind] = tensor.to(self.device, copy=True)
        if weights:
            raise DamagedError(f"{folder} lacks {min(weights)}")

    def export(self, folder: Path) -> None:
        if self._is_first_rank:
            self._policy.module.save_pretrained(folder)

    def sleep(self) -> None:
        self._move(torch.device("cpu"))
        release_cached_memory(self.device)

    def wake(self) -> None:
        self._move(self.device)

    def _opening(self, model: LanguageModel, microbatches: Microbatches) -> Opening:
        with self._autocast():
            return Opening(model, shared_opening([] if model.slow_reason else microbatches))

    def _move(self, device: torch.device) -> None:
        for model in self.models.values():
            model.module.to(device)
        for state in self._optimizer.state.values():
            state.update({kind: tensor.to(device) for kind, tensor in state.items()})

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self._dtype == torch.bfloat16)
