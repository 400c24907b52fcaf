"""The PyTorch trainer: float32 master weights on every rank, with gradients summed across ranks."""

import copy
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.distributed as dist
from torch.nn import Parameter

from pawl.components.errors import DamagedError
from pawl.components.losses.base import Loss, LossBatch, Totals
from pawl.components.losses.tally import Tally
from pawl.components.models.hardware import release_cached_memory
from pawl.components.models.language_model import LanguageModel
from pawl.components.models.opening import Opening
from pawl.components.models.recompute import recomputing_layers
from pawl.components.models.token_outputs import token_outputs
from pawl.components.packing.microbatches import shared_opening
from pawl.components.records import Role, Sampling
from pawl.components.storage.checkpoints import Writer
from pawl.components.trainers.base import LogprobQuery, Microbatches, TrainerSettings, UpdateResult
from pawl.components.trainers.optimizer import Optimizer
from pawl.components.trainers.snapshot import Snapshot, in_buckets, read_snapshot

if TYPE_CHECKING:
    from pawl.components.models.adapter import Adapter

_WEIGHTS = "weights"  # In a snapshot, what stands beside the roles, which hold their optimisers' state.


class TorchTrainer:
    """Joins the default process group if there is one. `dtype` is the precision of the computation."""

    def __init__(
        self,
        model: LanguageModel,
        settings: TrainerSettings,
        dtype: torch.dtype,
        reference: bool,
        adapter: "Adapter | None" = None,
    ) -> None:
        self.device = model.device
        self.slow_reason = model.slow_reason
        self._model, self._adapter, self._dtype = model, adapter, dtype
        # The same weights and precision as the policy, so that the divergence starts at 0.
        self._frozen_copy = copy.deepcopy(model) if reference and adapter is None else None
        self._is_first_rank = not dist.is_initialized() or dist.get_rank() == 0
        body = {name: parameter for name, parameter in model.module.named_parameters() if parameter.requires_grad}
        parts: dict[Role, dict[str, Parameter]] = dict.fromkeys(settings.optimizers, body)
        if len(parts) > 1:
            model.add_value_head()
            assert model.value_head is not None
            parts["critic"] = dict(model.value_head.named_parameters("value_head"))
        hidden = _hidden_names(model, body)
        self._optimizers = {role: Optimizer(parts[role], settings.optimizers[role], hidden) for role in parts}
        self._snapshot = Snapshot()
        self.configure(settings)

    def configure(self, settings: TrainerSettings) -> None:
        self._settings = settings
        for role, optimizer in self._optimizers.items():
            optimizer.configure(settings.optimizers[role])

    @torch.no_grad()
    def logprobs(self, microbatches: Microbatches, query: LogprobQuery) -> dict[str, np.ndarray]:
        columns: dict[str, np.ndarray] = {}
        is_reference = query.model == "reference"
        model = self._frozen_copy if is_reference and self._frozen_copy else self._model
        with self._adapter.disabled() if is_reference and self._adapter else nullcontext():
            opening = self._opening(model, microbatches)
            for samples in microbatches:
                with self._autocast():
                    values = token_outputs(model, samples, query.sampling, [query.output], opening.layers)[query.output]
                parts = values.cpu().split([sample.num_trained for sample in samples])
                columns |= {sample.id: sample.spread(x.numpy()) for sample, x in zip(samples, parts, strict=True)}
        return columns

    @torch.no_grad()
    def evaluate(self, microbatches: Microbatches, loss: Loss, totals: Totals, sampling: Sampling) -> Tally:
        return self._run(microbatches, loss, totals, sampling)

    def update(
        self, microbatches: Microbatches, loss: Loss, totals: Totals, sampling: Sampling, rates: Mapping[Role, float]
    ) -> UpdateResult:
        parameters, limit = self._parameters(rates).values(), self._settings.max_grad_norm
        try:
            tally = self.accumulate(microbatches, loss, totals, sampling, rates)
            norm = torch.nn.utils.get_total_norm([x.grad for x in parameters if x.grad is not None])
            finite = math.isfinite(norm.item())
            if finite:
                if limit is not None and norm > limit:
                    torch.nn.utils.clip_grads_with_norm_(parameters, limit, norm)
                self._snapshot.detach()
                for role, lr in rates.items():
                    self._optimizers[role].step(lr)
            return UpdateResult(tally, norm.item(), finite)
        finally:
            for parameter in parameters:
                parameter.grad = None

    def accumulate(
        self, microbatches: Microbatches, loss: Loss, totals: Totals, sampling: Sampling, roles: Collection[Role]
    ) -> Tally:
        """Leave the whole update's gradient on the parameters of these parts."""
        learning = self._parameters(roles)
        for name, parameter in self._parameters(self._optimizers).items():
            parameter.requires_grad_(name in learning)
        tally = self._run(microbatches, loss, totals, sampling)
        for parameter in learning.values():
            # Optimisers pass over a missing gradient but not a zero one, and skipping work must not change the result.
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            if dist.is_initialized():
                dist.all_reduce(parameter.grad)
        return tally

    def weight_buckets(self, max_bytes: int) -> Iterator[dict[str, torch.Tensor]]:
        buffers = {name for name, _ in self._model.module.named_buffers()}
        return in_buckets(((n, x if n in buffers else x.to(self._dtype)) for n, x in self._merged()), max_bytes)

    def snapshot(self) -> Writer:
        """What is frozen is left out, since the base model has it."""
        tensors: dict[str, torch.Tensor] = {f"{_WEIGHTS}/{n}": x for n, x in self._parameters(self._optimizers).items()}
        tensors |= {f"{role}/{name}": x for role, each in self._optimizers.items() for name, x in each.state()}
        self._snapshot.detach()
        self._snapshot = Snapshot(tensors.items() if self._is_first_rank else ())
        return self._snapshot.write

    def load(self, folder: Path, with_optimizer: bool = True) -> None:
        self._snapshot.detach()
        weights = self._parameters(self._optimizers)
        states: dict[str, dict[str, torch.Tensor]] = {role: {} for role in self._optimizers}
        for key, tensor in read_snapshot(folder):
            owner, _, name = key.partition("/")
            if owner == _WEIGHTS:
                weights.pop(name).detach().copy_(tensor)
            elif with_optimizer:
                states[owner][name] = tensor.clone()  # Mapped from the file, it is unaligned.
        if weights:
            raise DamagedError(f"{folder} lacks {min(weights)}")
        for role, optimizer in self._optimizers.items() if with_optimizer else ():
            optimizer.load(states[role])
        self.configure(self._settings)

    def export(self, folder: Path) -> None:
        if self._is_first_rank:
            self._model.module.save_pretrained(folder, state_dict=dict(self._merged()) if self._adapter else None)

    def export_adapter(self, folder: Path) -> None:
        assert self._adapter is not None
        if self._is_first_rank:
            self._adapter.save(folder)

    def sleep(self) -> None:
        self._move(torch.device("cpu"))
        release_cached_memory(self.device)

    def wake(self) -> None:
        self._move(self.device)

    def _run(self, microbatches: Microbatches, loss: Loss, totals: Totals, sampling: Sampling) -> Tally:
        """Forward and, where gradients are on, backward."""
        tally, opening = Tally(), self._opening(self._model, microbatches)
        for samples in microbatches:
            learns = torch.is_grad_enabled() and any(loss.contributes(sample) for sample in samples)
            recomputes = learns and self._settings.activation_checkpointing
            with torch.set_grad_enabled(learns):
                with self._autocast(), recomputing_layers(self._model.module) if recomputes else nullcontext():
                    outputs = token_outputs(self._model, samples, sampling, loss.outputs, opening.layers)
                output = loss(outputs, LossBatch.of(samples, self.device), totals)
            if learns:
                output.loss.backward()
            tally.add(Tally.of(output))
        opening.backward()
        return tally

    def _parameters(self, roles: Iterable[Role]) -> dict[str, Parameter]:
        return {name: x for role in roles for name, x in self._optimizers[role].parameters.items()}

    def _merged(self) -> Iterable[tuple[str, torch.Tensor]]:
        return self._adapter.merged_weights() if self._adapter else self._model.weights().items()

    def _opening(self, model: LanguageModel, microbatches: Microbatches) -> Opening:
        with self._autocast():
            return Opening(model, shared_opening([] if model.slow_reason else microbatches))

    def _move(self, device: torch.device) -> None:
        for model in filter(None, (self._model, self._frozen_copy)):
            model.to(device)
        for optimizer in self._optimizers.values():
            optimizer.follow_parameters()

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self._dtype == torch.bfloat16)


def _hidden_names(model: LanguageModel, parameters: Mapping[str, Parameter]) -> set[str]:
    """Of the parameters between the embeddings and the head."""
    tables = {id(layer.weight) for layer in model.module.modules() if isinstance(layer, torch.nn.Embedding)}
    inner = {id(parameter) for parameter in model.module.base_model.parameters()} - tables
    return {name for name, parameter in parameters.items() if id(parameter) in inner}
