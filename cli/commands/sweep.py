"""`pawl sweep`, which trains a run for each combination of values."""

from typing import Annotated, Literal

from pawl import pipelines
from pawl.cli.app import TRAINING, command
from pawl.cli.parameters import RecipeName, option, overrides_argument
from pawl.cli.progress import ProgressPrinter
from pawl.cli.run_table import comparison_lines
from pawl.components.errors import PawlError

_HALVE_HELP = "Drop the worse half of the runs after step N, and again after steps 2N, 4N and so on."


@command("pawl sweep quickstart train.optimizer.lr=1e-6,3e-6 --run-dir runs/lr", TRAINING)
def sweep(
    recipe: RecipeName,
    overrides: Annotated[list[str], overrides_argument("Recipe keys, each with one value or several to try: a,b.")],
    run_dir: Annotated[str | None, option("DIR", "The folder for the run directories.", "runs/RECIPE-sweep")] = None,
    halve_at: Annotated[int | None, option("N", _HALVE_HELP)] = None,
    metric: Annotated[str | None, option("NAME", "The metric that ranks runs.", "the held-out score")] = None,
    goal: Annotated[Literal["max", "min"] | None, option("max|min", "Which is better.", "by the metric's name")] = None,
) -> None:
    """Train a run for each combination of values."""
    result = pipelines.sweep(
        recipe, *overrides, run_dir=run_dir, halve_at=halve_at, metric=metric, goal=goal, listener=ProgressPrinter()
    )
    print("", *comparison_lines(result), sep="\n")
    if failed := sum(run["state"] == "failed" for run in result["runs"]):
        raise PawlError(f"{failed} of {len(result['runs'])} runs failed.")
