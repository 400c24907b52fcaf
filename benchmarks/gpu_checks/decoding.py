"""Checks that decoding never waits for the GPU, except to read the tokens after a run of passes."""

from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from benchmarks.gpu_checks.setting import Metrics, Setting, ragged_step, refusals
from benchmarks.plain_loop import PlainLoop
from pawl.components.engines.native import token_loop


def check(setting: Setting, metrics: Metrics) -> None:
    workload, is_cuda = (
        setting.workload("135m" if setting.device.type == "cuda" else "tiny"),
        setting.device.type == "cuda",
    )
    loop, work = PlainLoop(workload, setting.device), ragged_step(workload, 0)
    expected = loop.sample(*work)  # This captures the graphs, which waits.

    def in_mode(mode: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            before = is_cuda and torch.cuda.get_sync_debug_mode()
            try:
                if is_cuda:
                    torch.cuda.set_sync_debug_mode(mode)
                return function(*arguments)
            finally:
                if is_cuda:
                    torch.cuda.set_sync_debug_mode(before)

        return call

    with (
        mock.patch.object(token_loop.TokenLoop, "run", in_mode("error", token_loop.TokenLoop.run)),
        mock.patch.object(token_loop, "_read", side_effect=in_mode("default", token_loop._read)) as read,
    ):
        samples = loop.sample(*work)
    metrics |= {"host_reads": read.call_count, "longest_completion": max(work[1])}
    assert all((a.token_ids == b.token_ids).all() for a, b in zip(samples, expected, strict=True)), "The draws differ."
    assert not loop.engine.model.slow_reason, f"The model left the fast path: {loop.engine.model.slow_reason}"
    assert not refusals(loop.engine.model.kernels), " ".join(refusals(loop.engine.model.kernels))
    assert not is_cuda or read.call_count <= 2 + max(work[1]) / 8, "The host reads too often."
