"""The PyTorch trainer. Master weights are float32, whole in one process or sharded over a team of ranks."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch.nn import Parameter

from pawl.components.losses.base import LogitReader, Loss, LossBatch, ModelOutput, Totals, reader_for
from pawl.components.losses.tally import Tally
from pawl.components.models.hardware import release_cached_memory
from pawl.components.models.language_model import LanguageModel
from pawl.components.models.opening import Opening
from pawl.components.models.recompute import recomputing_layers
from pawl.components.models.shards import fill, gathered, local, offset_of
from pawl.components.models.token_outputs import Outputs, token_outputs
from pawl.components.packing.microbatches import model_input, shared_opening
from pawl.components.records import Role, Sample, Sampling, contexts_of
from pawl.components.storage.checkpoints import Writer
from pawl.components.trainers.base import FILLER, LogprobQuery, Microbatches, TrainerSettings, UpdateResult
from pawl.components.trainers.model_writer import write_model
from pawl.components.trainers.optimizer import Optimizer
from pawl.components.trainers.snapshot import WEIGHTS, Piece, Snapshot, StoredSnapshot, in_buckets
from pawl.components.trainers.team import Team

if TYPE_CHECKING:
    from pawl.components.models.adapter import Adapter


class TorchTrainer:
    """`dtype` is the precision of the computation. With an adapter, the reference is the model without it."""

    def __init__(
        self,
        model: LanguageModel,
        settings: TrainerSettings,
        dtype: torch.dtype,
        reference: LanguageModel | None = None,
        adapter: "Adapter | None" = None,
        team: Team | None = None,
    ) -> None:
        self._model, self._reference, self._adapter, self._dtype = model, reference, adapter, dtype
        self._team = team or Team()
        self.device, self.slow_reason, self.share = model.device, model.slow_reason, self._team.share
        body = {name: parameter for name, parameter in model.module.named_parameters() if parameter.requires_grad}
        parts: dict[Role, dict[str, Parameter]] = dict.fromkeys(settings.optimizers, body)
        if model.value_head is not None:
            parts["critic"] = dict(model.value_head.named_parameters("value_head"))
        hidden = _hidden_names(model, body)
        self._optimizers = {role: Optimizer(parts[role], settings.optimizers[role], hidden) for role in parts}
        self._snapshot = Snapshot()
        self._reference_opening: Opening | None = None  # Its weights never change, so the next step may use it again.
        self.configure(settings)

    def configure(self, settings: TrainerSettings) -> None:
        self._settings = settings
        for role, optimizer in self._optimizers.items():
            optimizer.configure(settings.optimizers[role])

    @torch.no_grad()
    def logprobs(self, microbatches: Microbatches, query: LogprobQuery) -> dict[str, np.ndarray]:
        columns: dict[str, np.ndarray] = {}
        is_reference = query.model == "reference"
        model = self._reference if is_reference and self._reference else self._model
        with self._adapter.disabled() if is_reference and self._adapter else nullcontext():
            opening = self._opening(model, microbatches, self._reference_opening if is_reference else None)
            if is_reference and not model.sight:  # The keys that stand for images last only for a pass.
                self._reference_opening = opening
            for samples in self._rounds(model, microbatches, opening):
                values = self._outputs(model, samples, query.sampling, [query.output], opening)[query.output]
                parts = np.split(values.cpu().numpy(), np.cumsum([sample.num_trained for sample in samples], dtype=int))
                columns |= {sample.id: sample.spread(part) for sample, part in zip(samples, parts, strict=False)}
        return columns

    @torch.no_grad()
    def evaluate(self, microbatches: Microbatches, loss: Loss, totals: Totals, sampling: Sampling) -> Tally:
        return self._run(microbatches, loss, totals, sampling, body_learns=False)

    def update(
        self, microbatches: Microbatches, loss: Loss, totals: Totals, sampling: Sampling, rates: Mapping[Role, float]
    ) -> UpdateResult:
        try:
            tally = self.accumulate(microbatches, loss, totals, sampling, rates)
            gradients = [x.grad for x in self._parameters(rates).values() if x.grad is not None]
            norm, limit = self._team.norm(gradients), self._settings.max_grad_norm
            if math.isfinite(norm):
                for gradient in gradients if limit is not None and norm > limit else ():
                    local(gradient).mul_((limit or 0) / (norm + 1e-6))
                self._snapshot.detach()
                for role, lr in rates.items():
                    self._optimizers[role].step(lr)
            return UpdateResult(tally, norm, math.isfinite(norm))
        finally:
            self._model.zero_grad()

    def accumulate(
        self, microbatches: Microbatches, loss: Loss, totals: Totals, sampling: Sampling, roles: Collection[Role]
    ) -> Tally:
        """Leave the whole update's gradient on the parameters of these parts."""
        body_learns, learning = self._model.value_head is None or "policy" in roles, self._parameters(roles)
        tally = self._run(microbatches, loss, totals, sampling, body_learns)
        for parameter in learning.values():
            # Optimisers pass over a missing gradient but not a zero one, and skipping work must not change the result.
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        self._team.complete_gradients(learning)
        return tally

    def weight_buckets(self, max_bytes: int) -> Iterator[dict[str, torch.Tensor]]:
        return in_buckets(self._whole_weights(self._dtype), max_bytes)

    def snapshot(self) -> Writer:
        """What is frozen is left out, since the base model has it."""
        tensors: dict[str, torch.Tensor] = {f"{WEIGHTS}/{n}": x for n, x in self._parameters(self._optimizers).items()}
        tensors |= {f"{role}/{name}": x for role, each in self._optimizers.items() for name, x in each.state()}
        self._snapshot.detach()
        pieces = (Piece(name, local(x), offset_of(x), x.shape) for name, x in tensors.items() if self._team.saves(x))
        self._snapshot = Snapshot(pieces, self._team.rank)
        return self._snapshot.write

    def load(self, folder: Path, with_optimizer: bool = True) -> None:
        self._snapshot.detach()
        stored = StoredSnapshot(folder)
        for name, parameter in self._parameters(self._optimizers).items():
            fill(parameter, partial(stored.read, f"{WEIGHTS}/{name}"))
        for role, optimizer in self._optimizers.items() if with_optimizer else ():
            optimizer.load(stored, f"{role}/")
        self.configure(self._settings)

    def export(self, folder: Path) -> None:
        write_model(folder, self._model.module, self._model.weights(), self._whole_weights(), self._team.rank == 0)

    def export_adapter(self, folder: Path) -> None:
        assert self._adapter is not None
        self._adapter.save(folder, self._team.rank == 0)

    def sleep(self) -> None:
        self._move(torch.device("cpu"))
        release_cached_memory(self.device)

    def wake(self) -> None:
        self._move(self.device)

    def _run(
        self, microbatches: Microbatches, loss: Loss, totals: Totals, sampling: Sampling, body_learns: bool
    ) -> Tally:
        """Forward and, where gradients are on, backward."""
        with torch.set_grad_enabled(body_learns):
            tally, opening = Tally(), self._opening(self._model, microbatches)
        for samples in self._rounds(self._model, microbatches, opening):
            learns = torch.is_grad_enabled() and (self._team.in_lockstep or any(map(loss.contributes, samples)))
            recomputes = learns and body_learns and self._settings.activation_checkpointing
            reader = reader_for(loss, samples, self.device)
            with torch.set_grad_enabled(learns):
                with recomputing_layers(self._model.module) if recomputes else nullcontext():
                    outputs = self._outputs(self._model, samples, sampling, loss.outputs, opening, body_learns, reader)
                output = loss(outputs, LossBatch.of(samples, self.device), totals) if samples else None
            if learns:
                (output.loss if output else torch.cat(list(outputs.values())).sum() * 0).backward()
            if output:
                tally.add(Tally.of(output))
        return tally

    def _rounds(self, model: LanguageModel, microbatches: Microbatches, opening: Opening) -> Iterator[Sequence[Sample]]:
        """What several microbatches share is kept until the last of them is done, and then takes its gradient back."""
        last_use = {sha256: index for index, samples in enumerate(microbatches) for x in samples for sha256 in x.media}
        for index, samples in enumerate(self._team.rounds(model, microbatches)):
            model.release_images({sha256 for sha256, last in last_use.items() if last >= index}, backward=True)
            yield samples
        opening.backward()
        model.release_images(backward=True)
        if model.sight:
            model.sight.forget()

    def _outputs(
        self,
        model: LanguageModel,
        samples: Sequence[Sample],
        sampling: Sampling,
        wanted: Collection[ModelOutput],
        opening: Opening,
        body_learns: bool = False,
        reader: LogitReader | None = None,
    ) -> Outputs:
        samples, sampling = (contexts_of(samples), sampling) if samples else ([FILLER], Sampling())

        def work() -> Outputs:
            with torch.set_grad_enabled(torch.is_grad_enabled() and body_learns):
                features, paths = model.features([model_input(x, model.keys) for x in samples], opening.layers)
            return token_outputs(model, features, paths, samples, sampling, wanted, reader)

        with self._autocast():
            return model(work)

    def _parameters(self, roles: Iterable[Role]) -> dict[str, Parameter]:
        return {name: x for role in roles for name, x in self._optimizers[role].parameters.items()}

    def _whole_weights(self, dtype: torch.dtype | None = None) -> Iterator[tuple[str, torch.Tensor]]:
        """Each is made only when it is asked for. Buffers keep their type."""
        for name, slot in self._model.slots.items():
            wanted = dtype if isinstance(slot.tensor, Parameter) else None
            yield name, gathered(self._adapter.merged(name) if self._adapter else slot.tensor, wanted)

    def _opening(self, model: LanguageModel, microbatches: Microbatches, earlier: Opening | None = None) -> Opening:
        """Its backward pass would begin inside the layers, where FSDP2 has not gathered their weights."""
        model.release_images()  # Of a pass that failed.
        shared = shared_opening([] if model.slow_reason or self._team.in_lockstep else microbatches, model.keys)
        if earlier and np.array_equal(earlier.token_ids, shared):
            return earlier
        with self._autocast():
            return Opening(model, shared)

    def _move(self, device: torch.device) -> None:
        if self._team.keeps_weights_on_host:
            return
        for model in filter(None, (self._model, self._reference)):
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
