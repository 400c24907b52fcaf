"""Telling a pipeline from a recipe, and finding a pipeline's file."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pawl.components.core.text import read_text
from pawl.components.errors import InputError
from pawl.components.recipe.yaml_text import MAX_CHARACTERS, parse_yaml

PipelineSource = str | os.PathLike[str] | Mapping[str, Any]


def shipped_pipelines() -> dict[str, Path]:
    return {path.stem: path for path in sorted((Path(__file__).parents[1] / "recipes/pipelines").glob("*.yaml"))}


def pipeline_file(source: str | os.PathLike[str]) -> Path:
    path, shipped = Path(source), shipped_pipelines()
    if str(source) in shipped and not path.is_file():
        return shipped[str(source)]
    if not path.exists():
        raise InputError(f"{source}: no such file, nor a shipped pipeline ({', '.join(shipped)}).")
    return path


def is_pipeline(source: PipelineSource) -> bool:
    """Return whether the source has stages. A pipe can be read only once, so it is assumed not to."""
    if isinstance(source, Mapping):
        return "stages" in source
    if not (path := Path(source)).is_file():
        return str(source) in shipped_pipelines()
    raw = parse_yaml(read_text(path, MAX_CHARACTERS), str(path))
    return isinstance(raw, dict) and "stages" in raw


def refuse_pipeline(source: PipelineSource) -> None:
    """Raise `InputError` if a command that takes a recipe was given a pipeline."""
    if not is_pipeline(source):
        return
    if isinstance(source, Mapping):
        raise InputError("This is a pipeline, not a recipe: run it with `pipelines.pipeline`.")
    raise InputError(f"{source} is a pipeline, not a recipe: run it with `pawl pipeline {source}`.")
