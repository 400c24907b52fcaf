"""Starts or joins a Ray cluster. This module uses Ray's private API, so Ray's version is pinned."""

import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from subprocess import list2cmdline
from typing import Any
from unittest.mock import patch

import psutil
import ray
import ray._private.log_monitor
import ray._private.node
import ray._private.parameter
import ray._private.ray_constants
import ray._private.services
import ray._private.utils
import ray._private.worker

from pawl.components.errors import InputError, brief
from pawl.infra.cluster import agent_on_demand
from pawl.infra.cluster.placement import Hardware
from pawl.infra.process import fork_client
from pawl.infra.process.environment import NO_TELEMETRY

_SETTINGS = {  # Of a local Ray.
    # A run has few workers, and each lasts as long as the run.
    "enable_worker_prestart": False,
    "prestart_worker_first_driver": False,
    # Only the dashboard reads these.
    "enable_metrics_collection": False,
    "event_stats": False,
    "task_events_report_interval_ms": 0,
    # The raylet then holds its agents' standard input, which is how their stand-ins end with it.
    "enable_pipe_based_agent_to_parent_health_check": True,
}
_DASHBOARD_PORTS = ("metrics_agent_port", "metrics_export_port", "dashboard_agent_listen_port")
_OUTPUT_SECONDS = 0.5
_START_ERRORS = (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError)


@contextmanager
def ray_cluster(fork_server: str | None = None, **local_options: Any) -> Iterator[None]:
    """Connect to the cluster in `RAY_ADDRESS`, or start a local one on loopback. An open connection is kept."""
    with ExitStack() as stack:
        if not ray.is_initialized():
            address = os.environ.get("RAY_ADDRESS", "local") or "local"
            stack.enter_context(_without_outside_contact())
            if address == "local":
                stack.enter_context(_private_ray(fork_server, **local_options))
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
    if not sys.stdout.isatty():
        variables["RAY_COLOR_PREFIX"] = "0"  # Ray would colour the prefix of each line that a worker prints.
    with (
        patch.dict(os.environ, variables),
        patch.object(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False),
        patch.object(ray._private.node.Node, "start_api_server", lambda *_, **__: None),
        patch.object(ray._private.node.Node, "start_monitor", lambda *_, **__: None),  # The autoscaler's.
    ):
        yield


@contextmanager
def _private_ray(fork_server: str | None, **options: Any) -> Iterator[None]:
    """Start a local Ray without the processes that only a shared cluster needs. `fork_server` forks its workers."""
    start_process = ray._private.services.start_ray_process

    def start(command: list[str], kind: str, *args: Any, **kwargs: Any) -> Any:
        return start_process(_lean_raylet(command, fork_server) if kind == "raylet" else command, kind, *args, **kwargs)

    with ExitStack() as stack:
        stack.callback(ray.shutdown)
        with (
            patch.object(ray._private.services, "start_ray_process", start),
            patch.object(ray._private.node.Node, "start_log_monitor", lambda _: None),
            # This function imports the dashboard's dependencies, only to choose the agent's arguments.
            patch.object(ray._private.utils, "get_dashboard_dependency_error", lambda: None),
        ):
            ray.init("local", include_dashboard=False, logging_level=logging.ERROR, _system_config=_SETTINGS, **options)
        stack.enter_context(_showing_output(ray._private.worker.global_worker.node))
        yield


def _lean_raylet(command: list[str], fork_server: str | None) -> list[str]:
    """Replace the two agents in the raylet's command with stand-ins, and write the port files that it waits for."""
    given = dict(word.removeprefix("--").split("=", 1) for word in command if "=" in word)

    def port_file(name: str) -> Path:
        return Path(given["session_dir"], f"{name}_{given['node_id']}")

    for name in _DASHBOARD_PORTS:
        port_file(name).write_text("-1")
    stand_in = _bare_python(agent_on_demand.__file__, str(port_file("runtime_env_agent_port")))
    changed = {
        "dashboard_agent_command": 'sh -c "exec cat"',
        "runtime_env_agent_command": f"{stand_in} {given['runtime_env_agent_command']}",
        "num_prestart_python_workers": "0",
    }
    if fork_server:
        scripts = given["python_worker_command"].removeprefix(list2cmdline([sys.executable]))
        changed["python_worker_command"] = _bare_python(fork_client.__file__, fork_server) + scripts
    return [*command, *(f"--{name}={value}" for name, value in changed.items())]  # A repeated flag's last value wins.


def _bare_python(*words: str) -> str:
    return list2cmdline([sys.executable, "-I", "-S", *words])


@contextmanager
def _showing_output(node: Any) -> Iterator[None]:
    """Forward the workers' output to the driver from a thread. Ray would use a whole process for that."""
    location = node.node_ip_address, node.get_logs_dir_path()
    monitor = ray._private.log_monitor.LogMonitor(*location, node.get_gcs_client(), psutil.pid_exists)
    ended = threading.Event()

    def follow() -> None:
        while not ended.wait(_OUTPUT_SECONDS):
            monitor.update_log_filenames()
            monitor.open_closed_files()
            while monitor.check_log_files_and_publish_updates() and not ended.is_set():
                pass

    thread = threading.Thread(target=follow, name="pawl-worker-output", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join(_OUTPUT_SECONDS)
        monitor._close_all_files()
