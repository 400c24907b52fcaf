"""`pawl train` and `pawl fork`, which train a run."""

from typing import Annotated

from pawl import pipelines
from pawl.cli.app import TRAINING, command
from pawl.cli.parameters import Overrides, RecipeName, RunDir, option
from pawl.cli.progress import ProgressPrinter
from pawl.cli.run_summary import print_result
from pawl.components.core.handles import STAGES, Stage

_STAGE_HELP = f"Redo the next step from this stage, even if its results are still valid: {', '.join(STAGES)}."


@command("pawl train quickstart train.steps=40 --run-dir runs/first", TRAINING)
def train(
    recipe: RecipeName,
    overrides: Overrides,
    run_dir: Annotated[
        str | None, option("DIR", "The run directory. {hash} stands for a hash of the run's inputs.", "runs/RECIPE")
    ] = None,
    output: Annotated[str | None, option("DIR", "A new folder to copy the final model to.")] = None,
) -> None:
    """Start a run, or continue it."""
    print_result(pipelines.train(recipe, *overrides, run_dir=run_dir, output=output, listener=ProgressPrinter()))


@command("pawl fork runs/first --at-step 20 train.optimizer.lr=3e-6", TRAINING)
def fork(
    directory: RunDir,
    overrides: Overrides,
    at_step: Annotated[int | None, option("N", "The last shared step. Omit it to list the choices.")] = None,
    from_stage: Annotated[Stage | None, option("STAGE", _STAGE_HELP)] = None,
    run_dir: Annotated[str | None, option("DIR", "The fork's run directory.", "beside its parent")] = None,
) -> None:
    """Train a new run that branches off another."""
    run = pipelines.fork(
        directory, *overrides, at_step=at_step, from_stage=from_stage, run_dir=run_dir, listener=ProgressPrinter()
    )
    print_result(run)
