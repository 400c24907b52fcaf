"""The list of shipped recipes, which `pawl recipes` prints."""

from itertools import takewhile
from pathlib import Path
from typing import Any

from pawl.components.recipe.load import load_recipe
from pawl.pipelines.launch.recipe_source import shipped_recipes


def list_recipes() -> list[dict[str, Any]]:
    """Return each shipped recipe's `name`, `algorithm`, `model`, `hardware`, how it has been `run`, and `about`."""
    return [_describe(name, path) for name, path in shipped_recipes().items()]


def _describe(name: str, path: Path) -> dict[str, Any]:
    """Describe a recipe from its settings and its opening comment, whose last line is `Has been run: HOW`."""
    recipe, comment = load_recipe(path), takewhile(lambda line: line.startswith("#"), path.read_text().splitlines())
    about, run = " ".join(line.lstrip("# ") for line in comment).split(" Has been run: ")
    nodes, gpus = recipe.resources.nodes, recipe.resources.gpus_per_node
    hardware = "a CPU or any GPU" if gpus in ("auto", 0) else f"{nodes * gpus} x 80 GB GPU"
    settings = {"algorithm": recipe.algorithm.type, "model": recipe.model.name, "hardware": hardware}
    return {"name": name, **settings, "run": run, "about": about}
