"""One rank of the trainer, or of a critic that is a model of its own."""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor

from pawl.components.algorithm import build_algorithm
from pawl.components.backends import build_trainer, needs_process_group, trainer_settings
from pawl.components.distillation.lent import FrozenHead, LentTeacher
from pawl.components.errors import PawlError
from pawl.components.export import complete_model_folder
from pawl.components.handles import Batch, PackedBatch, Progress
from pawl.components.images.sight import open_sight
from pawl.components.losses.base import sum_counts
from pawl.components.losses.tally import Tally
from pawl.components.models.hardware import choose_dtype
from pawl.components.own_maths import load_own_maths
from pawl.components.packing.microbatches import Packing
from pawl.components.packing.plan import lay_out, pack_samples
from pawl.components.recipe.schema import Recipe
from pawl.components.records import (
    OLD_LOGPROBS,
    SAMPLER_LOGPROBS,
    Annotation,
    Group,
    Plan,
    Role,
    Sample,
    Sampling,
    Update,
    samples_of,
)
from pawl.components.trainers.base import LogprobQuery, UpdateResult
from pawl.components.updates import plan_updates
from pawl.infra.memory import if_out_of_memory
from pawl.infra.workers.compute import LOADING_ADVICE, join_ranks, prepare_process
from pawl.infra.workers.setup import WorkerSetup
from pawl.infra.workers.weight_link import Loan, Manifest, WeightLink

_LONG_SAMPLE = "A sample longer than that goes through alone: if so, start a new run with a lower model.max_length."


@dataclass(frozen=True)
class TrainerInfo:
    device: str
    precision: str
    slow_reason: str | None


