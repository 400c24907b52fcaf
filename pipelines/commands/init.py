"""Creation of a user's project from a template, with a recipe, sample data and a DVC pipeline."""

import os
import shutil
import subprocess
from pathlib import Path

from pawl.components.core.files import json_lines
from pawl.components.data.generators import word_problems
from pawl.components.errors import InputError
from pawl.components.storage.outputs import OutputFile, require_outside_runs
from pawl.infra.process.environment import prepare_environment

_TEMPLATES = Path(__file__).parents[1] / "projects"
# The subset of the word problems that each template starts with.
_SAMPLES = {"grpo": None, "pipeline": "pairs", "xtoken": "solutions"}
_RAW_DATA = "data/raw.jsonl"
_SKILLS = [f"{folder}/skills/pawl-experiment-notes/SKILL.md" for folder in (".agents", ".claude")]
_SAMPLE_ROWS = 640
_IGNORED = "/runs/\n__pycache__/\n"


def init(folder: str | os.PathLike[str] = ".", template: str = "grpo") -> list[str]:
    """Create a project, with Git and DVC repositories if needed, and return its new files. Nothing is overwritten."""
    root = Path(folder).absolute()
    if template not in _SAMPLES:
        raise InputError(f"The template must be {' or '.join(_SAMPLES)}, not {template!r}.")
    templates = sorted(path for path in (_TEMPLATES / template).iterdir() if path.is_file())
    made = [*(path.name for path in templates), _RAW_DATA, *_SKILLS]
    if root.exists() and not root.is_dir():
        raise InputError(f"{root} is not a folder.")
    require_outside_runs(root, "DIR")
    if taken := [name for name in (*made, f"{_RAW_DATA}.dvc") if os.path.lexists(root / name)]:
        raise InputError(f"{root} has {', '.join(taken)} already. Choose another folder.")
    if shutil.which("git") is None:
        raise InputError("git is not installed, and DVC needs it.")
    prepare_environment()
    from dvc.repo import Repo

    root.mkdir(parents=True, exist_ok=True)
    if subprocess.run(["git", "-C", root, "rev-parse"], capture_output=True).returncode:
        subprocess.run(["git", "init", "--quiet", root], check=True)
    if not (root / ".dvc").exists():
        with Repo.init(str(root), subdir=not (root / ".git").exists()) as repo, repo.config.edit() as config:
            config["core"].update(analytics=False, check_update=False)
    contents = {file.name: file.read_bytes() for file in templates}
    contents |= dict.fromkeys(_SKILLS, (_TEMPLATES / "SKILL.md").read_bytes())
    contents[_RAW_DATA] = json_lines(word_problems.generate("train", _SAMPLES[template])[:_SAMPLE_ROWS])
    for name, content in contents.items():
        OutputFile(root / name, "DIR").write(content)
    with (root / ".gitignore").open("a") as ignored:
        ignored.write(f"\n{_IGNORED}" if ignored.tell() else _IGNORED)
    with Repo(str(root)) as repo:
        repo.add(str(root / _RAW_DATA))
    return made
