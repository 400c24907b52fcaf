"""Make a user's project: a recipe, sample data, a DVC pipeline and what else its template has."""

import os
import shutil
import subprocess
from pathlib import Path

from pawl.components.data import word_problems
from pawl.components.errors import InputError
from pawl.components.storage.files import write_atomically, write_lines
from pawl.infra.environment import prepare_environment

_TEMPLATES = Path(__file__).parent / "projects"
_SAMPLES = {"grpo": None, "xtoken": "solutions"}  # The subset of the word problems that each begins with.
_RAW_DATA = "data/raw.jsonl"
_SKILLS = [f"{folder}/skills/pawl-experiment-notes/SKILL.md" for folder in (".agents", ".claude")]
_SAMPLE_ROWS = 640
_IGNORED = "/runs/\n__pycache__/\n"


def init(folder: str | os.PathLike[str] = ".", template: str = "grpo") -> list[str]:
    """Returns the files made. It overwrites none, and starts a Git and a DVC repository where there is none."""
    root = Path(folder).absolute()
    if template not in _SAMPLES:
        raise InputError(f"The template must be {' or '.join(_SAMPLES)}, not {template!r}.")
    templates = sorted(path for path in (_TEMPLATES / template).iterdir() if path.is_file())
    made = [*(path.name for path in templates), _RAW_DATA, *_SKILLS]
    if root.exists() and not root.is_dir():
        raise InputError(f"{root} is not a folder.")
    if taken := [name for name in made if (root / name).exists()]:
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
    for file in templates:
        shutil.copyfile(file, root / file.name)
    for skill in _SKILLS:
        write_atomically(root / skill, (_TEMPLATES / "SKILL.md").read_bytes())
    write_lines(root / _RAW_DATA, word_problems.generate("train", _SAMPLES[template])[:_SAMPLE_ROWS])
    with (root / ".gitignore").open("a") as ignored:
        ignored.write(f"\n{_IGNORED}" if ignored.tell() else _IGNORED)
    with Repo(str(root)) as repo:
        repo.add(str(root / _RAW_DATA))
    return made
