"""Copies of the run directories that a released Pawl wrote, at another path than they were trained at."""

import json
import shutil
from pathlib import Path

import yaml

from pawl.components.config.section import flatten

FORMAT_1 = Path(__file__).parent / "fixtures/runs/format-1"
RUNS = ("grpo-killed", "grpo-bfloat16", "ppo", "dpo-lora", "xtoken", "episodes", "fork")
_WRITTEN_IN = "/tmp/format-1"


def released(name):
    return json.loads((FORMAT_1 / f"{name}.json").read_text())


def copy_run(name, folder):
    """The copy, and the overrides that say where its inputs are now."""
    shutil.copytree(FORMAT_1 / "inputs", folder / "inputs")
    run_dir = shutil.copytree(FORMAT_1 / name, folder / name)
    settings = flatten(yaml.safe_load((run_dir / "recipe.yaml").read_text()))
    paths = {key: value for key, value in settings.items() if str(value).startswith(_WRITTEN_IN)}
    return run_dir, [f"{key}={value.replace(_WRITTEN_IN, str(folder))}" for key, value in paths.items()]
