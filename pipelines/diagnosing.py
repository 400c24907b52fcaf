"""What this machine has and lacks for Pawl, each with the command that mends it."""

import os
import shlex
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from importlib.metadata import PackageNotFoundError, version
from typing import Any, Literal
from urllib.parse import urlsplit

import psutil

from pawl.components.engines.external.environment import VERSIONS, default_folder, find_environment
from pawl.components.errors import InputError
from pawl.components.home import pawl_home
from pawl.components.recipe.engine import EngineSettings
from pawl.infra.environment import prepare_environment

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
_SERVICES = {"Prefect": "PREFECT_API_URL", "MLflow": "MLFLOW_TRACKING_URI", "Ray": "RAY_ADDRESS"}


@dataclass(frozen=True)
class Finding:
    name: str
    state: Literal["ok", "absent", "problem"]  # What is absent is needed only for some work.
    detail: str
    mend: str | None = None


def doctor() -> list[dict[str, Any]]:
    """It connects only to the services that the environment names."""
    prepare_environment()
    import torch

    findings = [*_hardware(torch), *_back_ends(torch.cuda.is_available()), *_programs(), *_services()]
    return [asdict(finding) for finding in findings]


def _hardware(torch: Any) -> Iterator[Finding]:
    from pawl.components.models.hardware import choose_dtype

    precision = str(choose_dtype("auto", torch.device("cpu"))).removeprefix("torch.")
    yield Finding("Python", "ok", f"{sys.version.split()[0]}, with torch {torch.__version__}")
    yield Finding("CPU", "ok", f"{len(os.sched_getaffinity(0))} cores, which compute in {precision}")
    if torch.cuda.is_available():
        cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
        yield Finding("GPU", "ok", f"{len(cards)} x {cards[0].name} with {cards[0].total_memory / 1e9:.0f} GB")
    elif shutil.which("nvidia-smi"):
        mend = f"nvidia-smi && pip install --force-reinstall torch=={torch.__version__.partition('+')[0]}"
        yield Finding("GPU", "problem", "NVIDIA's driver is installed, but torch cannot use a GPU", mend)
    else:
        yield Finding("GPU", "absent", "runs use the CPU")
    if (memory := psutil.virtual_memory().total / 1e9) < _LEAST_MEMORY_GB:
        yield Finding(
            "Memory",
            "problem",
            f"{memory:.0f} GB, too little for the quickstart",
            "pawl check RECIPE train.microbatch_tokens=256",
        )
    else:
        yield Finding("Memory", "ok", f"{memory:.0f} GB")
    home = next(folder for folder in (pawl_home(), *pawl_home().parents) if folder.exists())
    free = shutil.disk_usage(home).free / 1e9
    if not home.is_dir() or not os.access(home, os.W_OK) or free < _LEAST_DISK_GB:
        yield Finding("Home", "problem", f"{pawl_home()} is full or cannot be written", "export PAWL_HOME=FOLDER")
    else:
        yield Finding("Home", "ok", f"{pawl_home()}, with {free:.0f} GB free")


def _back_ends(has_gpu: bool) -> Iterator[Finding]:
    for engine in ("vllm", "sglang"):
        mend = f"pawl engine install {engine}{' --cpu' * (not has_gpu)}"
        try:
            python = find_environment(EngineSettings(type=engine)).python
        except InputError as error:
            if default_folder(engine).exists():
                reason = str(error).partition(": ")[2].partition(" Run ")[0]
                yield Finding(engine, "problem", reason, f"rm -r {shlex.quote(str(default_folder(engine)))} && {mend}")
            else:
                yield Finding(engine, "absent", "the built-in engine needs no install", mend)
        else:
            yield Finding(engine, "ok", f"{VERSIONS[engine]}, for {python}")
    for package, extra in _EXTRAS.items():
        try:
            yield Finding(package, "ok", version(package))
        except PackageNotFoundError:
            yield Finding(package, "absent", f"for the extra {extra}", f"pip install 'pawl-rl[{extra}]'")


def _programs() -> Iterator[Finding]:
    for program, (purpose, mend) in _PROGRAMS.items():
        if (path := shutil.which(program)) is None:
            yield Finding(program, "absent", f"for {purpose}", mend)
        elif (
            program == "bwrap"
            and subprocess.run([path, "--unshare-all", "--ro-bind", "/", "/", "true"], capture_output=True).returncode
        ):
            yield Finding(
                program, "problem", "it may not make namespaces", "sudo sysctl kernel.unprivileged_userns_clone=1"
            )
        else:
            yield Finding(program, "ok", path)


def _services() -> Iterator[Finding]:
    """A URL may hold a password, so only its host and port are shown."""
    for name, variable in _SERVICES.items():
        given = os.environ.get(variable, "")
        try:
            url = urlsplit(given if "://" in given else f"//{given}")
            host, port = url.hostname, url.port or {"http": 80, "https": 443}.get(url.scheme)
            if host and port:
                socket.create_connection((host, port), timeout=5).close()
        except (OSError, ValueError) as error:
            yield Finding(
                name,
                "problem",
                f"nothing answers at {variable} ({getattr(error, 'strerror', None) or 'no address'})",
                f"unset {variable}",
            )
        else:
            yield Finding(
                name,
                "ok",
                f"{host}:{port} answers"
                if host and port
                else f"as {variable} says"
                if given
                else "a run starts its own",
            )
