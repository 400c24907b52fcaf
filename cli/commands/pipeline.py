"""`pawl pipeline`, and the text of its result."""

from collections.abc import Iterator
from typing import Annotated, Any

from pawl import pipelines
from pawl.cli.app import TRAINING, command
from pawl.cli.output import table_lines
from pawl.cli.parameters import argument, option, overrides_argument
from pawl.cli.progress import ProgressPrinter
from pawl.cli.run_summary import status_lines

_RESULTS_HELP = (
    "Run only --stage: read earlier models from DIR/NAME, and copy its result to DIR/STAGE. This is for DVC."
)


@command("pawl pipeline pipeline.yaml seed=1 grpo.train.steps=40", TRAINING)
def pipeline(
    file: Annotated[str, argument("FILE", "A YAML file with stages, or a shipped pipeline that `pawl recipes` lists.")],
    overrides: Annotated[list[str], overrides_argument("Overrides for all stages, or STAGE.key=value for one.")],
    run_dir: Annotated[str | None, option("DIR", "The folder for all stages' results.", "runs/FILE")] = None,
    stage: Annotated[str | None, option("NAME", "Run only this stage and those that it needs.")] = None,
    results: Annotated[str | None, option("DIR", _RESULTS_HELP)] = None,
) -> None:
    """Run the stages of a pipeline whose inputs have changed."""
    listener = ProgressPrinter()
    result = pipelines.pipeline(file, *overrides, run_dir=run_dir, stage=stage, results=results, listener=listener)
    print(*_result_lines(result["stages"]), sep="\n")


def _result_lines(stages: dict[str, dict[str, Any]]) -> Iterator[str]:
    from pawl.cli.commands.evaluate import evaluation_report  # Importing it earlier would reorder the help.

    for name, stage in stages.items():
        if "evaluate" in stage:
            yield from (f"\nStage {name}", evaluation_report(stage["metrics"], list(stage["evaluate"].values())))
        elif not stage["reused"]:
            yield from (f"\nStage {name}", *status_lines(stage))
    yield ""
    rows = [{"stage": x, "state": "reused" if y["reused"] else "ran", "result": y["path"]} for x, y in stages.items()]
    yield from table_lines(rows)
