"""The process that reads NeMo Gym's config and runs its servers. It runs in Gym's Python, which has no torch.

Gym's own launcher would listen on ports that another replica may take first, serve the config with its keys over HTTP,
and start a Ray that queries cloud metadata addresses.
"""

import contextlib
import os
import socket
import subprocess
import sys
import time
import tomllib
from collections.abc import Iterator
from importlib import metadata
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from pawl.components.core import locks
from pawl.components.errors import InputError, PawlError, brief

_HOST = "127.0.0.1"
_AGENTS, _MODELS = "responses_api_agents", "responses_api_models"
_OBJECT_STORE_BYTES = 256 << 20
_VENV_MARKER = ".nemo-gym-setup-complete"


class Server(NamedTuple):
    name: str
    kind: str
    folder: Path
    settings: Any  # Its section of the config, which may be edited.


def read_config(request: dict[str, Any]) -> Any:
    """Merge the config as Gym does, without choosing ports or opening Gym's trackers."""
    from nemo_gym.global_config import GlobalConfigDictParserConfig, get_global_config_dict
    from omegaconf import OmegaConf

    given = OmegaConf.create(request["config"])
    return get_global_config_dict(
        GlobalConfigDictParserConfig(initial_global_config_dict=given, skip_load_from_cli=True, offline=True)
    )


def servers_of(config: Any) -> Iterator[Server]:
    """Yield the servers to start. Pawl calls the agents directly, so it needs none of Gym's relays to them."""
    from nemo_gym import component_search_roots
    from nemo_gym.global_config import GlobalConfigDictParser

    for instance in GlobalConfigDictParser().filter_for_server_instance_configs(config):
        if (kind := instance.SERVER_TYPE) == "environment_servers":
            continue
        ((implementation, settings),) = config[instance.name][kind].items()
        if "vllm_serve_kwargs" in settings:
            raise InputError(
                f"{instance.name} would load a model on GPUs of its own",
                hint="Serve that model yourself, and make the server a vllm_model with its base_url.",
            )
        folders = (root / kind / implementation for root in component_search_roots())
        if not (folder := next((x for x in folders if (x / settings.entrypoint).is_file()), None)):
            raise InputError(f"{instance.name} needs {kind}/{implementation}/{settings.entrypoint}, which is not found")
        yield Server(instance.name, kind, folder, settings)


def agents_by_route(servers: list[Server]) -> dict[str, str]:
    """Return the agent for each name that a row may give: an agent's own, or that of the resources that it uses."""
    agents = {server.name: server.settings for server in servers if server.kind == _AGENTS}
    users: dict[str, list[str]] = {}
    for name, settings in agents.items():
        if resources := settings.get("resources_server"):
            users.setdefault(resources.name, []).append(name)
    if not agents:
        raise InputError("it has no agent")
    return {name: found[0] for name, found in users.items() if len(found) == 1} | {name: name for name in agents}


def connect_to_policy(servers: list[Server], request: dict[str, Any]) -> None:
    """Check that a model server calls the policy, and make those that do ask for the reasoning in the right form."""
    url = request["config"]["policy_base_url"]
    calling = [x.settings for x in servers if x.kind == _MODELS and x.settings.get("base_url") in (url, [url])]
    if not any(settings.get("return_token_id_information") for settings in calling):
        raise InputError(
            "no model server calls the policy and returns token ids",
            hint="Add responses_api_models/vllm_model/configs/vllm_model_for_training.yaml to config_paths.",
        )
    for settings in calling:
        if request["separates_reasoning"] and settings.get("uses_reasoning_parser"):
            settings.extra_body = {"separate_reasoning": True, **(settings.get("extra_body") or {})}


def python_for(server: Server, config: Any) -> Path:
    """Return this Python if it has the server's requirements, and otherwise that of an environment that Gym builds."""
    from nemo_gym.cli.setup_command import get_venv_path, setup_env_command

    if all(map(_is_installed, _requirements(server.folder))):
        return Path(sys.executable)
    venv = get_venv_path(server.folder, config)
    venv.parent.mkdir(parents=True, exist_ok=True)
    with locks.lock(venv.parent / ".pawl.lock"):
        if not (venv / _VENV_MARKER).exists():
            command = setup_env_command(server.folder, config, server.name)
            if subprocess.run(
                ["bash", "-c", command], env=os.environ | {"UV_CACHE_DIR": config.uv_cache_dir}
            ).returncode:
                raise PawlError(f"the requirements of {server.name} could not be installed")
    return venv / "bin" / "python"


