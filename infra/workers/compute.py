"""Preparing a worker process to run a model, and moving tensors through Ray."""

import os
from collections.abc import Mapping

import numpy as np
import torch
import torch.distributed as dist
from transformers.utils import logging as transformers_logging

from pawl.components.models.hardware import keep_freed_memory
from pawl.infra.workers import meeting
from pawl.infra.workers.setup import WorkerSetup

WireBucket = dict[str, tuple[np.ndarray, torch.dtype, torch.Size]]
LOADING_ADVICE = "Use a smaller model or a larger device, or give the engine its own with resources.colocate=false."


def prepare_process(setup: WorkerSetup) -> torch.device:
    """Returns the worker's device. Ray shows each worker only its own GPU."""
    transformers_logging.disable_progress_bar()
    torch.set_num_threads(setup.threads)
    if setup.on_gpu:
        return torch.device("cuda", 0)
    keep_freed_memory()
    # A continued run must repeat an unbroken one, and some CPU kernels add in thread order unless told not to.
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    return torch.device("cpu")


def join_ranks(setup: WorkerSetup, rank: int, size: int) -> None:
    """On one node the ranks meet through a file and talk over loopback. On several they use their nodes' addresses."""
    store: dist.Store
    address = "127.0.0.1"
    if size == 1:
        store = dist.HashStore()
    elif setup.single_node:
        store = dist.FileStore(str(setup.directory / f".ranks-{setup.launch_id}"), size)
    else:
        address, (host, port, listening) = meeting.own_address(), meeting.place()
        store = dist.TCPStore(host, port, size, rank == 0, dist.default_pg_timeout, master_listen_fd=listening)
    if interface := meeting.interface_of(address):  # Left alone, gloo takes whatever the host's name resolves to.
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, interface)
    dist.init_process_group("cpu:gloo,cuda:nccl" if setup.on_gpu else "gloo", store=store, rank=rank, world_size=size)


def to_wire(bucket: Mapping[str, torch.Tensor]) -> WireBucket:
    """As bytes in arrays, which Ray shares between processes without pickling them. NumPy has no bfloat16."""
    return {name: (x.cpu().reshape(-1).view(torch.uint8).numpy(), x.dtype, x.shape) for name, x in bucket.items()}


def from_wire(bucket: WireBucket) -> dict[str, torch.Tensor]:
    """Views of Ray's read-only memory."""
    return {name: torch.from_dlpack(data).view(dtype).view(shape) for name, (data, dtype, shape) in bucket.items()}
