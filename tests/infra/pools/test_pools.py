import os
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from pawl.components.errors import OutOfMemoryError, PawlError
from pawl.components.storage.run_directory import RunDirectory
from pawl.infra.cluster.file_staging import FileStager
from pawl.infra.cluster.placement import plan_placement
from pawl.infra.cluster.ray_cluster import cluster_hardware
from pawl.infra.cluster.reservation import Reservation
from pawl.infra.pools.pool import PoolContext
from pawl.infra.pools.run_pools import Pools
from pawl.infra.process.memory import if_out_of_memory
from pawl.infra.process.stop import Stop


@pytest.fixture
def probe():
    class Probe:  # Defined here, so that Ray sends it by value.
        def __init__(self, rank, size):
            self.calls = []

        def variable(self, name):
            return os.environ.get(name)

        @if_out_of_memory("probing", "Lower probe.size.")
        def allocate(self, size):
            self.calls.append(size)
            return len(b"x" * size)

        def history(self):
            return self.calls

        def die(self):
            os._exit(1)

    return Probe


@pytest.fixture
def pools(cluster, recipe_with, probe, tmp_path):
    @contextmanager
    def place(*overrides):
        recipe = recipe_with(*overrides)
        placement = plan_placement(recipe, cluster_hardware())
        stop = Stop()
        reservation = Reservation([placement.bundles], stop, print)
        stager = FileStager(RunDirectory(tmp_path), list, stop, print)
        placed = Pools(placement, PoolContext(reservation, stager, tmp_path, stop), SimpleNamespace(recipe=recipe))
        try:
            placed.take_devices()
            for pool in placed.all:
                pool.wait(pool.start(probe), probe)
            yield placed
        finally:
            reservation.release()

    return place


@pytest.mark.parametrize("colocate", [True, False])
def test_trainer_and_engine_share_gpus_or_have_their_own(pools, probe, colocate):
    apart = "rollout.engine.weight_transport=files"  # Otherwise a colocated engine is in the trainer's process.
    with pools("resources.gpus_per_node=auto", f"resources.colocate={colocate}", apart) as placed:
        trainers, engines = (pool.call(probe.variable, "CUDA_VISIBLE_DEVICES") for pool in placed.all[:2])
    assert len(set(trainers if colocate else trainers + engines)) == 2
    assert (trainers == engines) == colocate


def test_memory_is_measured_and_running_out_or_dying_is_explained(pools, probe):
    with pools() as placed:
        pool = placed.grader
        pool.call(probe.allocate, 300_000_000)
        assert pool.take_peak() - pool.take_peak() > 200_000_000
        with pytest.raises(OutOfMemoryError, match=r"while probing\. Lower probe\.size"):
            pool.call(probe.allocate, 1 << 60)
        assert pool.call(probe.history) == [[300_000_000, 1 << 60]]
        with pytest.raises(PawlError, match="grader pool died"):
            pool.call(probe.die)
        assert placed.stop_lost() == ["grader"]


def test_the_engine_may_have_its_own_interpreter(pools, probe, tmp_path):
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nWRAPPED=yes exec {sys.executable} "$@"\n')
    python.chmod(0o755)
    with pools(f"rollout.engine.python={python}") as placed:
        assert [pool.call(probe.variable, "WRAPPED") for pool in placed.all] == [[None], ["yes"], [None]]
