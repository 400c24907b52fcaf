"""The list of shipped recipes, which `pawl recipes` prints."""

from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

from pawl.components.config.schema import Recipe
from pawl.components.recipe.load import load_recipe
from pawl.pipelines.launch.pipeline_source import shipped_pipelines
from pawl.pipelines.launch.recipe_source import shipped_recipes
from pawl.pipelines.staged.loading import load_pipeline


def list_recipes() -> list[dict[str, Any]]:
    """Return each shipped recipe's `name`, `algorithm`, `model`, `hardware`, how it has been `run`, and `about`.

    The shipped pipelines follow, with an `algorithm` such as `sft, then grpo`.
    """
    found = [_describe(name, path, [load_recipe(path)]) for name, path in shipped_recipes().items()]
    for name, path in shipped_pipelines().items():
        stages = load_pipeline(path).stages.values()
        found.append(_describe(name, path, [stage.recipe for stage in stages if not stage.is_evaluation]))
    return found


def _describe(name: str, path: Path, stages: Sequence[Recipe]) -> dict[str, Any]:
    """Describe a recipe from its settings and its opening comment, whose last line is `Has been run: HOW`."""
    comment = takewhile(lambda line: line.startswith("#"), path.read_text().splitlines())
    about, run = " ".join(line.lstrip("# ") for line in comment).split(" Has been run: ")
    gpus = max(0 if x.gpus_per_node == "auto" else x.nodes * x.gpus_per_node for x in (y.resources for y in stages))
    hardware = f"{gpus} x 80 GB GPU" if gpus else "a CPU or any GPU"
    algorithms = ", then ".join(recipe.algorithm.type for recipe in stages)
    settings = {"algorithm": algorithms, "model": stages[0].model.name, "hardware": hardware}
    return {"name": name, **settings, "run": run, "about": about}
