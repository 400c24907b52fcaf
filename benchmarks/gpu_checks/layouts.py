"""Compares FSDP2 and Megatron on one rank with the unsharded trainer, across a checkpoint."""

import importlib.util
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from benchmarks.gpu_checks.setting import Metrics, Setting, ragged_step
from benchmarks.plain_loop import PlainLoop, files_of, recipe_of
from pawl.components.algorithms.base import build_algorithm
from pawl.components.config.optimisation import OptimizerSettings
from pawl.components.config.parallelism import MegatronSettings, TorchSettings
from pawl.components.kernels.admission import largest_error
from pawl.components.losses.base import sum_counts
from pawl.components.records import ADVANTAGES, Annotation
from pawl.components.runs.backends import build_trainer
from pawl.components.trainers.snapshot import WEIGHTS, StoredSnapshot

_LIMIT = 0.1  # On the relative error of the change in the weights. bfloat16 gives about a fifth of it.
_OPTIMIZER = OptimizerSettings(eps=1.0)  # Adam would otherwise turn the rounding of a small gradient into a whole step.


def check(setting: Setting, metrics: Metrics) -> None:
    device, workload = setting.device, replace(setting.workload("tiny"), kl_coef=0.0)
    sampled = PlainLoop(workload, device).sample(*ragged_step(workload, 0))
    samples = [x.annotated(Annotation({ADVANTAGES: x.spread(x.grade.reward - 0.5)})) for x in sampled]

    def change_after_two_updates(name: str, backend: Any) -> Tensor:
        recipe = recipe_of(workload, backend=backend, optimizer=_OPTIMIZER)
        algorithm, folders = build_algorithm(recipe), [setting.scratch / f"{name}-{step}" for step in range(3)]
        for step in (1, 2):
            trainer = build_trainer(recipe, files_of(workload), device)
            if step == 1:
                _save(trainer, folders[0])
            else:
                trainer.load(folders[1])
            trainer.sleep()
            trainer.wake()
            totals = sum_counts(algorithm.loss, samples)
            trainer.update([samples[:5], samples[5:]], algorithm.loss, totals, algorithm.sampling, {"policy": 0.01})
            _save(trainer, folders[step])
        assert not trainer.slow_reason and not trainer.kernel_notes, (
            f"{name}: {trainer.slow_reason or trainer.kernel_notes}"
        )
        return _weights(folders[2]) - _weights(folders[0])

    expected = change_after_two_updates("whole", TorchSettings())
    backends = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    with_megatron = importlib.util.find_spec("megatron") is not None
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    dist.init_process_group(backends, store=dist.HashStore(), rank=0, world_size=1)
    errors = metrics["relative_error"] = {"megatron": "Megatron Core is not installed."}
    for name, backend in [("fsdp2", TorchSettings()), ("megatron", MegatronSettings())][: 1 + with_megatron]:
        errors[name] = largest_error([change_after_two_updates(name, backend)], [expected])
        assert errors[name] < _LIMIT, f"{name} changes the weights otherwise than the whole trainer: {errors[name]:.2g}"


def _save(trainer: Any, folder: Path) -> None:
    folder.mkdir()
    trainer.snapshot()(folder)


def _weights(folder: Path) -> Tensor:
    stored = StoredSnapshot(folder)
    return torch.cat([stored.read(name).flatten() for name in sorted(stored.shapes) if name.startswith(WEIGHTS)])
