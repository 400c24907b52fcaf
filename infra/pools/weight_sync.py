"""Keeps the engines' weights equal to the trainer's. The tensors never pass through the driver."""

from collections.abc import Callable, Collection
from typing import Any
from uuid import uuid4

from pawl.components.core.handles import Progress
from pawl.components.engines import engine_spec
from pawl.infra.cluster.placement import Placement
from pawl.infra.pools.colocation import Colocation
from pawl.infra.pools.pool import Pool
from pawl.infra.pools.sampler import Sampler
from pawl.infra.workers import rendezvous
from pawl.infra.workers.engine import EngineWorker, Replica, SamplingTrainerWorker
from pawl.infra.workers.setup import WorkerSetup
from pawl.infra.workers.trainer import TrainerWorker


class WeightSync:
    """Tracks which step the trainer's weights are at and whether the engines have them, and sends them if not."""

    def __init__(
        self,
        trainer: Pool[TrainerWorker],
        engine: Pool[Any],
        sampler: Sampler,
        colocation: Colocation,
        placement: Placement,
        setup: WorkerSetup,
    ) -> None:
        self._trainer, self._engine, self._sampler, self._colocation = trainer, engine, sampler, colocation
        self._placement, self._setup = placement, setup
        self.trainer_at: Progress | None = None  # Also the critic's. None during an update, and before loading.
        self.is_current = False  # Whether the engines have the trainer's weights.
        self._version = 0  # The step of the weights that the engines were last sent.
        self._is_probed = placement.shares_weights  # Whether the engines have shown that an update reaches them.
        self._is_linked = False  # Whether the trainer and the engines have formed their process group.
        self._is_sending = False

    def mark_training(self) -> None:
        """Record that an update has begun. If it fails, the trainer is between steps and has to be reloaded."""
        self.trainer_at = None

    def mark_trained(self, progress: Progress, weights_changed: bool) -> None:
        """Record that the trainer has reached a step, by training or by loading a checkpoint."""
        self.trainer_at = progress
        self.is_current = self.is_current and not weights_changed

    def mark_lost(self, pools: Collection[Pool[Any]]) -> None:
        """Record that these pools lack workers. Call it just before the new ones start."""
        if self._trainer in pools:
            self.trainer_at = None
        if self._trainer in pools or self._engine in pools:
            # A new trainer and new built-in engines all hold the base model. An external engine starts without weights.
            all_are_new = self._trainer in pools and self._engine.is_empty
            self.is_current = all_are_new and not engine_spec(self._setup.recipe).is_external
            self._is_probed, self._is_linked = self._placement.shares_weights, False

    def ensure_current(self, step: int, probe: Callable[[], None]) -> None:
        """Send the trainer's weights if the engines lack them. For new engines, `probe` checks that they arrived."""
        if not self.is_current:
            self._send(step)
            if not self._is_probed:
                probe()
                self._is_probed = step > 0  # At step 0, a transfer that did nothing could pass the probe.

    def wake_engine(self) -> None:
        """Make the engines ready to sample. If they slept, they dropped their weights and are sent them again."""
        if not self._colocation.can_sample(self._engine):
            self._send(self._version)
        self._colocation.wake(self._engine, "sample")

    def abort_transfer(self) -> None:
        """After a worker's death, stop the pools that an unfinished transfer has left unusable."""
        if self._is_sending:
            self._engine.stop()
            if self._placement.on_gpu and self._is_linked:  # NCCL waits for a dead peer, whereas gloo gives up.
                self._trainer.stop()
        self._is_sending = False

    def _send(self, version: int) -> None:
        with self._sampler.paused():
            self._colocation.wake(self._engine, "sample")
            self._is_sending = True
            if not self._placement.trainer_samples:
                self._send_buckets(self._link())
            elif not self._placement.shares_weights:
                self._engine.call(SamplingTrainerWorker.copy_weights)
            self._engine.call(Replica.commit_weights, version)
            self.is_current, self._is_sending, self._version = True, False, version

    def _link(self) -> int | None:
        """Join trainer rank 0 and the replicas on other devices in a group. Return the replica on rank 0's device."""
        if self._setup.recipe.rollout.engine.weight_transport == "files":
            return None
        source, bundles = self._placement.trainers[0], self._placement.engines
        remote = [replica for replica, bundle in enumerate(bundles) if bundle != source]
        if remote and not self._is_linked:
            self._is_linked = True
            address = None if self._setup.single_node else self._trainer.submit_function(0, rendezvous.listen)
            group = uuid4().hex, address, len(remote) + 1
            joining = [self._engine.submit(replica, _join, rank, *group) for rank, replica in enumerate(remote, 1)]
            self._engine.wait([self._trainer.submit(0, _join, 0, *group), *joining], _join)
        return bundles.index(source) if source in bundles else None

    def _send_buckets(self, local_replica: int | None) -> None:
        """Send the weights one bucket at a time. `local_replica` reads them from the memory of trainer rank 0."""
        trainer, engine, load = self._trainer, self._engine, EngineWorker.load_weight_bucket
        has_more, is_first = [True], True
        while all(has_more):
            manifest, *other_ranks = trainer.submit_all(TrainerWorker.next_weight_bucket, is_first)
            shared = None if local_replica is None else trainer.submit(0, TrainerWorker.share_weight_bucket)
            loading = [
                engine.submit(replica, load, manifest, shared if replica == local_replica else None)
                for replica in range(len(engine))
            ]
            # Wait for the other ranks too, since rank 0 may be waiting for one of them that has failed.
            has_more, is_first = engine.wait([*loading, *other_ranks], load)[: len(engine)], False


def _join(worker: TrainerWorker | EngineWorker, rank: int, name: str, address: str | None, size: int) -> None:
    worker.link.join(name, address, rank, size)
