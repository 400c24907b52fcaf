"""`pawl rollouts`, which prints a run's samples with their rows."""

import json
import re
from typing import Annotated

from pawl import pipelines
from pawl.cli.app import RESULTS, command
from pawl.cli.parameters import argument, flag, option, overrides_argument
from pawl.components.errors import InputError

StepList = Annotated[str | None, option("STEPS", "Only these steps of a run, such as 4 or 1,10-20.", "all")]
HeldOut = Annotated[bool, flag("--held-out", "Read the samples of a run's validations.")]


@command("pawl rollouts runs/quickstart --steps 4", RESULTS)
def rollouts(
    run: Annotated[str, argument("RUN", "A run directory, or one of its files of rollouts.")],
    overrides: Annotated[list[str], overrides_argument("Where a dataset has moved, such as data.train.name=FILE.")],
    steps: StepList = None,
    held_out: HeldOut = False,
    tokens: Annotated[bool, flag("--tokens", "Include each sample's token ids.")] = False,
) -> None:
    """Print a run's samples as JSONL, each with its dataset row."""
    for line in pipelines.rollouts(run, *overrides, steps=parsed_steps(steps), held_out=held_out, tokens=tokens):
        print(json.dumps(line))


def parsed_steps(text: str | None) -> list[int | range] | None:
    """Read steps and inclusive ranges that are separated by commas."""
    if text is None:
        return None
    steps: list[int | range] = []
    for part in text.split(","):
        if not (found := re.fullmatch(r"([0-9]{1,12})(?:-([0-9]{1,12}))?", part.strip())):
            raise InputError(f"{text!r:.80} must look like 4 or 1,10-20", key="--steps")
        steps.append(range(int(found[1]), int(found[2]) + 1) if found[2] else int(found[1]))
    return steps
