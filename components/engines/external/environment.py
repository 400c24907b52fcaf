"""Finding the Python environment that holds an engine."""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from pawl.components.errors import InputError, brief
from pawl.components.home import pawl_home
from pawl.components.recipe.engine import EngineSettings

VERSIONS = {"vllm": "0.35.0", "sglang": "1.0.1"}  # Weight updates rest on names that are private to these.
CPU_MARKER = "pawl-cpu-stand-ins"  # A file at the root of an environment that lacks the engine's kernels.
_QUESTION = f"""
import importlib.metadata, json, os, sys
found = next(iter(importlib.metadata.distributions(name=sys.argv[1])), None)
print(json.dumps([found and found.version, os.path.exists(os.path.join(sys.prefix, {CPU_MARKER!r}))]))
"""


@dataclass(frozen=True)
class EngineEnvironment:
    python: Path
    uses_stand_ins: bool


def default_folder(engine: str) -> Path:
    return pawl_home() / "engines" / engine


def require_engine(settings: EngineSettings) -> None:
    """Refuse a vLLM or SGLang that is not installed, or is of another version."""
    if settings.is_external:
        find_environment(settings)


def find_environment(settings: EngineSettings) -> EngineEnvironment:
    engine, wanted = settings.type, VERSIONS[settings.type]
    installed = default_folder(engine) / "bin" / "python"
    # Not resolved: a virtual environment's interpreter is a link, and only the link finds its packages.
    python = Path(settings.python or (installed if installed.exists() else sys.executable)).expanduser().absolute()
    advice = f"Run `pawl engine install {engine}`, with `--cpu` on a machine that has no GPU"
    advice += ", and unset rollout.engine.python." if settings.python else "."
    try:
        answer = subprocess.run([python, "-I", "-c", _QUESTION, engine], capture_output=True, check=True, timeout=120)
        version, uses_stand_ins = json.loads(answer.stdout.splitlines()[-1])
    except (OSError, subprocess.SubprocessError, ValueError, IndexError) as error:
        reason = brief(error) if isinstance(error, OSError) else "it does not answer as Python would"
        raise InputError(f"rollout.engine.python: cannot use {python} ({reason}). {advice}") from None
    if version is None:
        raise InputError(f"rollout.engine.type: {engine} is not installed for {python}. {advice}")
    if version.partition("+")[0] != wanted:
        raise InputError(f"rollout.engine.type: Pawl needs {engine} {wanted}, and {python} has {version}. {advice}")
    return EngineEnvironment(python, uses_stand_ins)
