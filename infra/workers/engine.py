"""The workers that run one replica of the inference engine, in its own process or inside the trainer's."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch

from pawl.components.data.dataset import Dataset
from pawl.components.engines.base import Engine
from pawl.components.engines.capabilities import can_share_weights, sampling_is_deterministic
from pawl.components.models.families.warnings import path_notes
from pawl.components.records import Prompt, RolloutSpec
from pawl.components.rollout.episode_scheduler import build_episode_scheduler
from pawl.components.rollout.generation import Rollouts
from pawl.components.rollout.queue import QueueReport, RolloutQueue
from pawl.components.runs.backends import build_engine, build_engine_on
from pawl.components.trainers.base import DpShard
from pawl.infra.process.memory import if_out_of_memory, include_child
from pawl.infra.workers.compute import LOADING_ADVICE, prepare_process
from pawl.infra.workers.gym import GymProcess
from pawl.infra.workers.setup import Turn, WorkerSetup
from pawl.infra.workers.trainer import TrainerWorker
from pawl.infra.workers.weight_link import Manifest, SharedBucket, WeightLink


@dataclass(frozen=True)
class RolloutJob:
    """A request to sample a group for each prompt, and to write the groups to a journal entry."""

    entry: str
    prompts: Sequence[Prompt] | Sequence[int]  # Numbers stand for those draws of the training rows.
    spec: RolloutSpec


class Replica:
    """The sampling side of a worker. Each replica takes whole groups, so that only one replica caches a prompt."""

    def __init__(self, engine: Engine, shard: DpShard, setup: WorkerSetup, rows: Dataset) -> None:
        self._engine, self._own_prompts = engine, slice(shard.index, None, shard.count)
        self._draw = partial(rows.draw, shuffle_seed=setup.recipe.shuffle_seed)
        decode = partial(rows.renderer.tokenizer.decode, skip_special_tokens=True)
        scheduler = build_episode_scheduler(
            setup.recipe, setup.model, rows.renderer, setup.episode_code, shard.index, GymProcess
        )
        self._rollouts = Rollouts(engine, decode, scheduler)
        resumes = setup.on_gpu or not sampling_is_deterministic(setup.recipe)
        self._queue = RolloutQueue(self._rollouts, setup.run_directory().journal, resumes, shard.reports)
        self._engine_is_awake = True

    @if_out_of_memory("sampling", "Lower rollout.engine.max_sequences, or in a new run rollout.max_new_tokens.")
    def work(self, jobs: Sequence[RolloutJob], seconds: float, serves: bool) -> QueueReport:
        """Queue this replica's part of the jobs, and sample for about `seconds`. `serves` keeps the endpoint open."""
        for job in jobs:
            own = job.prompts[self._own_prompts]
            prompts = [prompt if isinstance(prompt, Prompt) else self._draw([prompt])[0] for prompt in own]
            self._queue.add(job.entry, prompts, job.spec)
        return self._queue.work(seconds, serves)

    def commit_weights(self, version: int) -> None:
        self._rollouts.commit_weights(version)

    def engine_notes(self) -> list[str]:
        """Return notes for the user on why the built-in engine is slower than it could be."""
        from pawl.components.engines.native.builtin import SharedWeightsEngine  # Slow, and the driver does not need it.

        if not isinstance(self._engine, SharedWeightsEngine):
            return []
        return path_notes("engine", self._engine.model.slow_reason, self._engine.model.kernels.notes)

    def _set_engine_awake(self, is_awake: bool) -> None:
        if is_awake != self._engine_is_awake:
            (self._engine.wake if is_awake else self._rollouts.sleep)()
        self._engine_is_awake = is_awake


@if_out_of_memory("loading the engine", LOADING_ADVICE)
class EngineWorker(Replica):
    """A replica in a process of its own, which receives weights from the trainer through a `WeightLink`."""

    def __init__(self, rank: int, size: int, setup: WorkerSetup, rows: Dataset) -> None:
        self._device, width = prepare_process(setup), setup.recipe.rollout.engine.tensor_parallel
        gpus = setup.engine_gpus[rank * width : (rank + 1) * width]
        decode, images = setup.attach_tokenizer(rows).decode, rows.renderer.image_inputs
        engine = build_engine(
            setup.recipe, setup.model, self._device, decode, awaits_weights=True, gpus=gpus, image_inputs=images
        )
        if process := getattr(getattr(engine, "inner", engine), "process", None):  # It holds the weights and cache.
            include_child(process.pid, process.take_gpu_peak)
        super().__init__(engine, DpShard(rank, size), setup, rows)
        self.link = WeightLink(setup, self._device)

    @if_out_of_memory("sending weights to the engine", "Lower rollout.engine.weight_bucket_mb.")
    def load_weight_bucket(self, manifest: Manifest | None, shared: SharedBucket | None) -> bool:
        """Load one bucket of weights into the engine. After the last bucket, `manifest` is None: return False."""
        if manifest is None:
            self.link.release()
        else:
            self._engine.load_weights(self.link.receive(manifest, shared))
            if self._device.type == "cuda":  # The trainer reuses the memory that it shared.
                torch.cuda.synchronize()
        return manifest is not None

    def take_turn(self, turn: Turn) -> None:
        self._set_engine_awake(turn != "none")


@if_out_of_memory("loading the trainer and the engine", LOADING_ADVICE)
class SamplingTrainerWorker(TrainerWorker, Replica):
    """A trainer rank that also samples: from the trainer's weights if it can share them, and otherwise from a copy."""

    def __init__(self, rank: int, size: int, setup: WorkerSetup, rows: Dataset) -> None:
        TrainerWorker.__init__(self, rank, size, setup)
        recipe, decode, trainer = setup.recipe, setup.attach_tokenizer(rows).decode, self._trainer
        self._shares_weights = can_share_weights(recipe, size)
        if self._shares_weights:
            Replica.__init__(self, build_engine_on(trainer, recipe, decode), self._dp_shard, setup, rows)
        else:
            engine = build_engine(recipe, setup.model, trainer.device, decode, image_inputs=rows.renderer.image_inputs)
            Replica.__init__(self, engine, DpShard(rank, size), setup, rows)

    @if_out_of_memory("copying weights to the engine", "Lower rollout.engine.weight_bucket_mb.")
    def copy_weights(self) -> None:
        """Copy the trainer's weights into this rank's engine. Every rank gathers each full weight anyway."""
        for bucket in self._trainer.weight_buckets(self._recipe.rollout.engine.weight_bucket_mb << 20):
            self._engine.load_weights(bucket)

    def take_turn(self, turn: Turn) -> None:
        if turn == "sample":
            self._trainer.sleep(keeps_policy=self._shares_weights)
        self._set_engine_awake(turn in ("sample", "both"))
        if turn != "sample":
            super().take_turn(turn)
