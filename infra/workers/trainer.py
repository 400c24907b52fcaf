"""One rank of the trainer."""

import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from pawl.components.algorithm import build_algorithm
from pawl.components.backends import build_trainer
from pawl.components.handles import Batch, PackedBatch, Progress
from pawl.components.models.files import load_tokenizer, write_stop_tokens
from pawl.components.models.hardware import choose_dtype
from pawl.components.packing.microbatches import pack_samples
from pawl.components.packing.plan import lay_out, split_into_updates
from pawl.components.recipe.schema import Recipe
from pawl.components.records import ADVANTAGES, Annotation, Plan, Update, samples_of
from pawl.components.trainers.base import UpdateResult
from pawl.infra.memory import if_out_of_memory
from pawl.infra.workers.compute import LOADING_ADVICE, WireBucket, join_ranks, prepare_process, to_wire
from pawl.infra.workers.setup import WorkerSetup

_LONG_SAMPLE = "A sample longer than that goes through alone: if so, start a new run with a lower model.max_length."


@dataclass(frozen=True)
class TrainerInfo:
    device: str
    precision: str
    slow_reason: str | None


@if_out_of_memory("loading the trainer", f"{LOADING_ADVICE} With algorithm.kl_coef=0 no reference model is loaded.")
class TrainerWorker:
    def __init__(self, rank: int, size: int, setup: WorkerSetup) -> None:
        self._rank, self._size, self._setup, self._recipe = rank, size, setup, setup.recipe
        self._journal, self._checkpoints = setup.run_directory().journal, setup.run_directory().checkpoints
        device = prepare_process(setup)
        if size > 1:
            join_ranks(setup, rank, size)
        self._algorithm = build_algorithm(setup.recipe)
        self._trainer = build_trainer(setup.recipe, setup.model.files, device)
        self._shares = self._trainer.slow_reason is None
        self._buckets: Iterator[WireBucket] = iter(())
        self._writer = ThreadPoolExecutor(1, "pawl-checkpoint")
        self._saving: Future[float] | None = None

    def describe(self) -> TrainerInfo:
        dtype = choose_dtype(self._recipe.model.precision, self._trainer.device)
        return TrainerInfo(self._trainer.device.type, str(dtype).removeprefix("torch."), self._trainer.slow_reason)

    @if_out_of_memory("computing logprobs", f"Lower train.logprob_tokens. {_LONG_SAMPLE}")
    def logprob(self, entry: str, batch: Batch) -> None:
        groups = self._journal.read(batch, batch.group_ids[self._rank :: self._size])
        samples, train = samples_of(groups), self._recipe.train
        microbatches = pack_samples(samples, train.logprob_tokens or train.microbatch_tokens, self._shares)
        columns = {name: self._trainer.logprobs(microbatches, query) for name, query in self._algorithm.queries.items()}
        notes = {sample.id: Annotation({name: columns[name][sample.id] for name in columns}) for sample in samples}
        self._journal.write_annotations(entry, groups, notes)

    def advantage(self, entry: str, batch: Batch) -> None:
        groups = self._journal.read(batch)
        samples = samples_of(groups)
        columns = self._algorithm.estimator(samples, self._trainer.device)
        notes = {sample.id: Annotation({ADVANTAGES: column}) for sample, column in zip(samples, columns, strict=True)}
        self._journal.write_annotations(entry, groups, notes)

    def pack(self, batch: Batch, recipe: Recipe, updates: list[Update] | None) -> Plan:
        """`recipe` is the step's own. `updates` are those that it had when it was first trained, for a replay."""
        samples = {sample.id: sample for sample in samples_of(self._journal.read(batch))}
        if updates is None:
            updates = split_into_updates(list(samples.values()), recipe.train) if recipe.mode == "train" else []
        loss, budget = build_algorithm(recipe).loss, self._recipe.train.microbatch_tokens
        return [
            (u, lay_out([samples[id] for id in u.sample_ids], loss, budget, self._size, self._shares)) for u in updates
        ]

    @if_out_of_memory("training", f"Lower train.microbatch_tokens. {_LONG_SAMPLE}")
    def train(self, packed: PackedBatch, recipe: Recipe) -> list[UpdateResult]:
        loss, sampling = build_algorithm(recipe).loss, recipe.rollout.sampling
        self._trainer.configure(recipe.train)
        results = []
        for update, layout in self._journal.plan(packed):
            groups = self._journal.read(packed.batch, layout.group_ids[self._rank])
            samples = {sample.id: sample for sample in samples_of(groups)}
            microbatches = [[samples[id] for id in ids] for ids in layout.microbatches[self._rank]]
            results.append(self._trainer.update(microbatches, loss, layout.totals, sampling, update.lr))
        return results

    def next_weight_bucket(self, is_first: bool) -> WireBucket | None:
        """None after the last bucket."""
        if is_first:
            limit = self._recipe.rollout.engine.weight_bucket_mb << 20
            self._buckets = map(to_wire, self._trainer.weight_buckets(limit))
        return next(self._buckets, None)

    def begin_saving(self, progress: Progress) -> None:
        """Returns as soon as the save before has ended. The files are written while later calls run."""
        self.check_saving(wait=True)
        write, began = self._trainer.snapshot(), time.monotonic()

        def save() -> float:
            self._checkpoints.write_part(progress, write, self._rank, self._size)
            return time.monotonic() - began

        self._saving = self._writer.submit(save)

    def check_saving(self, wait: bool) -> float:
        """The seconds that the last save took, or 0 until it has ended. Raises what it raised."""
        return self._saving.result() if self._saving is not None and (wait or self._saving.done()) else 0.0

    def load(self, folder: Path) -> None:
        self._trainer.load(folder)

    def export(self, folder: Path) -> None:
        self._trainer.export(folder)
        if self._rank == 0:
            load_tokenizer(self._setup.model.tokenizer_files, self._recipe.model).save_pretrained(folder)
            write_stop_tokens(folder, (*self._setup.model.stop_token_ids, *self._recipe.rollout.stop_token_ids))

    def sleep(self) -> None:
        self._trainer.sleep()

    def wake(self) -> None:
        self._trainer.wake()
