"""Connecting to Ray: the cluster in `RAY_ADDRESS`, or one of our own that stays on loopback."""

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
import ray._private.ray_constants

from pawl.components.errors import InputError, brief
from pawl.infra.environment import NO_TELEMETRY
from pawl.infra.placement import Hardware


@contextmanager
def ray_cluster(**local_options: Any) -> Iterator[None]:
    """A connection that the caller has made already is used and left open."""
    with ExitStack() as stack:
        if not ray.is_initialized():
            address = os.environ.get("RAY_ADDRESS", "local") or "local"
            if address == "local":
                is_up = stack.enter_context(_reaped())
                stack.callback(ray.shutdown)
                stack.enter_context(_loopback_only())
                ray.init("local", include_dashboard=False, logging_level=logging.ERROR, **local_options)
                is_up()
            else:
                stack.callback(ray.shutdown)
                try:
                    ray.init(address, logging_level=logging.ERROR)
                except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
                    raise InputError(f"RAY_ADDRESS: cannot connect to {address} ({brief(error)})") from None
        yield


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
def _loopback_only() -> Iterator[None]:
    """The one use of Ray's private API, and the reason that its version is pinned.

    Ray's API server asks cloud metadata addresses what machine it is on, even with usage statistics and the
    dashboard off, so it is not started. Ray binds to loopback alone when it believes that clusters are unsupported.
    """
    variables = {**NO_TELEMETRY, ray._private.ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0"}
    variables["RAY_worker_niceness"] = "0"  # Ray would put the workers behind the servers that only watch them.
    with (
        patch.dict(os.environ, variables),
        patch.object(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False),
        patch.object(ray._private.node.Node, "start_api_server", lambda *_, **__: None),
    ):
        yield
