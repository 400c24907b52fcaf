"""Bringing the engines up to the trainer's weights. The driver holds only references."""

from typing import Any
from uuid import uuid4

from pawl.infra.pool import Pool
from pawl.infra.workers import meeting
from pawl.infra.workers.engine import EngineWorker
from pawl.infra.workers.trainer import TrainerWorker


def link(trainers: Pool[TrainerWorker], engines: Pool[Any], others: list[int], single_node: bool) -> None:
    """Form a group of the trainer's first rank and these replicas, which are on other devices."""
    name, size = uuid4().hex, len(others) + 1
    place = None if single_node else trainers.submit(0, _listen)
    joining = [engines.submit(replica, _join, name, place, rank, size) for rank, replica in enumerate(others, 1)]
    engines.wait([trainers.submit(0, _join, name, place, 0, size), *joining], _join)


def send_buckets(trainers: Pool[TrainerWorker], engines: Pool[Any], beside: int | None) -> None:
    """The replica `beside` the trainer's first rank reads that rank's memory."""
    more, is_first = [True], True
    while all(more):
        manifest, *others = (
            trainers.submit(n, TrainerWorker.next_weight_bucket, is_first) for n in range(len(trainers))
        )
        loans = {} if beside is None else {beside: trainers.submit(0, TrainerWorker.lend_weight_bucket)}
        loading = [
            engines.submit(n, EngineWorker.load_weight_bucket, manifest, loans.get(n)) for n in range(len(engines))
        ]
        # Together, since the first rank may be waiting for one that has failed.
        more, is_first = engines.wait([*loading, *others], EngineWorker.load_weight_bucket)[: len(engines)], False


def _listen(_: object) -> str:
    return meeting.listen()


def _join(worker: TrainerWorker | EngineWorker, name: str, place: str | None, rank: int, size: int) -> None:
    worker.link.join(name, place, rank, size)
