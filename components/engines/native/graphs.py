"""CUDA graphs of functions from tensors to tensors."""

import gc
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

Function = Callable[..., tuple[Tensor, ...]]

_MAX_GRAPHS = 64


class _Graph(NamedTuple):
    inputs: list[Tensor]
    replay: Callable[[], None]
    outputs: tuple[Tensor, ...]


class Graphs:
    """A cache of CUDA graphs. A graph holds the weights' addresses, so it sees updates in place but not moves."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self._addresses: list[int] = []
        self._graphs: dict[Hashable, _Graph] = {}
        self._recorder: Recorder | None = None

    def run(self, name: Hashable, function: Function, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Replay `function(*inputs)`, capturing it once per name and input shapes. It must be safe to run twice."""
        key = name, *(x.shape for x in inputs)
        graph = self._graphs.get(key) or self._capture(function, inputs)
        self._graphs[key] = graph
        for fixed, given in zip(graph.inputs, inputs, strict=True):
            fixed.copy_(given)
        graph.replay()
        return tuple(x.clone() for x in graph.outputs)  # The graphs share their memory.

    def drop_if_weights_moved(self) -> None:
        addresses = [x.data_ptr() for x in chain(self._module.parameters(), self._module.buffers())]
        if addresses != self._addresses:
            self.drop()
            self._addresses = addresses

    def drop(self) -> None:
        self._graphs, self._recorder = {}, None

    def _capture(self, function: Function, examples: Sequence[Tensor]) -> _Graph:
        if len(self._graphs) == _MAX_GRAPHS:
            self.drop()  # Drop them all, because freeing one also frees the cuBLAS workspace that they share.
        inputs = [x.clone() for x in examples]
        recorder = self._recorder or Recorder(inputs[0].device)
        graph = _Graph(inputs, *recorder.record(partial(function, *inputs)))
        self._recorder = recorder  # A pool whose only graph has failed cannot be used again.
        return graph


class Recorder:
    """A recorder of CUDA graphs that share one memory pool, which is freed with the last graph."""

    def __init__(self, device: torch.device) -> None:
        self._stream, self._pool = _side_stream(device), torch.cuda.graph_pool_handle()

    def record(self, work: Callable[[], tuple[Tensor, ...]]) -> tuple[Callable[[], None], tuple[Tensor, ...]]:
        """Capture `work`. Return a function that replays it, and the tensors that each replay writes its results to."""
        graph, usual = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(usual)
        try:
            with torch.cuda.stream(self._stream):
                work()  # Kernels compile, and libraries allocate their workspaces, on a first call.
                self._stream.synchronize()
                with _capturing(graph, self._pool):
                    outputs = work()
        finally:
            usual.wait_stream(self._stream)
        return graph.replay, outputs


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the same stream every time, because cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)


@contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, pool: Any) -> Iterator[None]:
    torch.cuda.empty_cache()  # The allocator cannot free cached blocks during a capture.
    collects = gc.isenabled()
    graph.capture_begin(pool, capture_error_mode="thread_local")  # NCCL's and Ray's threads keep running.
    gc.disable()  # Freeing another graph during the capture would corrupt this one.
    try:
        yield
    finally:
        if collects:
            gc.enable()
        graph.capture_end()
