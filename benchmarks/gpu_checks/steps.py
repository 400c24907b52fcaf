"""Measures the time and memory of whole GRPO steps, and checks that engine and trainer agree."""

import statistics
from dataclasses import asdict
from typing import Any

import torch

from benchmarks.gpu_checks.setting import Metrics, Setting, ragged_step, refusals
from benchmarks.plain_loop import PlainLoop, files_of
from pawl.components.runs.dry_build import dry_build
from pawl.components.runs.memory_estimate import Device, engine_memory, trainer_memory

_BATCHES = (1, 2, 3)  # Each is taken twice, since the first time may compile a kernel for a new length.
_PEAK_FLOPS = {"H100 PCIe": 756e12, "H100 NVL": 835e12, "H100": 989e12, "H200": 989e12, "A100": 312e12}  # Dense.
_MOST_PROB_ERROR, _MOST_OVER_ESTIMATE = 1.05, 1.15


def check(setting: Setting, metrics: Metrics, is_brief: bool = False) -> None:
    """With `is_brief`, time one batch, and leave out the steps that only give further timings."""
    device, workload, is_cuda = setting.device, setting.workload(), setting.device.type == "cuda"
    loop = PlainLoop(workload, device)
    model, name = loop.trainer.model, torch.cuda.get_device_name(device) if is_cuda else "CPU"
    metrics |= {"device_name": name, "kernel_errors": model.kernels.errors, "kernel_notes": model.kernels.notes}
    metrics |= {"slow_reason": {"trainer": loop.trainer.slow_reason, "engine": loop.engine.model.slow_reason}}
    steps = metrics["steps"] = []

    def step(kind: str, batch: int = 1, sleeps: bool = False) -> None:
        if is_cuda:
            torch.cuda.reset_peak_memory_stats()
        timed = loop.step(*ragged_step(workload, batch), sleeps=sleeps)
        wanted = ("token_mult_prob_error", "probs_ratio_min", "probs_ratio_max")
        steps.append({"kind": kind, **asdict(timed), "computed_tokens": loop.computed_tokens})
        steps[-1] |= {x: loop.metrics[x] for x in wanted} | {
            "peak_bytes": torch.cuda.max_memory_allocated() if is_cuda else None
        }
        print(steps[-1], flush=True)

    batches = _BATCHES[:1] if is_brief else _BATCHES
    for kind in ("warm-up", "timed"):
        for batch in batches:
            step(kind, batch)
    timed = steps[len(batches) :]
    metrics |= _rates(timed, model, next((x for key, x in _PEAK_FLOPS.items() if key in name), None))
    step("first sleep, which allocates the host buffers", sleeps=True)
    if not is_brief:
        step("sleep", sleeps=True)
    if is_cuda and not is_brief:
        torch.backends.cuda.enable_cudnn_sdp(True)
        step("cuDNN attention on")

    blank, sized = dry_build(loop.recipe, files_of(workload), "policy"), Device(device.type, 2)
    longest = workload.new_tokens + max(map(len, ragged_step(workload, 0)[0]))
    parts = trainer_memory(loop.recipe, blank, "policy", 1, sized, longest)
    of_engine = engine_memory(loop.recipe, blank, sized, longest)
    parts |= {name: of_engine.get(name, 0) for name in ("cache", "recurrent states")}
    peak = max(x["peak_bytes"] or 0 for x in timed)
    metrics["memory_gb"] = {"estimate": sum(parts.values()) / 1e9, "peak": peak / 1e9 if is_cuda else None}

    assert not any(metrics["slow_reason"].values()), f"The model left the fast path: {metrics['slow_reason']}"
    assert not refusals(model.kernels), " ".join(refusals(model.kernels))
    assert all(x["token_mult_prob_error"] < _MOST_PROB_ERROR for x in steps), "The sampler is off the policy."
    assert all(x["probs_ratio_min"] == x["probs_ratio_max"] == 1 for x in steps), "An on-policy ratio is not 1."
    assert peak <= _MOST_OVER_ESTIMATE * sum(parts.values()), f"The memory estimate is too low: {metrics['memory_gb']}"


def _rates(steps: list[dict[str, Any]], model: Any, peak_flops: float | None) -> Metrics:
    """Training counts 6 FLOPs for each weight and computed token, and leaves out attention and recomputation."""

    def total(name: str) -> float:
        return sum(step["stages"].get(name) or step[name] for step in steps)

    head = model.module.get_output_embeddings().weight.numel()
    body = sum(x.numel() for x in model.module.model.layers.parameters())
    flops = 6 * (body * total("computed_tokens") + head * total("trained_tokens")) / total("train")
    return {
        "seconds_a_step": statistics.fmean(step["seconds"] for step in steps),
        "sampled_tokens_a_second": total("trained_tokens") / total("generate"),
        "trained_tokens_a_second": total("trained_tokens") / total("train"),
        "training_flops_a_second": flops,
        "share_of_peak_flops_in_training": peak_flops and round(flops / peak_flops, 3),
    }
