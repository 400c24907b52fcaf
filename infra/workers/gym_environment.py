"""The Python environment that holds NeMo Gym, which needs a newer Python than Pawl and so has one of its own."""

import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from pawl.components.config.episodes import GymSettings
from pawl.components.core import locks
from pawl.components.core.home import pawl_home, private_folder
from pawl.components.errors import InputError, PawlError, brief
from pawl.components.secrets import masked
from pawl.infra.process.environment import NO_TELEMETRY

GYM_VERSION = "0.7.0"
_PYTHON = ">=3.13.14,<3.14"
_MARKER = "pawl-installed"
_PROBE = "from importlib.metadata import version; print(version('nemo-gym'), version('ray'))"
# These would give Gym another Python's packages, or lead its Ray to the run's cluster.
_UNSET = ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV")
_UNSET_PREFIX = "RAY_"


def gym_folder() -> Path:
    """Return the folder of Gym's environment, its caches, and the environments of servers with more requirements."""
    return pawl_home() / "engines" / f"nemo-gym-{GYM_VERSION}"


def needs_install(settings: GymSettings) -> bool:
    return not settings.python and not (gym_folder() / _MARKER).exists()


def gym_python(settings: GymSettings) -> Path:
    """Return the interpreter that runs Gym. Unless the recipe names one, it is installed when it is first needed."""
    private_folder("engines")
    gym_folder().mkdir(exist_ok=True)
    if settings.python:
        return _checked(Path(settings.python).expanduser().absolute())
    python = gym_folder() / "python" / "bin" / "python"
    with locks.lock(gym_folder() / ".lock"):
        if needs_install(settings):
            _install(python)
    return python


def gym_variables(python: Path) -> dict[str, str]:
    """Return the variables of Gym's processes, which get no GPU and send no telemetry."""
    from huggingface_hub.constants import HF_HOME

    inherited = {name: x for name, x in os.environ.items() if name not in _UNSET and not name.startswith(_UNSET_PREFIX)}
    caches = {"HF_HOME": HF_HOME, "HF_DATASETS_CACHE": f"{HF_HOME}/datasets"}  # Gym's default is the current folder.
    caches["UV_PYTHON_INSTALL_DIR"] = str(gym_folder() / "cache" / "python")  # uv's default is outside Pawl's home.
    path = os.pathsep.join([str(python.parent), *os.get_exec_path()])  # For its uv.
    return caches | inherited | NO_TELEMETRY | {"CUDA_VISIBLE_DEVICES": "", "PATH": path, "PYTHONUNBUFFERED": "1"}


def _packages() -> list[str]:
    # Pawl's code starts Gym's Ray, through private methods. Gym builds further environments with uv.
    return [f"nemo-gym=={GYM_VERSION}", f"ray[default]=={metadata.version('ray')}", "uv"]


def _checked(python: Path) -> Path:
    hint = f"Install {' '.join(_packages())} there, or unset the key and Pawl installs them."
    try:
        versions = subprocess.run([python, "-I", "-c", _PROBE], capture_output=True, text=True, timeout=120).stdout
    except (OSError, subprocess.SubprocessError) as error:
        raise InputError(f"cannot use {python} ({brief(error)})", key="environment.python", hint=hint) from None
    if versions.split() != [GYM_VERSION, metadata.version("ray")]:
        raise InputError(f"{python} lacks Pawl's versions of Gym and Ray", key="environment.python", hint=hint)
    return python


def _install(python: Path) -> None:
    """Install uv, and let it find or download the Python that Gym needs."""
    tools = gym_folder() / "tools"
    uv = tools / "bin" / "uv"
    cache = gym_folder() / "cache" / "uv"
    commands: list[list[str | Path]] = [
        [sys.executable, "-m", "venv", tools],
        [tools / "bin" / "python", "-m", "pip", "install", "--quiet", "uv"],
        [uv, "venv", "--quiet", "--no-project", "--clear", "--python", _PYTHON, python.parents[1]],
        [uv, "pip", "install", "--quiet", "--cache-dir", cache, "--python", python, *_packages()],
    ]
    for command in commands:
        done = subprocess.run(command, env=gym_variables(uv), stdin=subprocess.DEVNULL, capture_output=True, text=True)
        if done.returncode:
            cause = " ".join(masked(done.stderr).split())[-600:]  # An index's URL may hold a password.
            raise PawlError(
                f"NeMo Gym could not be installed: {cause} Run the same command again, "
                f"or install {' '.join(_packages())} for Python {_PYTHON} and name that in environment.python."
            )
    (gym_folder() / _MARKER).touch()
