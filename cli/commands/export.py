"""`pawl export`, which writes a checkpoint as a model."""

from typing import Annotated

from pawl import pipelines
from pawl.cli.app import RESULTS, command
from pawl.cli.parameters import Overrides, argument, flag, option


@command("pawl export runs/first my-model --step 10", RESULTS)
def export(
    source: Annotated[str, argument("SOURCE", "A run directory, or one of its checkpoints.")],
    output: Annotated[str, argument("OUTPUT", "A new folder.")],
    overrides: Overrides,
    step: Annotated[int | None, option("N", "The checkpoint's step.", "the newest")] = None,
    adapter_only: Annotated[bool, flag("--adapter-only", "Write only the LoRA adapters, in peft's format.")] = False,
) -> None:
    """Write a checkpoint as a Hugging Face model, with a model card."""
    result = pipelines.export(source, output, *overrides, step=step, adapter_only=adapter_only)
    print(f"Wrote step {result['step']} to {result['model']}")
