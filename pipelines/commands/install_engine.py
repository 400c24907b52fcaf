"""The `pawl engine install` command, which makes a Python environment for an external engine."""

import os
import re
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

from pawl.components.core.handles import Listener
from pawl.components.engines import external_engines
from pawl.components.engines.external.environment import CPU_MARKER, default_folder
from pawl.components.errors import InputError, PawlError

_CONTENTS_FILE = "pawl-engine"  # Says what Pawl has installed, or begun to install, in a folder.
_CPU_TORCH = "torch==2.13.0"
# Prefixes of the requirements that `--cpu` skips for every engine, because they need CUDA or pin another torch.
_GPU_ONLY = ("torch", "cuda", "nvidia", "nvtx", "nvshmem", "pynv", "flashinfer", "tilelang", "quack", "humming")
_ADDED = ("triton==3.9.0", "torchvision==0.28.0")  # The engines import these even on a CPU.


def install_engine(
    engine: str, *, cpu: bool = False, path: str | Path | None = None, listener: Listener = lambda event: None
) -> Path:
    """Install an engine and return its interpreter. Repeating the call finishes an interrupted install."""
    if not (spec := external_engines().get(engine)):
        raise InputError(f"{engine} is not an engine to install", hint=f"Choose {' or '.join(external_engines())}.")
    folder = Path(path or default_folder(engine)).expanduser().absolute()
    python, package = folder / "bin" / "python", f"{engine}=={spec.version}"
    _claim(folder, f"{package} for a CPU" if cpu else package)
    listener(f"Installing {package} into {folder}. This takes some minutes and several GB.")
    _run(sys.executable, "-m", "venv", folder)
    pip = (python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check")
    if cpu:
        _run(*pip, _CPU_TORCH)  # First and by exact version, so that no loose range picks the build.
        _run(*pip, "--no-deps", package)
        _run(*pip, "--no-warn-conflicts", _CPU_TORCH, *_requirements(engine, folder, spec.cpu_skipped_packages))
        _run(*pip, "--no-deps", *_ADDED)  # Last, as a CUDA build of torch would bring another Triton.
        (folder / CPU_MARKER).touch()
    else:
        _run(*pip, package)
    if spec.extra_packages:
        _run(*pip, *spec.extra_packages)
    return python


def _claim(folder: Path, contents: str) -> None:
    marker = folder / _CONTENTS_FILE
    if marker.is_file():
        if (present := marker.read_text()) != contents:
            raise InputError(f"{folder} holds {present}", hint="Delete it first, or choose another --path.")
    elif folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is not an empty folder.", key="--path")
    folder.mkdir(parents=True, exist_ok=True)
    marker.write_text(contents)


def _requirements(engine: str, folder: Path, skipped: tuple[str, ...]) -> list[str]:
    (found,) = distributions(name=engine, path=[str(site) for site in folder.glob("lib/python*/site-packages")])
    declared = [line for line in found.requires or () if not re.search(r"\bextra\s*==", line)]
    return [line for line in declared if not line.lower().startswith(_GPU_ONLY + skipped)]


def _run(*command: str | Path) -> None:
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "PYTHONHOME")}
    if status := subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, stdout=2).returncode:
        raise PawlError(f"{command[2]} failed with status {status}. Run the same command again to go on.")
