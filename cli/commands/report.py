"""`pawl report`, which writes a page about runs."""

from typing import Annotated

from pawl import pipelines
from pawl.cli.app import RESULTS, command
from pawl.cli.parameters import argument, option

_SOLVED = "What passes: a reward to reach, or the name of a component that must be above 0."


@command("pawl report runs/first runs/second --output report.html", RESULTS)
def report(
    runs: Annotated[list[str], argument("RUN", "Run directories, or folders of runs such as a sweep's.")],
    output: Annotated[str, option("FILE", "A new file, or an earlier report.")] = "report.html",
    solved: Annotated[str | None, option("RULE", _SOLVED, "as for the accuracy")] = None,
    match: Annotated[str | None, option("TEXT", "Browse only the groups in which this text occurs.")] = None,
) -> None:
    """Write an HTML page with the curves and samples of runs."""
    print(f"Wrote {pipelines.report(*runs, output=output, solved=solved and _as_number(solved), match=match)}")


def _as_number(text: str) -> float | str:
    """Return the number that the text spells, or else the text."""
    try:
        return float(text)
    except ValueError:
        return text
