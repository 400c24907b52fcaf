"""Pawl installed outside the checkout. Its dependencies are borrowed from the environment of the tests."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.runs import write_recipe

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.install


def _unwanted(folder, names):
    return shutil.ignore_patterns(".*", "*.egg-info", "__pycache__", *["runs", "build"] * (folder == ROOT))(
        folder, names
    )


def run(*command, **options):
    return subprocess.check_output(list(map(str, command)), text=True, **options)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_pawl_has_its_recipes_and_trains(source, toy, tmp_path):
    copy, venv = tmp_path / "copy", tmp_path / "venv"
    shutil.copytree(ROOT, copy, ignore=lambda folder, names: _unwanted(Path(folder), names))
    pip = (sys.executable, "-m", "pip", "--quiet")
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, copy)
        (requirement,) = tmp_path.glob("pawl_rl-*.whl")
    else:
        git = ("git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.invalid")
        for step in ("init -q", "add .", "commit -qm copy"):
            run(*git, *step.split())
        requirement = f"git+{copy.as_uri()}"
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    run(*pip, "--python", venv / "bin/python", "install", "--no-deps", requirement)
    shutil.rmtree(copy)
    # A plain path does not run that folder's own .pth files, so the editable install stays out of sight.
    (next(venv.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    outside = {"cwd": tmp_path, "env": {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}}
    assert str(venv) in run(venv / "bin/python", "-c", "import pawl.flows; print(pawl.flows.__file__)", **outside)
    checked = json.loads(run(venv / "bin/pawl", "check", "quickstart", "--recipe-only", "--json", **outside))
    assert checked["recipe"]["data"]["train"]["name"] == "word-problems"
    assert "finished at step 1" in run(
        venv / "bin/pawl", "train", write_recipe(tmp_path, toy), "train.steps=1", **outside
    )
