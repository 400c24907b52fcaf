"""Starting and joining Ray. This is the one user of its private API, and the reason that its version is pinned."""

import logging
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import ray
import ray._private.node
import ray._private.parameter
import ray._private.ray_constants

from pawl.components.errors import InputError, brief
from pawl.infra.environment import NO_TELEMETRY
from pawl.infra.placement import Hardware


@contextmanager
def ray_cluster(**local_options: Any) -> Iterator[None]:
    """The cluster in `RAY_ADDRESS`, or one of our own on loopback. A connection that is open already stays so."""
    with ExitStack() as stack:
        if not ray.is_initialized():
            address = os.environ.get("RAY_ADDRESS", "local") or "local"
            stack.enter_context(_keeping_to_itself())
            if address == "local":
                is_up = stack.enter_context(_reaped())
                stack.callback(ray.shutdown)
                ray.init("local", include_dashboard=False, logging_level=logging.ERROR, **local_options)
                is_up()
            else:
                stack.callback(ray.shutdown)
                try:
                    ray.init(address, logging_level=logging.ERROR)
                except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
                    raise InputError(f"RAY_ADDRESS: cannot connect to {address} ({brief(error)})") from None
        yield


@contextmanager
def ray_node(
    address: str, head: str | None, port: int, cpus: int | None, gpus: int | None
) -> Iterator[Callable[[], list[str]]]:
    """In place of `ray start`. Yields what lists the node's dead processes. They all end if this process does."""
    settings = ray._private.parameter.RayParams(
        node_ip_address=address,
        gcs_address=head,
        gcs_server_port=None if head else port,
        num_cpus=cpus,
        num_gpus=gpus,
        include_dashboard=False,
        dashboard_agent_listen_port=0,
    )
    with _keeping_to_itself():
        try:
            node = ray._private.node.Node(settings, head=head is None, shutdown_at_exit=False)
        except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
            raise InputError(f"Cannot {f'join {head}' if head else 'start the head'} ({brief(error)})") from None
        try:
            yield lambda: [name for name, _ in node.dead_processes()]
        finally:
            node.kill_all_processes(check_alive=False, allow_graceful=True, wait=True)


def cluster_hardware() -> list[Hardware]:
    resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return [Hardware(int(node["CPU"]), int(node.get("GPU", 0))) for node in resources if node.get("CPU")]


@contextmanager
def _reaped() -> Iterator[Callable[[], object]]:
    """Yields what to call once Ray is up."""
    command = [sys.executable, "-P", "-m", "pawl.infra.reaper", str(os.getpid())]
    with subprocess.Popen(command, 0, stdin=subprocess.PIPE, start_new_session=True) as reaper:
        assert reaper.stdin is not None
        try:
            yield partial(reaper.stdin.write, b".")
        finally:
            reaper.kill()  # Ray has shut down by itself, and a forked child of ours may still hold the pipe.


@contextmanager
def _keeping_to_itself() -> Iterator[None]:
    """Ray's API server asks cloud metadata addresses what machine it is on, even with usage statistics and the
    dashboard off, so it is not started. Ray also looks for its own address on the route to a public one. When it
    believes that clusters are unsupported, it takes the address that it is given, or else binds to loopback alone.
    """
    variables = {**NO_TELEMETRY, ray._private.ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0"}
    variables["RAY_worker_niceness"] = "0"  # Ray would put the workers behind the servers that only watch them.
    with (
        patch.dict(os.environ, variables),
        patch.object(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False),
        patch.object(ray._private.node.Node, "start_api_server", lambda *_, **__: None),
        patch.object(ray._private.node.Node, "start_monitor", lambda *_, **__: None),  # The autoscaler's.
    ):
        yield
