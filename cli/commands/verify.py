"""`pawl verify`, and the text of its result."""

from collections.abc import Iterator
from typing import Annotated, Any

from typer import Context

from pawl import pipelines
from pawl.cli.app import RESULTS, command
from pawl.cli.output import print_note, print_report
from pawl.cli.parameters import Json, Overrides, RunDir, flag, option
from pawl.components.errors import PawlError


@command("pawl verify runs/first --step 10", RESULTS)
def verify(
    context: Context,
    directory: RunDir,
    overrides: Overrides,
    step: Annotated[int | None, option("N", "The step to replay.", "that of the newest checkpoint")] = None,
    no_replay: Annotated[bool, flag("--no-replay", "Check the hashes only.")] = False,
    as_json: Json = False,
) -> None:
    """Check a run's files against their hashes, and replay one step."""
    if step is not None and no_replay:
        context.fail("--step and --no-replay cannot be used together.")
    result = pipelines.verify(directory, *overrides, step=step, replay=not no_replay, listener=print_note)
    print_report(result, as_json, lambda: verify_lines(result))
    if result["faults"]:
        raise PawlError("\n  ".join([f"{directory} does not verify:", *result["faults"]]))


def verify_lines(result: dict[str, Any]) -> Iterator[str]:
    """Describe the result of `pipelines.verify`. A run that does not verify is reported as an error instead."""
    if result["faults"]:
        return
    yield "Every file matches its hash."
    step, compared = result["replayed_step"], ", ".join(result["compared"])
    if result["check"] == "exact":
        yield f"Step {step} reproduces bit for bit: {compared}."
    elif result["check"] == "tolerance":
        yield f"Step {step} agrees within a tolerance, from its stored samples: {compared}."
        yield f"It was not compared bit for bit, because {result['reason']}."
    elif "reason" in result:
        yield f"No step was done again, because {result['reason']}."
