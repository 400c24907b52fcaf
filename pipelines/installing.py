"""Make a Python environment for vLLM or SGLang."""

import os
import re
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

from pawl.components.engines.external.environment import CPU_MARKER, VERSIONS, default_folder
from pawl.components.errors import InputError, PawlError
from pawl.components.handles import Listener

_OWN_MARKER = "pawl-engine"
_CPU_TORCH = "torch==2.13.0"
# Beginnings of the names of declared requirements that need CUDA, pin another torch, or serve only other models.
_GPU_ONLY = ("torch", "cuda", "nvidia", "nvtx", "nvshmem", "pynv", "flashinfer", "tilelang", "quack", "humming")
_LEFT_OUT = {
    "vllm": (*_GPU_ONLY, "fastsafetensors", "instanttensor", "tokenspeed"),
    "sglang": (*_GPU_ONLY, "sgl-", "sglang-kernel", "timm", "tml", "modelscope", "py-spy", "outlines"),
}
_ADDED = ("triton==3.9.0", "torchvision==0.28.0")  # Imported even on a CPU.


def install_engine(
    engine: str, *, cpu: bool = False, path: str | Path | None = None, listener: Listener = lambda event: None
) -> Path:
    """Returns the environment's interpreter. The same call again finishes one that was interrupted."""
    if engine not in VERSIONS:
        raise InputError(f"{engine} is not an engine to install. Choose {' or '.join(VERSIONS)}.")
    folder = Path(path or default_folder(engine)).expanduser().absolute()
    python, package = folder / "bin" / "python", f"{engine}=={VERSIONS[engine]}"
    _claim(folder, package + " for a CPU" * cpu)
    listener(f"Installing {package} into {folder}. This takes some minutes and several GB.")
    _run(sys.executable, "-m", "venv", folder)
    pip = (python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check")
    if cpu:
        _run(*pip, _CPU_TORCH)  # First and by exact version, so that no loose range picks the build.
        _run(*pip, "--no-deps", package)
        _run(*pip, "--no-warn-conflicts", _CPU_TORCH, *_cpu_requirements(engine, folder))
        _run(*pip, "--no-deps", *_ADDED)  # Last, as a CUDA build of torch would bring another Triton.
        (folder / CPU_MARKER).touch()
    else:
        _run(*pip, package)
    if engine == "vllm":
        _run(*pip, "num2words")  # It loads SmolVLM's processor, which needs this.
    return python


def _claim(folder: Path, contents: str) -> None:
    marker = folder / _OWN_MARKER
    if marker.is_file():
        if (present := marker.read_text()) != contents:
            raise InputError(f"{folder} holds {present}. Delete it first, or choose another --path.")
    elif folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"--path: {folder} is not an empty folder.")
    folder.mkdir(parents=True, exist_ok=True)
    marker.write_text(contents)


def _cpu_requirements(engine: str, folder: Path) -> list[str]:
    (found,) = distributions(name=engine, path=[str(site) for site in folder.glob("lib/python*/site-packages")])
    declared = [line for line in found.requires or () if not re.search(r"\bextra\s*==", line)]
    return [line for line in declared if not line.lower().startswith(_LEFT_OUT[engine])]


def _run(*command: str | Path) -> None:
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "PYTHONHOME")}
    if status := subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, stdout=2).returncode:
        raise PawlError(f"{command[2]} failed with status {status}. Run the same command again to go on.")
