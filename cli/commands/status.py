"""`pawl status`, which describes runs."""

from pawl import pipelines
from pawl.cli.app import RESULTS, command
from pawl.cli.output import print_report
from pawl.cli.parameters import Json, RunDir
from pawl.cli.run_summary import status_lines


@command("pawl status runs/first", RESULTS)
def status(directory: RunDir, as_json: Json = False) -> None:
    """Show a run's state, progress and checkpoints."""
    run = pipelines.status(directory)
    print_report(run, as_json, lambda: status_lines(run))
