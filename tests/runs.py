"""Helpers for tests that run Pawl for real."""

import json
import subprocess
import sys
import time

import yaml
from safetensors.torch import load_file

PAWL = [sys.executable, "-m", "pawl.cli"]


def write_recipe(folder, recipe):
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    return str(folder / "recipe.yaml")


def pawl(*arguments, **options):
    return subprocess.run([*PAWL, *map(str, arguments)], capture_output=True, text=True, timeout=900, **options)


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def untimed_metrics(run_dir):
    lines = read_lines(run_dir / "metrics.jsonl")
    return [{name: value for name, value in line.items() if not name.startswith("timing/")} for line in lines]


def final_weights(run_dir):
    return load_file(run_dir / "model/model.safetensors")


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.1)
    return value
