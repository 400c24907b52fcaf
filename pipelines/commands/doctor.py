"""The checks of `pawl doctor`: what this machine has and lacks, with a command that fixes each problem."""

import os
import shlex
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, version
from typing import Any, Literal
from urllib.parse import urlsplit

import psutil

from pawl.components.config.engine import EngineSettings
from pawl.components.core.home import pawl_home
from pawl.components.engines import external_engines
from pawl.components.engines.external.environment import default_folder, find_environment
from pawl.components.errors import InputError
from pawl.infra.process.environment import prepare_environment
from pawl.infra.services.prefect_server import external_prefect_api

Finding = dict[str, Any]
_LEAST_MEMORY_GB, _LEAST_DISK_GB = 8, 5
_EXTRAS = {
    "megatron-core": "megatron",
    "torchao": "fp8",
    "boto3": "s3",
    "wandb": "wandb",
    "tensorboard": "tensorboard",
    "openai": "agents",
    "reasoning-gym": "reasoning-gym",
}
_PROGRAMS = {
    "git": ("projects and versioned data", "sudo apt-get install git"),
    "bwrap": ("the sandbox for code", "sudo apt-get install bubblewrap"),
    "kubectl": ("`pawl k8s`", "conda install --channel conda-forge kubernetes-client"),
    "sbatch": ("`pawl slurm`", "sudo apt-get install slurm-client"),
}
_TRIAL_SANDBOX = ("--unshare-all", "--ro-bind", "/", "/", "true")
_SERVICES = {"Prefect": "PREFECT_API_URL", "MLflow": "MLFLOW_TRACKING_URI", "Ray": "RAY_ADDRESS"}


def doctor() -> list[dict[str, Any]]:
    """Check hardware, back ends, programs and services, and return each one's `name`, `state`, `detail` and `mend`.

    `state` is `ok`, `problem`, or `absent` for something that only some work needs. `mend` is a command that fixes it.
    Connections are made only to the services that the environment or Prefect's profile names.
    """
    prepare_environment()
    import torch

    findings = [*_hardware(torch), *_back_ends(torch.cuda.is_available()), *_programs()]
    return findings + [_service(name, variable) for name, variable in _SERVICES.items()]


def _finding(name: str, state: Literal["ok", "absent", "problem"], detail: str, fix: str | None = None) -> Finding:
    return {"name": name, "state": state, "detail": detail, "mend": fix}


def _hardware(torch: Any) -> Iterator[Finding]:
    from pawl.components.core.hardware import choose_dtype

    precision = str(choose_dtype("auto", torch.device("cpu"))).removeprefix("torch.")
    yield _finding("Python", "ok", f"{sys.version.split()[0]}, with torch {torch.__version__}")
    yield _finding("CPU", "ok", f"{len(os.sched_getaffinity(0))} cores, which compute in {precision}")
    if torch.cuda.is_available():
        cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
        yield _finding("GPU", "ok", f"{len(cards)} x {cards[0].name} with {cards[0].total_memory / 1e9:.0f} GB")
    elif shutil.which("nvidia-smi"):
        fix = f"nvidia-smi && pip install --force-reinstall torch=={torch.__version__.partition('+')[0]}"
        yield _finding("GPU", "problem", "NVIDIA's driver is installed, but torch cannot use a GPU", fix)
    else:
        yield _finding("GPU", "absent", "runs use the CPU")
    if (memory := psutil.virtual_memory().total / 1e9) < _LEAST_MEMORY_GB:
        fix = "pawl check RECIPE train.microbatch_tokens=256"
        yield _finding("Memory", "problem", f"{memory:.0f} GB, too little for the quickstart", fix)
    else:
        yield _finding("Memory", "ok", f"{memory:.0f} GB")
    home = next(folder for folder in (pawl_home(), *pawl_home().parents) if folder.exists())
    free = shutil.disk_usage(home).free / 1e9
    if not home.is_dir() or not os.access(home, os.W_OK) or free < _LEAST_DISK_GB:
        yield _finding("Home", "problem", f"{pawl_home()} is full or cannot be written", "export PAWL_HOME=FOLDER")
    else:
        yield _finding("Home", "ok", f"{pawl_home()}, with {free:.0f} GB free")


def _back_ends(has_gpu: bool) -> Iterator[Finding]:
    for engine, spec in external_engines().items():
        fix = f"pawl engine install {engine}" if has_gpu else f"pawl engine install {engine} --cpu"
        try:
            python = find_environment(EngineSettings(type=engine)).python
        except InputError as error:
            if (folder := default_folder(engine)).exists():
                yield _finding(engine, "problem", error.message, f"rm -r {shlex.quote(str(folder))} && {fix}")
            else:
                yield _finding(engine, "absent", "the built-in engine needs no install", fix)
        else:
            yield _finding(engine, "ok", f"{spec.version}, for {python}")
    for package, extra in _EXTRAS.items():
        try:
            yield _finding(package, "ok", version(package))
        except PackageNotFoundError:
            yield _finding(package, "absent", f"for the extra {extra}", f"pip install 'pawl-rl[{extra}]'")


def _programs() -> Iterator[Finding]:
    for program, (purpose, fix) in _PROGRAMS.items():
        if (path := shutil.which(program)) is None:
            yield _finding(program, "absent", f"for {purpose}", fix)
        elif program == "bwrap" and subprocess.run([path, *_TRIAL_SANDBOX], capture_output=True).returncode:
            fix = "sudo sysctl kernel.unprivileged_userns_clone=1"
            yield _finding(program, "problem", "it is not allowed to create namespaces", fix)
        else:
            yield _finding(program, "ok", path)


def _service(name: str, variable: str) -> Finding:
    """Check that the service named by a variable answers. Its URL may hold a password, so that is never shown."""
    given = external_prefect_api() if name == "Prefect" else os.environ.get(variable)
    if not given:
        return _finding(name, "ok", "a run starts its own")
    try:
        url = urlsplit(given if "://" in given else f"//{given}")
        host, port = url.hostname, url.port or {"http": 80, "https": 443}.get(url.scheme)
        if not (host and port):
            return _finding(name, "ok", f"as {variable} says")
        socket.create_connection((host, port), timeout=5).close()
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or "no address"
        fix = f"unset {variable}" if os.environ.get(variable) else f"prefect config unset {variable}"
        return _finding(name, "problem", f"nothing answers at {variable} ({reason})", fix)
    return _finding(name, "ok", f"{host}:{port} answers")
