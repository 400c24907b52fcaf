"""The PyTorch trainer, whose model is either whole in one process or sharded over a group of ranks."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch.nn import Parameter

from pawl.components.core.hardware import release_cached_memory
from pawl.components.core.work_meter import COMPUTED
from pawl.components.losses.base import LogitReader, Loss, LossBatch, ModelOutput, Totals, reader_for
from pawl.components.losses.tally import DeviceTally, Tally
from pawl.components.models.language_model import LanguageModel
from pawl.components.models.named_weights import in_buckets
from pawl.components.models.offload import CpuOffloader
from pawl.components.models.precision import Unrounded, float32_parameters
from pawl.components.models.recompute import recomputing_layers
from pawl.components.models.shards import fill, gathered, local, offset_of, on_device
from pawl.components.models.shared_prefix import SharedPrefix
from pawl.components.models.token_outputs import Outputs, token_outputs
from pawl.components.packing.microbatches import model_input, shared_prefix
from pawl.components.records import Role, Sample, Sampling, contexts_of
from pawl.components.storage.checkpoints import Writer
from pawl.components.trainers.base import FILLER, LogprobQuery, Microbatches, TrainerSettings, UpdateResult
from pawl.components.trainers.model_writer import write_model
from pawl.components.trainers.optimizer import Optimizer
from pawl.components.trainers.rank_group import RankGroup
from pawl.components.trainers.routed_rows import as_given_to
from pawl.components.trainers.router_control import RoutedPass, RouterControl
from pawl.components.trainers.snapshot import WEIGHTS, Snapshot, StoredSnapshot, TensorShard

if TYPE_CHECKING:
    from pawl.components.models.adapter import Adapter


class TorchTrainer:
    """One rank of the torch back end. With an adapter, the same model also serves as the reference."""

    def __init__(
        self,
        model: LanguageModel,
        settings: TrainerSettings,
        reference: LanguageModel | None = None,
        adapter: "Adapter | None" = None,
        rank_group: RankGroup | None = None,
        unrounded: Unrounded | None = None,
    ) -> None:
        """Wrap loaded models. `unrounded` has the masters' first values, and the values to export if frozen."""
        self.model, self._reference, self._adapter = model, reference, adapter
        self._rank_group = rank_group or RankGroup()
        self.device, self.slow_reason, self.dp_shard = model.device, model.slow_reason, self._rank_group.dp_shard
        self.kernel_notes = model.kernels.notes
        body = {name: parameter for name, parameter in model.module.named_parameters() if parameter.requires_grad}
        parts: dict[Role, dict[str, Parameter]] = dict.fromkeys(settings.optimizers, body)
        if model.value_head is not None:
            parts["critic"] = dict(model.value_head.named_parameters("value_head"))
        hidden = _hidden_names(model, body)
        self._optimizers = {x: Optimizer(parts[x], settings.optimizers[x], hidden, unrounded) for x in parts}
        masters = self._masters()
        self._unrounded = (unrounded or {}) | {x: masters[name] for name, x in self._parameters(parts).items()}
        self._offloader = CpuOffloader(self.device)
        self._snapshot = Snapshot()
        self._routing = RouterControl(model.module, self._rank_group)
        self._reference_prefix: SharedPrefix | None = None  # Kept between steps, since the reference never changes.
        self.configure(settings)

    def configure(self, settings: TrainerSettings) -> None:
        self._settings = settings
        for role, optimizer in self._optimizers.items():
            optimizer.configure(settings.optimizers[role])

    @torch.no_grad()
    def logprobs(self, microbatches: Microbatches, query: LogprobQuery) -> dict[str, np.ndarray]:
        is_reference = query.model == "reference"
        model = self._reference if is_reference and self._reference else self.model
        microbatches = as_given_to(query.model, self._optimizers, microbatches)
        with self._adapter.as_reference() if is_reference and self._adapter else nullcontext():
            prefix = self._shared_prefix(model, microbatches, self._reference_prefix if is_reference else None)
            if is_reference and not model.image_inputs:  # The keys that stand for images last only for a pass.
                self._reference_prefix = prefix
            parts = []
            for samples in self._rounds(model, microbatches, prefix):
                with self._routing.following(samples) as routed:
                    outputs = self._outputs(model, samples, query.sampling, [query.output], prefix, routed)
                parts.append(outputs[query.output])
        asked = [sample for samples in microbatches for sample in samples]
        # Read only now, so that the host never waits for the device between microbatches.
        kept = [values for samples, values in zip(microbatches, parts, strict=False) if samples]
        values = torch.cat(kept).cpu().numpy() if kept else np.empty(0)
        per_sample = np.split(values, np.cumsum([sample.num_trained for sample in asked], dtype=int))
        return {sample.id: sample.spread(part) for sample, part in zip(asked, per_sample, strict=False)}

    @torch.no_grad()
    def evaluate(self, microbatches: Microbatches, loss: Loss, totals: Totals, sampling: Sampling) -> Tally:
        return self._run(microbatches, loss, totals, sampling, body_learns=False)

    def update(
        self, microbatches: Microbatches, loss: Loss, totals: Totals, sampling: Sampling, rates: Mapping[Role, float]
    ) -> UpdateResult:
        try:
            tally = self.accumulate(microbatches, loss, totals, sampling, rates)
            gradients = [x.grad for x in self._parameters(rates).values() if x.grad is not None]
            norm, limit = self._rank_group.norm(gradients), self._settings.max_grad_norm
            if math.isfinite(norm):
                if limit is not None and norm > limit:
                    torch._foreach_mul_([local(gradient) for gradient in gradients], limit / (norm + 1e-6))
                self._snapshot.detach()
                for role, lr in rates.items():
                    self._optimizers[role].step(lr)
                if self._settings.router_bias_update_rate and "imbalance" in loss.outputs:
                    self._routing.move_biases(self._settings.router_bias_update_rate)
            return UpdateResult(tally, norm, math.isfinite(norm))
        finally:
            self.model.zero_grad()
            self._routing.loads.clear()

    def accumulate(
        self, microbatches: Microbatches, loss: Loss, totals: Totals, sampling: Sampling, roles: Collection[Role]
    ) -> Tally:
        """Run the forward and backward passes, and leave the whole update's gradient on these roles' parameters."""
        body_learns, learning = self.model.value_head is None or "policy" in roles, self._parameters(roles)
        with self._adapter.dropping(self._settings.seed, self.device) if self._adapter else nullcontext():
            tally = self._run(microbatches, loss, totals, sampling, body_learns)
        for parameter in learning.values():
            # Optimisers pass over a missing gradient but not a zero one, and skipping work must not change the result.
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(self._unrounded[parameter])
        self._rank_group.complete_gradients(learning)
        return tally

    def weight_buckets(self, max_bytes: int) -> Iterator[dict[str, torch.Tensor]]:
        def rounded(tensor: torch.Tensor) -> torch.Tensor:
            return gathered(tensor, self.model.dtype if isinstance(tensor, Parameter) and tensor not in wide else None)

        wide = float32_parameters(self.model.module)
        sent = self._adapter.trained() if self._adapter else {name: x.tensor for name, x in self.model.slots.items()}
        return in_buckets(((name, rounded(tensor)) for name, tensor in sent.items()), max_bytes)

    def snapshot(self) -> Writer:
        """Return a writer of the master weights and optimiser state. The base model has the frozen weights."""
        tensors: dict[str, torch.Tensor] = {f"{WEIGHTS}/{n}": x for n, x in self._masters().items()}
        tensors |= {f"{role}/{name}": x for role, each in self._optimizers.items() for name, x in each.state()}
        if self._settings.router_bias_update_rate:
            biases = set(self._routing.biases())
            tensors |= {f"{WEIGHTS}/{n}": x.tensor for n, x in self.model.slots.items() if x.tensor in biases}
        self._snapshot.detach()
        saved = {name: x for name, x in tensors.items() if self._rank_group.saves(x)}
        shards = (TensorShard(name, local(x), offset_of(x), x.shape) for name, x in saved.items())
        self._snapshot = Snapshot(shards, self._rank_group.rank)
        return self._snapshot.write

    def load(self, folder: Path, with_optimizer: bool = True) -> None:
        self._snapshot.detach()
        stored = StoredSnapshot(folder)
        moved = {name: x for name, x in self.model.module.named_buffers() if f"{WEIGHTS}/{name}" in stored.shapes}
        for name, tensor in {**moved, **self._masters()}.items():
            fill(tensor, partial(stored.read, f"{WEIGHTS}/{name}"))
        for role, optimizer in self._optimizers.items():
            optimizer.publish()
            if with_optimizer:
                optimizer.load(stored, f"{role}/")
        self.configure(self._settings)

    def export(self, folder: Path) -> None:
        if self._adapter is None:
            weights = {name: slot.tensor for name, slot in self.model.slots.items()}
            blanks = {n: torch.empty(x.shape, dtype=_exact_type(x), device="meta") for n, x in weights.items()}
            tensors = ((name, self._exact(x)) for name, x in weights.items())
            write_model(folder, self.model.module, blanks, tensors, self._rank_group.rank == 0)
        elif trained := self._adapter_on_first_rank(self._adapter):
            from pawl.components.trainers.adapter_export import export_merged  # It imports peft.

            export_merged(self._adapter, trained, folder, self.device)

    def export_adapter(self, folder: Path) -> None:
        assert self._adapter is not None
        if trained := self._adapter_on_first_rank(self._adapter):
            self._adapter.save(folder, trained)

    def sleep(self, keeps_policy: bool = False) -> None:
        if not self._rank_group.keeps_weights_on_host:
            self._snapshot.detach()
            self._reference_prefix = None
            policy = list(self.model.parameters())
            tensors = [*policy, *(self._reference.parameters() if self._reference else ())]
            frozen = {x for x in tensors if not x.requires_grad}
            tensors += [x for optimizer in self._optimizers.values() for x in optimizer.tensors()]
            leaving = set(tensors).difference(policy if keeps_policy else ())
            self._offloader.offload(on_device(leaving & frozen), are_frozen=True)
            self._offloader.offload(on_device(leaving - frozen))
            self._offloader.restore(on_device(policy if keeps_policy else ()))
        release_cached_memory(self.device)

    def wake(self) -> None:
        self._offloader.restore()

    def _run(
        self, microbatches: Microbatches, loss: Loss, totals: Totals, sampling: Sampling, body_learns: bool
    ) -> Tally:
        """Run each microbatch's forward pass and, if gradients are enabled, its backward pass."""
        microbatches, balances = as_given_to("policy", self._optimizers, microbatches), "imbalance" in loss.outputs
        with torch.set_grad_enabled(body_learns):
            # A sample's imbalance needs the routers' scores for all its tokens in one pass.
            tally, prefix = DeviceTally(), self._shared_prefix(self.model, [] if balances else microbatches)
        for samples in self._rounds(self.model, microbatches, prefix):
            learns = torch.is_grad_enabled() and (self._rank_group.in_lockstep or any(map(loss.contributes, samples)))
            recomputes = learns and body_learns and self._settings.activation_checkpointing
            reader, wanted = reader_for(loss, samples, self.device), loss.outputs - {"imbalance"}
            with self._routing.following(samples, balances) as routed, torch.set_grad_enabled(learns):
                with recomputing_layers(self.model.module) if recomputes else nullcontext():
                    outputs = self._outputs(self.model, samples, sampling, wanted, prefix, routed, body_learns, reader)
                output = loss(outputs, LossBatch.of(samples, self.device), totals) if samples else None
                if learns:
                    (output.loss if output else torch.cat(list(outputs.values())).sum() * 0).backward()
            if output:
                tally.add(replace(output, means={**output.means, **routed.means()}) if routed else output)
        return tally.read()

    def _rounds(
        self, model: LanguageModel, microbatches: Microbatches, prefix: SharedPrefix
    ) -> Iterator[Sequence[Sample]]:
        """Yield the microbatches. Backpropagate through a shared image or prefix after the last one that uses it."""
        last_use = {sha256: index for index, samples in enumerate(microbatches) for x in samples for sha256 in x.media}
        for index, samples in enumerate(self._rank_group.rounds(model, microbatches)):
            model.release_images({sha256 for sha256, last in last_use.items() if last >= index}, backward=True)
            yield samples
            COMPUTED.advance(len(samples))
        prefix.backward()
        model.release_images(backward=True)
        if model.image_inputs:
            model.image_inputs.forget()

    def _outputs(
        self,
        model: LanguageModel,
        samples: Sequence[Sample],
        sampling: Sampling,
        wanted: Collection[ModelOutput],
        prefix: SharedPrefix,
        routed: RoutedPass | None,
        body_learns: bool = False,
        reader: LogitReader | None = None,
    ) -> Outputs:
        samples, sampling = (contexts_of(samples), sampling) if samples else ([FILLER], Sampling())

        def work() -> Outputs:
            with torch.set_grad_enabled(torch.is_grad_enabled() and body_learns):
                sequences = [model_input(x, model.keys) for x in samples]
                features, paths = model.features(sequences, prefix.layers, routed.locate if routed else None)
            return token_outputs(model, features, paths, samples, sampling, wanted, reader)

        return model(work) | (routed.outputs() if routed else {})

    def _parameters(self, roles: Iterable[Role]) -> dict[str, Parameter]:
        return {name: x for role in roles for name, x in self._optimizers[role].parameters.items()}

    def _masters(self) -> dict[str, Parameter]:
        return {name: x for optimizer in self._optimizers.values() for name, x in optimizer.masters.items()}

    def _adapter_on_first_rank(self, adapter: "Adapter") -> dict[str, torch.Tensor]:
        tensors = ((name, self._exact(x)) for name, x in adapter.trained().items())
        return {name: x.cpu() for name, x in tensors if self._rank_group.rank == 0}

    def _exact(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return one of the model's tensors, unsharded, with the values that it had before rounding."""
        return gathered(self._unrounded.get(tensor, tensor), _exact_type(tensor))

    def _shared_prefix(
        self, model: LanguageModel, microbatches: Microbatches, earlier: SharedPrefix | None = None
    ) -> SharedPrefix:
        """Compute the microbatches' common prefix, or reuse `earlier` if it has the same tokens."""
        model.release_images()  # A pass that failed may have left some.
        # FSDP2 rules a prefix out: its backward pass would begin inside layers whose weights are not gathered.
        shared = shared_prefix([] if model.slow_reason or self._rank_group.in_lockstep else microbatches, model.keys)
        if earlier and np.array_equal(earlier.token_ids, shared):
            return earlier
        with self._routing.following_prefix(microbatches, len(shared)):
            return SharedPrefix(model, shared)


def _exact_type(tensor: torch.Tensor) -> torch.dtype:
    return torch.float32 if tensor.dtype == torch.bfloat16 else tensor.dtype


def _hidden_names(model: LanguageModel, parameters: Mapping[str, Parameter]) -> set[str]:
    """Return the names of the parameters that lie between the embeddings and the head."""
    tables = {
        id(x) for part in model.module.modules() if isinstance(part, torch.nn.Embedding) for x in part.parameters()
    }
    inner = {id(parameter) for parameter in model.module.base_model.parameters()} - tables
    if head := model.module.get_output_embeddings():  # Nemotron Omni has no body apart from its head.
        inner -= set(map(id, head.parameters()))
    return {name for name, parameter in parameters.items() if id(parameter) in inner}
