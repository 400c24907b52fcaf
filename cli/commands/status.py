"""`pawl status`, which describes runs."""

from typing import Annotated

from pawl import pipelines
from pawl.cli.app import RESULTS, command
from pawl.cli.output import print_report
from pawl.cli.parameters import Json, argument
from pawl.cli.run_summary import status_lines
from pawl.cli.run_table import comparison_lines


@command("pawl status runs/first runs/second", RESULTS)
def status(
    directories: Annotated[list[str], argument("DIR...", "Run directories, or folders of runs such as a sweep's.")],
    as_json: Json = False,
) -> None:
    """Show a run's state and progress, or compare several runs."""
    result = pipelines.status(*directories)
    print_report(result, as_json, lambda: comparison_lines(result) if "runs" in result else status_lines(result))
