"""One replica of the engine: in a process of its own, or on the ranks of a Megatron trainer."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from pawl.components.backends import build_engine
from pawl.components.data.dataset import Dataset
from pawl.components.engines.base import Engine
from pawl.components.episodes.building import build_director
from pawl.components.models.files import load_tokenizer
from pawl.components.recipe.rollout_rules import repeats
from pawl.components.records import Prompt
from pawl.components.rollout import Rollouts, RolloutSpec
from pawl.components.rollout_queue import Report, RolloutQueue
from pawl.components.trainers.base import Share
from pawl.infra.memory import if_out_of_memory
from pawl.infra.workers.compute import LOADING_ADVICE, prepare_process
from pawl.infra.workers.setup import WorkerSetup
from pawl.infra.workers.trainer import TrainerWorker
from pawl.infra.workers.weight_link import Loan, Manifest, WeightLink


@dataclass(frozen=True)
class Order:
    entry: str
    prompts: Sequence[Prompt] | range  # A range stands for those draws of the training rows.
    spec: RolloutSpec


class Replica:
    """It takes whole groups, so that a prompt is cached in one place."""

    def __init__(self, engine: Engine, share: Share, setup: WorkerSetup, rows: Dataset) -> None:
        self._engine, self._own_prompts = engine, slice(share.index, None, share.count)
        self._draw = partial(rows.draw, shuffle_seed=setup.recipe.shuffle_seed)
        decode = partial(rows.renderer.tokenizer.decode, skip_special_tokens=True)
        director = build_director(setup.recipe, setup.model, rows.renderer, setup.episode_code, share.index)
        self._rollouts, resumes = Rollouts(engine, decode, director), setup.on_gpu or not repeats(setup.recipe)
        self._queue = RolloutQueue(self._rollouts, setup.run_directory().journal, resumes, share.reports)

    @if_out_of_memory("sampling", "Lower rollout.engine.max_sequences, or in a new run rollout.max_new_tokens.")
    def work(self, orders: Sequence[Order], seconds: float, serves: bool) -> Report:
        """Take on these orders, and sample for about that long."""
        for order in orders:
            own = order.prompts[self._own_prompts]
            self._queue.add(order.entry, self._draw(own) if isinstance(own, range) else own, order.spec)
        return self._queue.work(seconds, serves)

    def commit_weights(self, version: int) -> None:
        self._rollouts.commit_weights(version)


@if_out_of_memory("loading the engine", LOADING_ADVICE)
class EngineWorker(Replica):
    def __init__(self, rank: int, size: int, setup: WorkerSetup, rows: Dataset) -> None:
        self._device, width = prepare_process(setup), setup.recipe.rollout.engine.tensor_parallel
        gpus = setup.engine_gpus[rank * width : (rank + 1) * width]
        decode = _tokenizer(setup, rows).decode
        engine = build_engine(
            setup.recipe, setup.model, self._device, decode, awaits_weights=True, gpus=gpus, sight=rows.renderer.sight
        )
        super().__init__(engine, Share(rank, size), setup, rows)
        self.link = WeightLink(setup, self._device)
        self._is_asleep = False

    @if_out_of_memory("sending weights to the engine", "Lower rollout.engine.weight_bucket_mb.")
    def load_weight_bucket(self, manifest: Manifest | None, loan: Loan | None) -> bool:
        """Returns False after the last bucket."""
        if manifest is not None:
            self._engine.load_weights(self.link.receive(manifest, loan))
            if self._device.type == "cuda":  # The trainer reuses the memory that it lent.
                torch.cuda.synchronize()
        return manifest is not None

    def sleep(self) -> None:
        if not self._is_asleep:
            self._rollouts.sleep()
        self._is_asleep = True

    def wake(self) -> None:
        if self._is_asleep:
            self._engine.wake()
        self._is_asleep = False


@if_out_of_memory("loading the trainer", LOADING_ADVICE)
class SamplingTrainerWorker(TrainerWorker, Replica):
    def __init__(self, rank: int, size: int, setup: WorkerSetup, rows: Dataset) -> None:
        TrainerWorker.__init__(self, rank, size, setup)
        from pawl.components.trainers.megatron.sampling import build_megatron_engine

        trainer: Any = self._trainer
        engine = build_megatron_engine(trainer, _tokenizer(setup, rows).decode, setup.recipe.rollout.engine)
        Replica.__init__(self, engine, self._share, setup, rows)


def _tokenizer(setup: WorkerSetup, rows: Dataset) -> Any:
    """The rows travel without it."""
    rows.renderer.tokenizer = load_tokenizer(setup.model.tokenizer_files, setup.recipe.model)
    return rows.renderer.tokenizer
