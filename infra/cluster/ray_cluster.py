"""Starts or joins a Ray cluster. This module uses Ray's private API, so Ray's version is pinned."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any
from unittest.mock import patch

import ray
import ray._private.node
import ray._private.parameter
import ray._private.ray_constants

from pawl.components.errors import InputError, brief
from pawl.infra.cluster.local_ray import LocalRay
from pawl.infra.cluster.placement import Hardware
from pawl.infra.process.environment import NO_TELEMETRY

_START_ERRORS = (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError)


@contextmanager
def ray_cluster(fork_server: str | None = None, **local_options: Any) -> Iterator[None]:
    """Connect as `ray_connection` does. A local Ray ends with the block."""
    with closing(LocalRay(fork_server, **local_options)) as local, ray_connection(local):
        yield


@contextmanager
def ray_connection(local: LocalRay) -> Iterator[None]:
    """Connect to the cluster in `RAY_ADDRESS`, or else to the local one. An open connection is kept."""
    with ExitStack() as stack:
        if not ray.is_initialized():
            address = os.environ.get("RAY_ADDRESS", "local") or "local"
            stack.enter_context(_without_outside_contact())
            if address == "local":
                stack.enter_context(local.connected())
            else:
                stack.callback(ray.shutdown)
                try:
                    ray.init(address, logging_level=logging.ERROR)
                except _START_ERRORS as error:
                    raise InputError(f"cannot connect to {address} ({brief(error)})", key="RAY_ADDRESS") from None
        yield


@contextmanager
def ray_node(
    address: str, head: str | None, port: int, cpus: int | None, gpus: int | None
) -> Iterator[Callable[[], list[str]]]:
    """Run a node like `ray start`, but end it with this process. Yield a function that lists its dead processes."""
    settings = ray._private.parameter.RayParams(
        node_ip_address=address,
        gcs_address=head,
        gcs_server_port=None if head else port,
        num_cpus=cpus,
        num_gpus=gpus,
        include_dashboard=False,
        dashboard_agent_listen_port=0,
    )
    with _without_outside_contact():
        try:
            node = ray._private.node.Node(settings, head=head is None, shutdown_at_exit=False)
        except _START_ERRORS as error:
            raise InputError(f"Cannot {f'join {head}' if head else 'start the head'} ({brief(error)})") from None
        try:
            yield lambda: [name for name, _ in node.dead_processes()]
        finally:
            node.kill_all_processes(check_alive=False, allow_graceful=True, wait=True)


def cluster_hardware() -> list[Hardware]:
    resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return [Hardware(int(node["CPU"]), int(node.get("GPU", 0))) for node in resources if node.get("CPU")]


@contextmanager
def _without_outside_contact() -> Iterator[None]:
    """Keep Ray from contacting any address outside the cluster.

    Its API server queries cloud metadata addresses even with usage statistics and the dashboard off, so that server is
    not started. Ray also finds its own address from the route to a public one, unless it believes that clusters are
    unsupported. Then it takes the address that it is given, or else binds only to loopback.
    """
    variables = {**NO_TELEMETRY, ray._private.ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0"}
    variables["RAY_worker_niceness"] = "0"  # Ray would give the workers a lower priority than the tracking servers.
    variables["RAY_COLOR_PREFIX"] = "0"  # Ray would colour the prefix of each line that a worker prints, in a pipe too.
    with (
        patch.dict(os.environ, variables),
        patch.object(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False),
        patch.object(ray._private.node.Node, "start_api_server", lambda *_, **__: None),
        patch.object(ray._private.node.Node, "start_monitor", lambda *_, **__: None),  # The autoscaler's.
    ):
        yield
