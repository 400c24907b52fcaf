"""The Python environment that holds an external engine, and the environment variables of the engine's processes."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pawl.components.config.engine import EngineSettings
from pawl.components.core.home import pawl_home
from pawl.components.engines import external_engines
from pawl.components.engines.spec import ExternalSpec
from pawl.components.errors import InputError, brief

CPU_MARKER = "pawl-cpu-stand-ins"  # A file at the root of an environment that lacks the engine's compiled kernels.
_PROBE = f"""
import importlib.metadata, json, os, sys
found = next(iter(importlib.metadata.distributions(name=sys.argv[1])), None)
print(json.dumps([found and found.version, os.path.exists(os.path.join(sys.prefix, {CPU_MARKER!r}))]))
"""
# These would give the engine another Python's packages, the trainer's ranks, or an allocator that cannot sleep.
_UNSET = ("PYTHONPATH", "PYTHONHOME", "RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_UNSET_ALLOCATOR = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
# FlashInfer would download kernels from NVIDIA, and vLLM would first test whether it can.
_DEFAULTS = {"FLASHINFER_NO_DOWNLOAD": "1", "FLASHINFER_CUBINS_REPOSITORY": "file:///dev/null"}
_FIXED = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "PYTHONUNBUFFERED": "1"}
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}


@dataclass(frozen=True)
class EngineEnvironment:
    python: Path
    uses_stand_ins: bool  # It was installed with `--cpu`.


def default_folder(engine: str) -> Path:
    """Return the folder that `pawl engine install` uses when it is given no `--path`."""
    return pawl_home() / "engines" / engine


def find_environment(settings: EngineSettings) -> EngineEnvironment:
    """Find the interpreter of an external engine, and check that it has the version of the engine that Pawl needs."""
    engine, wanted, key = settings.type, external_engines()[settings.type].version, "rollout.engine.type"
    installed = default_folder(engine) / "bin" / "python"
    # The path is not resolved: a virtual environment's interpreter is a link, and only the link finds its packages.
    python = Path(settings.python or (installed if installed.exists() else sys.executable)).expanduser().absolute()
    hint = f"Run `pawl engine install {engine}`, with `--cpu` on a machine that has no GPU"
    hint += ", and unset rollout.engine.python." if settings.python else "."
    try:
        answer = subprocess.run([python, "-I", "-c", _PROBE, engine], capture_output=True, check=True, timeout=120)
        version, uses_stand_ins = json.loads(answer.stdout.splitlines()[-1])
    except (OSError, subprocess.SubprocessError, ValueError, IndexError) as error:
        reason = brief(error) if isinstance(error, OSError) else "it does not answer as Python would"
        raise InputError(f"cannot use {python} ({reason})", key="rollout.engine.python", hint=hint) from None
    if version is None:
        raise InputError(f"{engine} is not installed for {python}", key=key, hint=hint)
    if version.partition("+")[0] != wanted:
        raise InputError(f"Pawl needs {engine} {wanted}, and {python} has {version}", key=key, hint=hint)
    return EngineEnvironment(python, uses_stand_ins)


def child_variables(
    spec: ExternalSpec, python: Path, on_gpu: bool, gpus: Sequence[str], threads: int
) -> dict[str, str]:
    """Return the variables of an engine's processes, which keep the engine on loopback and turn its telemetry off."""
    variables = {**_DEFAULTS, **spec.default_variables, **os.environ, **_FIXED, **_OFFLINE, **spec.variables}
    variables |= dict.fromkeys(_UNSET + _UNSET_ALLOCATOR) | {"OMP_NUM_THREADS": str(threads)}
    variables["PATH"] = os.pathsep.join([str(python.parent), *os.get_exec_path()])  # For its ninja and compilers.
    if not on_gpu:
        variables |= {**spec.cpu_variables, "CUDA_VISIBLE_DEVICES": ""}
    elif gpus:
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    return {name: value for name, value in variables.items() if value is not None}
