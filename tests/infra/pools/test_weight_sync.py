"""The states of `WeightSync` and `Colocation`, on pools that only record what they are asked to do."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from pawl.components.core.handles import Progress
from pawl.components.errors import PawlError, WorkerLostError
from pawl.infra.cluster.placement import Hardware, plan_placement
from pawl.infra.pools.colocation import Colocation
from pawl.infra.pools.weight_sync import WeightSync

APART, GPUS = "resources.colocate=false", "resources.gpus_per_node=auto"


class FakePool:
    """A pool of one worker. It dies at the call that `dies_in` names."""

    def __init__(self):
        self.is_up, self.calls, self.dies_in = False, [], None

    def __len__(self):
        return 1

    @property
    def is_empty(self):
        return not self.is_up

    def submit(self, rank, method, *args):
        self.calls.append((method.__name__, *args))
        if method.__name__ == self.dies_in:
            raise WorkerLostError("It died.")

    def call(self, method, *args):
        return [self.submit(0, method, *args)]

    submit_all = call

    def wait(self, references, method):
        return [False] * len(references)  # No further bucket follows.

    def stop(self):
        self.is_up = False

    def arguments_of(self, name):
        return [call[1] for call in self.calls if call[0] == name]


class Rig:
    """A `WeightSync` whose workers have just started, at step 0."""

    def __init__(self, recipe):
        placement = plan_placement(recipe, [Hardware(cpus=16, gpus=2)])
        self.trainer, self.colocation, self.probes = FakePool(), Colocation(placement), []
        self.engine = self.trainer if placement.trainer_samples else FakePool()
        sampler, setup = SimpleNamespace(paused=nullcontext), SimpleNamespace(recipe=recipe, single_node=True)
        self.sync = WeightSync(self.trainer, self.engine, sampler, self.colocation, placement, setup)
        self.restart(self.trainer, self.engine)
        self.sync.mark_trained(Progress(), weights_changed=False)

    def restart(self, *pools):
        for pool in pools:
            pool.stop()
        self.sync.mark_lost(pools)
        for pool in pools:
            pool.is_up, pool.dies_in = True, None
        self.colocation.mark_started(pools)

    def train(self, step):
        self.colocation.wake(self.trainer, "train")
        self.sync.mark_training()
        self.sync.mark_trained(Progress(step), weights_changed=True)

    def ensure_current(self, step):
        self.sync.ensure_current(step, lambda: self.probes.append(step))

    @property
    def versions(self):
        return self.engine.arguments_of("commit_weights")

    @property
    def links(self):
        return len(self.trainer.arguments_of("_join"))


@pytest.fixture
def rig_with(recipe_with):
    return lambda *overrides: Rig(recipe_with(*overrides))


def test_weights_are_sent_once_for_each_change_and_linked_and_probed_once(rig_with):
    rig = rig_with(APART)
    rig.ensure_current(0)
    for step in (1, 2):
        rig.train(step)
        rig.ensure_current(step)
        rig.ensure_current(step)
    rig.sync.mark_trained(Progress(3), weights_changed=False)
    rig.ensure_current(3)
    assert (rig.versions, rig.probes, rig.links) == ([1, 2], [1], 1)


def test_a_step_without_updates_does_not_hide_weights_that_were_never_sent(rig_with):
    rig = rig_with(APART)
    rig.train(1)
    rig.sync.mark_trained(Progress(2), weights_changed=False)
    assert not rig.sync.is_current


def test_the_trainer_is_at_no_step_during_an_update_or_after_its_death(rig_with):
    rig = rig_with(APART)
    rig.sync.mark_training()
    assert rig.sync.trainer_at is None
    rig.train(1)
    rig.restart(rig.engine, FakePool())
    assert rig.sync.trainer_at == Progress(1)
    rig.restart(rig.trainer)
    assert rig.sync.trainer_at is None


@pytest.mark.parametrize(("victim", "again"), [("trainer", 2), ("engine", 2), ("grader", 1)])
def test_only_a_new_trainer_or_engine_is_linked_sent_weights_and_probed_again(rig_with, victim, again):
    rig = rig_with(APART)
    rig.train(1)
    rig.ensure_current(1)
    rig.restart(getattr(rig, victim, FakePool()))
    rig.ensure_current(1)
    assert (rig.versions, rig.probes, rig.links) == ([1] * again, [1] * again, again)


def test_a_new_trainer_and_engine_agree_until_a_checkpoint_is_loaded(rig_with):
    rig = rig_with(APART)
    rig.train(1)
    rig.restart(rig.trainer, rig.engine)
    assert rig.sync.is_current
    rig.sync.mark_trained(Progress(1), weights_changed=True)
    assert not rig.sync.is_current


def test_an_external_engine_is_sent_the_base_model_and_probed_until_a_real_update(rig_with):
    rig = rig_with(APART, "rollout.engine.type=vllm")
    rig.ensure_current(0)
    for step in (1, 2):
        rig.train(step)
        rig.ensure_current(step)
    assert (rig.versions, rig.probes) == ([0, 1, 2], [0, 1])


def test_an_interrupted_probe_is_repeated_after_the_next_update(rig_with):
    def probe():
        raise PawlError("It was interrupted.")

    rig = rig_with(APART)
    rig.train(1)
    with pytest.raises(PawlError):
        rig.sync.ensure_current(1, probe)
    rig.train(2)
    rig.ensure_current(2)
    assert rig.probes == [2]


def test_an_engine_on_the_trainers_weights_is_only_told_their_version(rig_with):
    rig = rig_with()
    rig.train(1)
    rig.ensure_current(1)
    assert (rig.trainer.calls, rig.probes) == ([("commit_weights", 1)], [])


@pytest.mark.parametrize(("overrides", "trainer_survives"), [((APART,), True), ((APART, GPUS), False)])
def test_a_death_in_mid_transfer_stops_the_engines_and_with_nccl_the_trainer(rig_with, overrides, trainer_survives):
    rig = rig_with(*overrides)
    rig.train(1)
    rig.sync.abort_transfer()
    assert rig.engine.is_up and rig.trainer.is_up

    rig.engine.dies_in = "load_weight_bucket"
    with pytest.raises(WorkerLostError):
        rig.ensure_current(1)
    rig.sync.abort_transfer()
    assert (rig.sync.is_current, rig.engine.is_up, rig.trainer.is_up) == (False, False, trainer_survives)

    rig.restart(rig.engine)
    rig.sync.abort_transfer()
    assert rig.engine.is_up


def test_an_engine_that_slept_is_sent_its_last_version_again(rig_with):
    rig = rig_with(GPUS, "rollout.engine.weight_transport=files")
    rig.train(1)
    rig.ensure_current(1)
    rig.sync.wake_engine()
    assert rig.versions == [1]
    rig.colocation.wake(rig.trainer, "train")
    rig.sync.wake_engine()
    assert rig.versions == [1, 1]
    assert rig.engine.arguments_of("_take_turn") == ["none", "sample", "none", "sample"]
    assert rig.trainer.arguments_of("_take_turn") == ["train", "none", "train", "none"]


def test_only_resident_models_on_shared_gpus_can_fall_back_to_turns(rig_with):
    assert not rig_with(APART, GPUS).colocation.fall_back_to_turns()
    colocation = rig_with(GPUS).colocation
    assert not colocation.fall_back_to_turns()
    colocation.takes_turns = False
    assert colocation.fall_back_to_turns()
    assert colocation.takes_turns and colocation.ran_out_of_memory
