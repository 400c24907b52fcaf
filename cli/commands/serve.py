"""`pawl serve` and `pawl ui`, which run until they are stopped."""

import signal
from pathlib import Path
from typing import Annotated

from pawl import pipelines
from pawl.cli.app import RESULTS, TRAINING, command
from pawl.cli.output import as_asked_for, until_interrupted
from pawl.cli.parameters import RECIPE_HELP, argument, option
from pawl.cli.progress import ProgressPrinter


@command("pawl serve recipe.yaml --cron '0 2 * * *'", TRAINING)
def serve(
    words: Annotated[list[str], argument("RECIPE", f"{RECIPE_HELP} Or a pipeline. A key=value applies to all.")],
    cron: Annotated[str | None, option("CRON", "When to look for new inputs and train again, in UTC.")] = None,
    infra: Annotated[str | None, option("FILE", "Also serve deployments that launch on Kubernetes.")] = None,
) -> None:
    """Serve recipes and pipelines as Prefect deployments to start, retry and schedule."""
    overrides = [word for word in words if "=" in word and not Path(word).is_file()]
    recipes = [word for word in words if word not in overrides]
    with until_interrupted():
        pipelines.serve(*recipes, overrides=overrides, cron=cron, infra=infra, listener=ProgressPrinter())


@command("pawl ui", RESULTS)
def ui() -> None:
    """Serve the Prefect and MLflow web pages that show your runs."""
    print("Starting the servers...", flush=True)
    with until_interrupted(), pipelines.ui() as addresses:
        print(*map(as_asked_for, addresses.notes), "Press Ctrl-C to stop.", sep="\n", flush=True)
        while True:
            signal.pause()