@if_out_of_memory("loading the trainer", f"{LOADING_ADVICE} With algorithm.kl_coef=0 no reference model is loaded.")
class TrainerWorker:
    role: Role = "policy"
    _SUBFOLDER = ""  # Of a checkpoint.

    def __init__(self, rank: int, size: int, setup: WorkerSetup) -> None:
        self._rank, self._setup, self._recipe = rank, setup, setup.recipe
        self._journal, self._checkpoints = setup.run_directory().journal, setup.run_directory().checkpoints
        if load_own_maths(setup.recipe) != setup.algorithm.own_code:
            raise PawlError("The file of your own estimator or loss was edited during the run. Restore it, or fork.")
        device = prepare_process(setup)
        if in_group := needs_process_group(setup.recipe.train.backend, size):
            join_ranks(setup, rank, size)
        self._algorithm = build_algorithm(setup.recipe)
        files = setup.algorithm.critic if self.role == "critic" else setup.model.files
        assert files is not None
        sight = open_sight(setup.recipe, files.local_folder(), setup.run_directory().images)
        self._trainer = build_trainer(setup.recipe, files, device, self.role, sight=sight)
        self._roles = trainer_settings(setup.recipe, self.role).optimizers.keys()
        train, shares = setup.recipe.train, self._trainer.slow_reason is None
        keys = sight.keys if sight else None
        self._packing = Packing(train.microbatch_tokens, shares, train.packing, shares_opening=not in_group, keys=keys)
        self._share = self._trainer.share
        self._forward_packing = replace(self._packing, budget=train.logprob_tokens or train.microbatch_tokens)
        self._buckets: Iterator[dict[str, Tensor]] = iter(())
        self.link = WeightLink(setup, device)
        self._writer = ThreadPoolExecutor(1, "pawl-checkpoint")
        self._lent: dict[int, LentTeacher] = {}
        self._saving: Future[float] | None = None

    def describe(self) -> TrainerInfo:
        dtype = choose_dtype(self._recipe.model.precision, self._trainer.device)
        return TrainerInfo(self._trainer.device.type, str(dtype).removeprefix("torch."), self._trainer.slow_reason)

    @if_out_of_memory("loading a teacher's last layer", LOADING_ADVICE)
    def borrow_head(self, host: int, head: FrozenHead) -> None:
        head = head.to(self._trainer.device)
        for index, teacher in enumerate(self._setup.algorithm.teachers):
            if teacher.host == host:
                self._lent[index] = LentTeacher(index, self._recipe.teachers[index], head, teacher.matrix)
        self._lent = dict(sorted(self._lent.items()))
        self._algorithm = build_algorithm(self._recipe, list(self._lent.values()))

    @if_out_of_memory("computing logprobs", f"Lower train.logprob_tokens. {_LONG_SAMPLE}")
    def logprob(self, entry: str, batch: Batch, queries: dict[str, LogprobQuery]) -> None:
        groups = self._journal.read(batch, batch.group_ids[self._share.index :: self._share.count])
        notes = self._ask(samples_of(groups), queries)
        if self._share.reports:
            self._journal.write_annotations(entry, groups, notes)

    def advantage(self, entry: str, batch: Batch) -> dict[str, float]:
        assert self._algorithm.estimator is not None
        groups = self._journal.read(batch)
        estimate = self._algorithm.estimator(samples_of(groups), self._trainer.device)
        self._journal.write_annotations(entry, groups, estimate.notes)
        return estimate.figures

    def pack(self, batch: Batch, recipe: Recipe, total_steps: int, updates: list[Update] | None) -> Plan:
        """This pool's updates. `recipe` is the step's own, and `updates` are those that it first had, for a replay."""
        samples, algorithm = (
            {sample.id: sample for sample in samples_of(self._journal.read(batch))},
            build_algorithm(recipe),
        )
        if updates is None:
            updates = plan_updates(list(samples), recipe, batch.step, total_steps) if recipe.mode == "train" else []
        shares = self._share.count
        return [
            (u, lay_out([samples[id] for id in u.sample_ids], algorithm.loss_of(u.rates), self._packing, shares))
            for u in filter(self._is_own, updates)
        ]

    @if_out_of_memory("training", f"Lower train.microbatch_tokens. {_LONG_SAMPLE}")
    def train(self, packed: PackedBatch, recipe: Recipe) -> list[UpdateResult]:
        algorithm = build_algorithm(recipe, list(self._lent.values()))
        settings, results = trainer_settings(recipe, self.role), []
        for update, layout in self._journal.plan(packed):
            if self._is_own(update):
                groups = self._journal.read(packed.batch, layout.group_ids[self._share.index], with_teaching=True)
                samples = {sample.id: sample for sample in samples_of(groups)}
                microbatches = [[samples[id] for id in ids] for ids in layout.microbatches[self._share.index]]
                loss = algorithm.loss_of(update.rates)
                self._trainer.configure(settings.with_weight_decays(update.weight_decays))
                result = self._trainer.update(microbatches, loss, layout.totals, algorithm.sampling, update.rates)
                results.append(result if self._share.reports else replace(result, tally=Tally()))
        return results

    @if_out_of_memory("validating", f"Lower train.logprob_tokens. {_LONG_SAMPLE}")
    def evaluate(self, rows: Sequence[Group] | Batch) -> tuple[Tally, float]:
        """The loss on this rank's share as a sum, and the tokens or pairs that it is a sum over."""
        own = slice(self._share.index, None, self._share.count)
        groups = (
            self._journal.read(rows, rows.group_ids[own], with_teaching=True) if isinstance(rows, Batch) else rows[own]
        )
        samples, loss = samples_of(groups), self._algorithm.loss
        notes, counts = self._ask(samples, self._algorithm.queries), sum_counts(loss, samples)
        packing = replace(self._forward_packing, whole_groups=loss.needs_whole_groups)
        microbatches = pack_samples([sample.annotated(notes[sample.id]) for sample in samples], packing)
        tally = self._trainer.evaluate(microbatches, loss, dict.fromkeys(counts, 1.0), self._algorithm.sampling)
        return (tally, sum(counts.values())) if self._share.reports else (Tally(), 0.0)

    def next_weight_bucket(self, is_first: bool) -> Manifest | None:
        """All ranks are called together. The first offers the bucket to the engines, and None after the last."""
        if is_first:
            limit = self._recipe.rollout.engine.weight_bucket_mb << 20
            self._buckets = self._trainer.weight_buckets(limit)
        bucket = next(self._buckets, None)
        return self.link.offer(bucket) if self._rank == 0 else None

    def lend_weight_bucket(self) -> Loan | None:
        return self.link.lend()

    def mismatch(self, batch: Batch) -> dict[int, float]:
        """By group of this share: the mean size of the gap between the sampler's logprobs and the policy's."""
        samples = samples_of(self._journal.read(batch, batch.group_ids[self._share.index :: self._share.count]))
        notes = self._ask(samples, {OLD_LOGPROBS: LogprobQuery("policy", Sampling())})
        gaps = (notes[x.id].columns[OLD_LOGPROBS] - x.columns[SAMPLER_LOGPROBS] for x in samples)
        return {x.group_id: float(abs(gap[x.loss_mask]).mean()) for x, gap in zip(samples, gaps, strict=True)}

    def begin_saving(self, progress: Progress, first_part: int, parts: int) -> None:
        """Returns as soon as the save before has ended. The files are written while later calls run."""
        self.check_saving(wait=True)
        write, began = self._trainer.snapshot(), time.monotonic()

        def write_own(folder: Path) -> Sequence[Path]:
            (folder / self._SUBFOLDER).mkdir(exist_ok=True)
            return write(folder / self._SUBFOLDER)

        def save() -> float:
            self._checkpoints.write_part(progress, write_own, first_part + self._rank, parts)
            return time.monotonic() - began

        self._saving = self._writer.submit(save)

    def check_saving(self, wait: bool) -> float:
        """The seconds that the last save took, or 0 until it has ended. Raises what it raised."""
        return self._saving.result() if self._saving is not None and (wait or self._saving.done()) else 0.0

    def load(self, folder: Path) -> None:
        self._trainer.load(folder / self._SUBFOLDER)

    def export(self, folder: Path) -> None:
        self._trainer.export(folder)
        if self._rank == 0:
            complete_model_folder(folder, self._recipe, self._setup.model)

    def export_adapter(self, folder: Path) -> None:
        self._trainer.export_adapter(folder)

    def sleep(self) -> None:
        self._trainer.sleep()

    def wake(self) -> None:
        self._trainer.wake()

    def _ask(self, samples: Sequence[Sample], queries: dict[str, LogprobQuery]) -> dict[str, Annotation]:
        """An episode that failed before its first turn has nothing to compute."""
        microbatches = pack_samples([sample for sample in samples if sample.num_trained], self._forward_packing)
        blanks = {sample.id: sample.spread(0) for sample in samples if not sample.num_trained}
        columns = {name: blanks | self._trainer.logprobs(microbatches, query) for name, query in queries.items()}
        return {sample.id: Annotation({name: columns[name][sample.id] for name in columns}) for sample in samples}

    def _is_own(self, update: Update) -> bool:
        return update.rates.keys() <= self._roles


class CriticWorker(TrainerWorker):
    role = "critic"
    _SUBFOLDER = "critic"
