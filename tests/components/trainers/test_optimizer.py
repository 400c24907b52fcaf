"""Weight decay that spares vectors."""

from dataclasses import replace

import pytest
import torch

from pawl.components.config.optimisation import OptimizerSettings
from pawl.components.trainers.optimizer import Optimizer
from pawl.components.trainers.snapshot import Snapshot, StoredSnapshot, TensorShard


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_vectors_are_spared_after_a_load_and_under_a_schedule(name, tmp_path):
    weights = {"norm": torch.nn.Parameter(torch.ones(2)), "head": torch.nn.Parameter(torch.ones(2, 2))}
    settings = OptimizerSettings(name=name, weight_decay=0.5, decay_vectors=False)

    def step(optimizer):
        for weight in weights.values():
            weight.grad = torch.zeros_like(weight)
        optimizer.step(0.1)

    step(first := Optimizer(weights, settings, ()))
    Snapshot(TensorShard.whole(key, x) for key, x in first.state()).write(tmp_path)
    (second := Optimizer(weights, settings, ())).load(StoredSnapshot(tmp_path), "")
    step(second)
    second.configure(replace(settings, weight_decay=1.0))
    step(second)
    assert weights["norm"].tolist() == [1, 1]
    torch.testing.assert_close(weights["head"], torch.full((2, 2), 0.95 * 0.95 * 0.9))
