"""Preparing a worker process to run a model."""

import os

import torch
import torch.distributed as dist
from transformers.utils import logging as transformers_logging

from pawl.components.models.hardware import keep_freed_memory
from pawl.infra.workers import meeting
from pawl.infra.workers.setup import WorkerSetup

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
    store = open_store(setup, setup.launch_id, rank, size)
    dist.init_process_group("cpu:gloo,cuda:nccl" if setup.on_gpu else "gloo", store=store, rank=rank, world_size=size)


def open_store(setup: WorkerSetup, name: str, rank: int, size: int) -> dist.Store:
    """On one node the ranks meet through a file and talk over loopback. On several they use their nodes' addresses."""
    address = "127.0.0.1" if setup.single_node else meeting.own_address()
    if interface := meeting.interface_of(address):  # Left alone, gloo takes whatever the host's name resolves to.
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, interface)
    if size == 1:
        return dist.HashStore()
    if setup.single_node:
        return dist.FileStore(str(setup.directory / f".ranks-{name}"), size)
    host, port, listening = meeting.place()
    return dist.TCPStore(host, port, size, rank == 0, dist.default_pg_timeout, master_listen_fd=listening)
