"""NeMo Gym's real servers on loopback, from the environment `gym` beside the engines'."""

import contextlib
import json
import os
import subprocess

import ray

from pawl.components.core.home import credential
from pawl.infra.workers.gym_environment import GYM_VERSION
from tests.external_engines import ENVIRONMENTS
from tests.runs import eventually, free_port
from tests.servers import background, listens

PACKAGES = [f"nemo-gym=={GYM_VERSION}", f"ray[default]=={ray.__version__}", "uv"]
POLICY = "responses_api_models/vllm_model/configs/vllm_model_for_training.yaml"
WEATHER = "resources_servers/example_single_tool_call/configs/example_single_tool_call.yaml"
WEATHER_AGENT = "example_single_tool_call_simple_agent"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def gym_row(agent, content="gym", tool="get_weather"):
    tools = [{"type": "function", "name": tool, "description": "", "parameters": CITY, "strict": True}] if tool else []
    request = {"input": [{"role": "user", "content": content}], "tools": tools}
    return {"responses_create_params": request, "agent_ref": {"type": "responses_api_agents", "name": agent}}


def started_gym(max_steps=2, **settings):
    """An environment whose servers Pawl starts, from the config files that come with Gym."""
    config = {WEATHER_AGENT: {"responses_api_agents": {"simple_agent": {"max_steps": max_steps}}}}
    return {
        "type": "nemo_gym",
        "python": str(gym_python()),
        "config_paths": [POLICY, WEATHER],
        "config": config,
    } | settings


def gym_python():
    folder = ENVIRONMENTS / "gym"
    if not (folder / "bin/uv").exists():
        packages = ["python>=3.13.14,<3.14", "pip"]
        subprocess.run(["micromamba", "create", "-qy", "-p", folder, "-c", "conda-forge", *packages], check=True)
        subprocess.run([folder / "bin/pip", "install", "--quiet", *PACKAGES], check=True)
    return folder / "bin/python"


@contextlib.contextmanager
def gym_servers(folder, policy_url):
    """Starts the servers as a user might. Yields the agent's URL, and the processes by name."""
    model = {"base_url": policy_url, "api_key": credential("endpoint"), "model": "policy"}
    model |= {"return_token_id_information": True, "uses_reasoning_parser": False}
    agent = {
        "resources_server": {"type": "resources_servers", "name": "weather"},
        "model_server": {"type": "responses_api_models", "name": "policy"},
        "max_steps": 2,
    }
    servers = {
        "weather": ("resources_servers", "example_single_tool_call", {"domain": "agent"}),
        "policy": ("responses_api_models", "vllm_model", model),
        "weather_agent": ("responses_api_agents", "simple_agent", agent),
    }
    ports, processes = {name: free_port() for name in servers}, {}
    config = {"head_server": {"host": "127.0.0.1", "port": free_port()}, "dry_run": False} | {
        name: {kind: {module: {"entrypoint": "app.py", "host": "127.0.0.1", "port": ports[name]} | own}}
        for name, (kind, module, own) in servers.items()
    }
    with contextlib.ExitStack() as stack:
        for name, (kind, module, _) in servers.items():
            variables = os.environ | {"NEMO_GYM_CONFIG_PATH": name, "NEMO_GYM_CONFIG_DICT": json.dumps(config)}
            command = [gym_python(), "-m", f"{kind}.{module}.app"]
            processes[name] = stack.enter_context(
                background(command, folder / f"{name}.log", env=variables, cwd=folder)
            )
        for name, process in processes.items():
            eventually(lambda name=name, process=process: listens(ports[name]) or process.poll() is not None)
            assert process.poll() is None, (folder / f"{name}.log").read_text()
        yield f"http://127.0.0.1:{ports['weather_agent']}", processes