def _requirements(folder: Path) -> list[str]:
    if (file := folder / "requirements.txt").exists():
        lines = [line.partition("#")[0].strip() for line in file.read_text().splitlines()]
    elif (file := folder / "pyproject.toml").exists():
        lines = tomllib.loads(file.read_text()).get("project", {}).get("dependencies", [])
    else:
        lines = []
    return [line for line in lines if line and not line.removeprefix("-e ").startswith("nemo-gym")]


def _is_installed(line: str) -> bool:
    from packaging.requirements import InvalidRequirement, Requirement

    try:
        wanted = Requirement(line)
        return not wanted.url and not wanted.extras and metadata.version(wanted.name) in wanted.specifier
    except (InvalidRequirement, metadata.PackageNotFoundError):
        return False


def _reserved_port(stack: contextlib.ExitStack) -> int:
    """Bind a free port without listening. The server may then bind it too, while the kernel gives it to no other."""
    holder = stack.enter_context(socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((_HOST, 0))
    return holder.getsockname()[1]


def start(servers: list[Server], config: Any, stack: contextlib.ExitStack) -> dict[str, subprocess.Popen[bytes]]:
    """Start the servers on loopback, in this process's group, and wait until all of them listen."""
    import ray
    from omegaconf import OmegaConf

    from pawl.infra.cluster.ray_cluster import ray_cluster

    pythons = {server.name: python_for(server, config) for server in servers}
    # Some servers run their checks as Ray tasks, and would each start a Ray if they were given none.
    stack.enter_context(ray_cluster(num_gpus=0, object_store_memory=_OBJECT_STORE_BYTES))
    config.ray_head_node_address = address = ray.get_runtime_context().gcs_address
    config.head_server = {"host": _HOST, "port": _reserved_port(stack)}
    for server in servers:
        server.settings.host, server.settings.port = _HOST, _reserved_port(stack)
    shared = os.environ | {"NEMO_GYM_CONFIG_DICT": OmegaConf.to_yaml(config), "RAY_ADDRESS": address}
    processes = {server.name: _spawn(server, pythons[server.name], shared) for server in servers}
    deadline = time.monotonic() + (config.server_spinup_timeout_seconds or float("inf"))
    for server in servers:
        while not _listens(server.settings.port):
            if ended := first_ended(processes):
                raise PawlError(f"{ended} ended as it started")
            if time.monotonic() > deadline:
                raise PawlError(f"{server.name} did not start within server_spinup_timeout_seconds")
            time.sleep(0.1)
    return processes


def _spawn(server: Server, python: Path, shared: dict[str, str]) -> subprocess.Popen[bytes]:
    path = os.pathsep.join([str(python.parent), *os.get_exec_path()])  # Some requirements are programs.
    own = {"NEMO_GYM_CONFIG_PATH": server.name, "PYTHONPATH": str(server.folder), "PATH": path}
    return subprocess.Popen([python, server.settings.entrypoint], cwd=server.folder, env=shared | own)


def first_ended(processes: dict[str, subprocess.Popen[bytes]]) -> str | None:
    return next((name for name, process in processes.items() if process.poll() is not None), None)


def _listens(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex((_HOST, port)) == 0


def serve(connection: Connection) -> None:
    """Answer the first request with the agents. If it starts the servers, answer each later one with a dead server."""
    from omegaconf import OmegaConf

    request = connection.recv()
    with contextlib.ExitStack() as stack:
        try:
            config = read_config(request)
            OmegaConf.set_struct(config, False)
            servers = list(servers_of(config))
            agents = agents_by_route(servers)
            connect_to_policy(servers, request)
        except Exception as error:  # Gym raises many types of error for a bad config.
            connection.send(("refused", str(error) if isinstance(error, PawlError) else brief(error)))
            return
        try:
            processes = start(servers, config, stack) if request["starts"] else {}
        except PawlError as error:
            connection.send(("failed", str(error)))
            return
        ports = {server.name: server.settings.port for server in servers}
        connection.send(("done", {name: (agent, f"http://{_HOST}:{ports[agent]}") for name, agent in agents.items()}))
        while connection.recv():
            connection.send(first_ended(processes))


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):
        serve(Connection(int(sys.argv[1])))
