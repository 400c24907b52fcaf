"""Prepares a worker process to run a model and to join a torch process group."""

import os

import torch
import torch.distributed as dist
from transformers.utils import logging as transformers_logging

from pawl.components.core.hardware import prepare_device
from pawl.infra.workers import rendezvous
from pawl.infra.workers.setup import WorkerSetup

LOADING_ADVICE = "Use a smaller model or a larger device, or give the engine its own with resources.colocate=false."


def prepare_process(setup: WorkerSetup) -> torch.device:
    """Set up torch and return the worker's device. Ray shows each worker only its own GPU."""
    transformers_logging.disable_progress_bar()
    torch.set_num_threads(setup.threads)
    prepare_device(device := torch.device("cuda", 0) if setup.on_gpu else torch.device("cpu"))
    return device


def join_ranks(setup: WorkerSetup, rank: int, size: int) -> None:
    store = open_store(setup, setup.launch_id, rank, size)
    dist.init_process_group("cpu:gloo,cuda:nccl" if setup.on_gpu else "gloo", store=store, rank=rank, world_size=size)


def open_store(setup: WorkerSetup, name: str, rank: int, size: int) -> dist.Store:
    """Open a process group's store: a file and loopback on one node, and TCP on the nodes' addresses on several."""
    address = "127.0.0.1" if setup.single_node else rendezvous.node_address()
    if interface := rendezvous.interface_of(address):  # By default gloo uses whatever the host name resolves to.
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, interface)
    if size == 1:
        return dist.HashStore()
    if setup.single_node:
        return dist.FileStore(str(setup.directory / f".ranks-{name}"), size)
    host, port, listening = rendezvous.endpoint()
    return dist.TCPStore(host, port, size, rank == 0, dist.default_pg_timeout, master_listen_fd=listening)
