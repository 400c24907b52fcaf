"""Look at runs: one run directory, or all of them in the UIs."""

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pawl.components.records import Row
from pawl.components.storage.branching import steps_within_reach
from pawl.components.storage.run_directory import RunDirectory
from pawl.infra.environment import prepare_environment
from pawl.infra.mlflow_server import external_mlflow_ui, local_mlflow
from pawl.infra.prefect_server import external_prefect_ui, local_prefect


def status(run_dir: str | os.PathLike[str]) -> dict[str, Any]:
    """Where a run stands, read from its directory alone. `state` is running, finished, failed or stopped."""
    directory = RunDirectory.existing(Path(run_dir))
    notes, lines = directory.state(), directory.metrics.read()
    if directory.is_in_use():
        state = "running"
    else:
        state = "finished" if directory.is_finished() else "failed" if notes.get("error") else "stopped"
    return {
        "run_dir": str(directory.path),
        "state": state,
        "step": lines[-1]["step"] if lines else 0,
        "total_steps": notes.get("total_steps"),
        "error": notes.get("error"),
        "metrics": lines[-1] if lines else {},
        "validation": [
            {"step": line["step"], **{name: line.get(f"validation/{name}") for name in ("accuracy", "loss")}}
            | ({"teacher_gap": line["validation/teacher_gap"]} if "validation/teacher_gap" in line else {})
            for line in lines
            if "validation/samples" in line
        ],
        "checkpoints": directory.checkpoints.complete(),
        "fork_steps": steps_within_reach(directory),
        "parent": directory.lineage().get("parent"),
        "model": str(directory.model_folder) if directory.is_finished() and directory.model_folder.is_dir() else None,
        "adapter": str(directory.adapter_folder)
        if directory.is_finished() and directory.adapter_folder.is_dir()
        else None,
    }


def before_and_after(run: dict[str, Any]) -> tuple[Row, Row] | None:
    """The first and last validation's samples for the prompt whose reward rose most. `run` is a `status`."""
    directory = RunDirectory(Path(run["run_dir"]))
    paths = [directory.rollouts_file(step, held_out=True) for step in (0, run["step"])]
    if "validation/accuracy" not in run["metrics"] or not all(path.exists() for path in paths):
        return None
    before, after = ({row["prompt"]: row for row in map(json.loads, path.read_text().splitlines())} for path in paths)
    pairs = [(row, after[prompt]) for prompt, row in before.items() if prompt in after]
    return max(pairs, key=lambda pair: pair[1]["reward"] - pair[0]["reward"], default=None)


@dataclass(frozen=True)
class Addresses:
    prefect: str
    mlflow: str
    prefect_api: str


@contextmanager
def ui() -> Iterator[Addresses]:
    """Serve the Prefect and MLflow UIs on loopback while the block runs. Servers set in the environment are used."""
    prepare_environment()
    with ExitStack() as stack:
        urls, started = [], []
        for external, local in ((external_prefect_ui(), local_prefect), (external_mlflow_ui(), local_mlflow)):
            if not external:
                started.append(stack.enter_context(local()))
            urls.append(external or started[-1].url)
        for server in started:
            server.wait_until_ready()
        yield Addresses(urls[0], urls[1], os.environ.get("PREFECT_API_URL") or f"{urls[0]}/api")
