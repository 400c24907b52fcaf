"""The workers that run one rank of the trainer, or of a critic that is a separate model."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor

from pawl.components.algorithms.base import build_algorithm
from pawl.components.algorithms.offline import prepared_groups
from pawl.components.config.schema import Recipe
from pawl.components.core.handles import Batch, PackedBatch, Progress
from pawl.components.core.hardware import choose_dtype
from pawl.components.core.seeds import derive_seed
from pawl.components.core.work_meter import COMPUTED
from pawl.components.data.dataset import Dataset
from pawl.components.distillation.teacher_head import FrozenHead, TeacherHead
from pawl.components.errors import PawlError
from pawl.components.losses.base import Totals, sum_counts
from pawl.components.losses.custom import load_custom_functions
from pawl.components.losses.tally import Tally
from pawl.components.models.families.warnings import path_notes
from pawl.components.models.files import open_image_inputs
from pawl.components.packing.microbatches import Packing, lay_out, pack_samples
from pawl.components.packing.updates import plan_updates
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
from pawl.components.runs.backends import build_trainer, needs_process_group, trainer_settings
from pawl.components.runs.export import complete_adapter_folder, complete_model_folder
from pawl.components.trainers.base import LogprobQuery, UpdateResult
from pawl.infra.process.memory import if_out_of_memory
from pawl.infra.workers.compute import LOADING_ADVICE, join_ranks, prepare_process
from pawl.infra.workers.setup import Turn, WorkerSetup
from pawl.infra.workers.weight_link import Manifest, SharedBucket, WeightLink

_LONG_SAMPLE = "A sample longer than that goes through alone: if so, start a new run with a lower model.max_length."


@dataclass(frozen=True)
class TrainerInfo:
    device: str
    precision: str
    notes: list[str]  # Why the trainer is slower than it could be.


@if_out_of_memory("loading the trainer", f"{LOADING_ADVICE} With algorithm.kl_coef=0 no reference model is loaded.")
class TrainerWorker:
    """One trainer rank. Its methods read samples from the journal and write their results there."""

    role: Role = "policy"
    _SUBFOLDER = ""  # Where this model's files go within a checkpoint.

    def __init__(self, rank: int, size: int, setup: WorkerSetup) -> None:
        self._rank, self._setup, self._recipe = rank, setup, setup.recipe
        self._journal, self._checkpoints = setup.run_directory().journal, setup.run_directory().checkpoints
        if load_custom_functions(setup.recipe) != setup.algorithm.custom_code:
            raise PawlError("The file of your custom estimator or loss was edited during the run. Restore it, or fork.")
        device = prepare_process(setup)
        if in_group := needs_process_group(setup.recipe.train.backend, size):
            join_ranks(setup, rank, size)
        self._algorithm = build_algorithm(setup.recipe)
        files = setup.algorithm.critic if self.role == "critic" else setup.model.files
        assert files is not None
        image_inputs = open_image_inputs(setup.recipe, files.local_folder(), setup.run_directory().images)
        self._trainer = build_trainer(setup.recipe, files, device, self.role, image_inputs=image_inputs)
        self._roles = trainer_settings(setup.recipe, self.role).optimizers.keys()
        train, is_fast = setup.recipe.train, self._trainer.slow_reason is None
        keys = image_inputs.keys if image_inputs else None
        self._packing = Packing(
            train.microbatch_tokens, is_fast, train.packing, computes_prefix_once=not in_group, keys=keys
        )
        self._dp_shard = self._trainer.dp_shard
        self._shard_rows = slice(self._dp_shard.index, None, self._dp_shard.count)
        self._forward_packing = replace(self._packing, budget=train.logprob_tokens or train.microbatch_tokens)
        self._buckets: Iterator[dict[str, Tensor]] = iter(())
        self.link = WeightLink(setup, device)
        self._writer = ThreadPoolExecutor(1, "pawl-checkpoint")
        self._teacher_heads: dict[int, TeacherHead] = {}
        self._saving: Future[float] | None = None

    def describe(self) -> TrainerInfo:
        dtype = choose_dtype(self._recipe.model.precision, self._trainer.device)
        name = "critic" if self.role == "critic" else "trainer"
        notes = path_notes(name, self._trainer.slow_reason, self._trainer.kernel_notes)
        return TrainerInfo(self._trainer.device.type, str(dtype).removeprefix("torch."), notes)

    @if_out_of_memory("loading a teacher's last layer", LOADING_ADVICE)
    def load_teacher_head(self, host: int, head: FrozenHead) -> None:
        head = head.to(self._trainer.device)
        for index, teacher in enumerate(self._setup.algorithm.teachers):
            if teacher.host == host:
                self._teacher_heads[index] = TeacherHead(index, self._recipe.teachers[index], head, teacher.matrix)
        self._teacher_heads = dict(sorted(self._teacher_heads.items()))
        self._algorithm = build_algorithm(self._recipe, list(self._teacher_heads.values()))

    @if_out_of_memory("computing logprobs", f"Lower train.logprob_tokens. {_LONG_SAMPLE}")
    def logprob(self, entry: str, batch: Batch, queries: dict[str, LogprobQuery]) -> None:
        groups = self._journal.read(batch, batch.group_ids[self._shard_rows])
        notes = self._compute_logprobs(samples_of(groups), queries)
        if self._dp_shard.reports:
            self._journal.write_annotations(entry, groups, notes)

    def advantage(self, entry: str, batch: Batch) -> dict[str, float]:
        assert self._algorithm.estimator is not None
        groups = self._journal.read(batch, with_routes=False)
        estimate = self._algorithm.estimator(samples_of(groups), self._trainer.device)
        self._journal.write_annotations(entry, groups, estimate.notes)
        return estimate.metrics

    def pack(self, batch: Batch, recipe: Recipe, total_steps: int, updates: list[Update] | None) -> Plan:
        """Plan this pool's updates under the step's `recipe`. A replay passes the `updates` that the step first had."""
        samples, algorithm = (
            {x.id: x for x in samples_of(self._journal.read(batch, with_routes=False))},
            build_algorithm(recipe),
        )
        if updates is None:
            updates = plan_updates(list(samples), recipe, batch.step, total_steps) if recipe.mode == "train" else []
        shards = self._dp_shard.count
        return [
            (u, lay_out([samples[id] for id in u.sample_ids], algorithm.loss_of(u.rates), self._packing, shards))
            for u in filter(self._belongs_here, updates)
        ]

    @if_out_of_memory("training", f"Lower train.microbatch_tokens. {_LONG_SAMPLE}")
    def train(self, packed: PackedBatch, recipe: Recipe) -> list[UpdateResult]:
        """Apply this pool's updates of the packed batch, and return the result of each."""
        settings, shard, results, is_first = trainer_settings(recipe, self.role), self._dp_shard.index, [], True
        plan = self._journal.plan(packed)
        COMPUTED.begin(sum(len(ids) for u, x in plan if self._belongs_here(u) for ids in x.microbatches[shard]))
        for index, (update, layout) in enumerate(plan):
            if self._belongs_here(update):
                groups = self._journal.read(packed.batch, layout.group_ids[shard], with_teacher_outputs=True)
                samples = {sample.id: sample for sample in samples_of(groups)}
                microbatches = [[samples[id] for id in ids] for ids in layout.microbatches[shard]]
                algorithm = build_algorithm(recipe, list(self._teacher_heads.values()), is_first)
                loss, is_first = algorithm.loss_of(update.rates), is_first and "policy" not in update.rates
                seed = derive_seed(recipe.seed, "dropout", packed.batch.step, index)
                self._trainer.configure(replace(settings.with_weight_decays(update.weight_decays), seed=seed))
                result = self._trainer.update(microbatches, loss, layout.totals, algorithm.sampling, update.rates)
                results.append(result if self._dp_shard.reports else replace(result, tally=Tally()))
        return results

    @if_out_of_memory("validating", f"Lower train.logprob_tokens. {_LONG_SAMPLE}")
    def measure_mismatches(self, groups: Sequence[Group]) -> dict[str, float]:
        """Return what the mismatched samples of this data-parallel shard add to the loss's totals."""
        samples = [sample for sample in samples_of(groups[self._shard_rows]) if not sample.weight]
        notes = self._compute_logprobs(samples, self._algorithm.queries)
        counts = sum_counts(self._algorithm.loss, (sample.annotated(notes[sample.id]) for sample in samples))
        return counts if self._dp_shard.reports else {}

    @if_out_of_memory("validating", f"Lower train.logprob_tokens. {_LONG_SAMPLE}")
    def evaluate(self, rows: Sequence[Group] | Batch, measured: Totals) -> tuple[Tally, float]:
        """Return the summed loss of this data-parallel shard, and the number of tokens or pairs in that sum.

        `measured` is the sum of `measure_mismatches` over all the held-out rows.
        """
        if isinstance(rows, Batch):
            groups = self._journal.read(rows, rows.group_ids[self._shard_rows], with_teacher_outputs=True)
        else:
            groups = list(rows[self._shard_rows])
        samples, loss = [sample for sample in samples_of(groups) if sample.weight], self._algorithm.loss
        notes, counts = self._compute_logprobs(samples, self._algorithm.queries), sum_counts(loss, samples)
        packing = replace(self._forward_packing, whole_groups=loss.needs_whole_groups)
        microbatches = pack_samples([sample.annotated(notes[sample.id]) for sample in samples], packing)
        COMPUTED.begin(len(samples))
        totals = {**dict.fromkeys(counts, 1.0), **measured}
        tally = self._trainer.evaluate(microbatches, loss, totals, self._algorithm.sampling)
        return (tally, sum(counts.values())) if self._dp_shard.reports else (Tally(), 0.0)

    def next_weight_bucket(self, is_first: bool) -> Manifest | None:
        """Gather the next bucket, which needs all ranks. Rank 0 returns its manifest, or None after the last bucket."""
        if is_first:
            self._buckets = self._trainer.weight_buckets(self._recipe.rollout.engine.weight_bucket_mb << 20)
        bucket = next(self._buckets, None)
        return self.link.offer(bucket) if self._rank == 0 else None

    def share_weight_bucket(self) -> SharedBucket | None:
        return self.link.share_bucket()

    def mismatch(self, batch: Batch) -> dict[int, float]:
        """Return, for each group of this shard, the mean absolute gap between the sampler's and trainer's logprobs."""
        samples = samples_of(self._journal.read(batch, batch.group_ids[self._shard_rows]))
        notes = self._compute_logprobs(samples, {OLD_LOGPROBS: LogprobQuery("policy", Sampling())})
        gaps = (notes[x.id].columns[OLD_LOGPROBS] - x.columns[SAMPLER_LOGPROBS] for x in samples)
        return {x.group_id: float(abs(gap[x.loss_mask]).mean()) for x, gap in zip(samples, gaps, strict=True)}

    def begin_saving(self, progress: Progress, first_part: int, parts: int) -> None:
        """Wait for the previous save, take a snapshot, and write it in the background while later calls run."""
        self.check_saving(wait=True)
        write, began = self._trainer.snapshot(), time.monotonic()

        def write_files(folder: Path) -> Sequence[Path]:
            (folder / self._SUBFOLDER).mkdir(exist_ok=True)
            return write(folder / self._SUBFOLDER)

        def save() -> float:
            self._checkpoints.write_part(progress, write_files, first_part + self._rank, parts)
            return time.monotonic() - began

        self._saving = self._writer.submit(save)

    def check_saving(self, wait: bool) -> float:
        """Return the seconds that the last save took, or 0 while it is running. If it failed, raise its error."""
        return self._saving.result() if self._saving is not None and (wait or self._saving.done()) else 0.0

    def load(self, folder: Path) -> None:
        self._trainer.load(folder / self._SUBFOLDER)

    def export(self, folder: Path) -> None:
        self._trainer.export(folder)
        if self._rank == 0:
            complete_model_folder(folder, self._recipe, self._setup.model)

    def export_adapter(self, folder: Path) -> None:
        self._trainer.export_adapter(folder)
        if self._rank == 0:
            complete_adapter_folder(folder, self._recipe, self._setup.model)

    def take_turn(self, turn: Turn) -> None:
        (self._trainer.sleep if turn == "none" else self._trainer.wake)()

    def _compute_logprobs(
        self, samples: Sequence[Sample], queries: Mapping[str, LogprobQuery]
    ) -> dict[str, Annotation]:
        """Compute a column for each query. An episode that failed before its first turn gets zeros."""
        COMPUTED.begin(sum(query.covers(sample) for query in queries.values() for sample in samples))
        columns, packed = {}, {}
        for name, query in queries.items():
            if query.of_mismatches not in packed:
                packed[query.of_mismatches] = pack_samples([*filter(query.covers, samples)], self._forward_packing)
            blanks = {sample.id: sample.spread(0) for sample in samples if not query.covers(sample)}
            columns[name] = blanks | self._trainer.logprobs(packed[query.of_mismatches], query)
        return {sample.id: Annotation({name: columns[name][sample.id] for name in columns}) for sample in samples}

    def _belongs_here(self, update: Update) -> bool:
        return update.rates.keys() <= self._roles


class OfflineTrainerWorker(TrainerWorker):
    """A trainer rank that also tokenises its part of each step's rows, so that the driver does not have to."""

    def __init__(self, rank: int, size: int, setup: WorkerSetup, rows: Dataset) -> None:
        super().__init__(rank, size, setup)
        setup.attach_tokenizer(rows)
        self._rows, self._rank_rows = rows, slice(rank, None, size)

    def load_rows(self, entry: str, draws: Sequence[int]) -> Counter[str]:
        """Write this rank's rows to the journal, and return token counts to be summed over the ranks."""
        algorithm, counts = build_algorithm(self._recipe), Counter[str]()
        for group in prepared_groups(algorithm, self._rows, draws, self._recipe.shuffle_seed, self._rank_rows):
            self._journal.write_group(entry, group)
            counts["total_tokens"] += sum(len(sample.token_ids) for sample in group.samples if sample.weight)
            counts["global_valid_toks"] += sum(sample.num_trained for sample in group.samples if sample.weight)
        return counts


class CriticWorker(TrainerWorker):
    role = "critic"
    _SUBFOLDER = "critic"
