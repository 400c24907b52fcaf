"""A Ray on loopback for the runs of one process. This module uses Ray's private API, so Ray's version is pinned."""

import logging
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from subprocess import list2cmdline
from typing import Any
from unittest.mock import patch

import ray
import ray._private.node
import ray._private.services
import ray._private.utils
import ray._private.worker

from pawl.infra.cluster import agent_on_demand
from pawl.infra.cluster.worker_output import WorkerOutput
from pawl.infra.process import fork_client

_SETTINGS = {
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


class LocalRay:
    """A Ray that starts with the first connection and lasts until `close`. `fork_server` forks its workers.

    Each connection is a Ray job of its own, so its workers, devices and objects are released when it ends. Between two
    connections this process is not a Ray driver: it may start another Ray, and it survives the death of this one.
    """

    def __init__(self, fork_server: str | None = None, **options: Any) -> None:
        self._fork_server, self._options = fork_server, options
        self._node: Any = None
        self._running = ExitStack()

    @contextmanager
    def connected(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(ray.shutdown)
            if self._node and not self._node.dead_processes() and Path(self._node.raylet_socket_name).exists():
                ray.init(self._node.gcs_address, logging_level=logging.ERROR, log_to_driver=False)
            else:
                self.close()
                self._start()
            stack.enter_context(self._output.shown())
            yield

    def close(self) -> None:
        self._node = None
        self._running.close()

    def _start(self) -> None:
        """Start Ray without the processes that only a shared cluster needs, and connect to it."""
        start_process = ray._private.services.start_ray_process
        # Linux kills Ray's processes when the thread that started them ends, and the caller's thread may end first.
        parent = self._running.enter_context(ThreadPoolExecutor(1, "pawl-ray"))

        def start(command: list[str], kind: str, *args: Any, **kwargs: Any) -> Any:
            command = _lean_raylet(command, self._fork_server) if kind == "raylet" else command
            return parent.submit(start_process, command, kind, *args, **kwargs).result()

        options = {"include_dashboard": False, "log_to_driver": False, "_system_config": _SETTINGS, **self._options}
        with (
            patch.object(ray._private.services, "start_ray_process", start),
            patch.object(ray._private.node.Node, "start_log_monitor", lambda _: None),
            # This function imports the dashboard's dependencies, only to choose the agent's arguments.
            patch.object(ray._private.utils, "get_dashboard_dependency_error", lambda: None),
        ):
            ray.init("local", logging_level=logging.ERROR, **options)
        # `ray.shutdown` stops the node that it finds in this variable.
        node, ray._private.worker._global_node = ray._private.worker.global_worker.node, None
        self._running.callback(node.kill_all_processes, check_alive=False, allow_graceful=True)
        self._node, self._output = node, WorkerOutput(node)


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
