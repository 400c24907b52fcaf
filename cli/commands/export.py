"""`pawl export`, which writes a checkpoint as a model."""

from typing import Annotated, cast

from pawl import pipelines
from pawl.cli.app import RESULTS, command
from pawl.cli.output import printable
from pawl.cli.parameters import Overrides, argument, flag, option


@command("pawl export runs/first my-model --step 10", RESULTS)
def export(
    source: Annotated[str, argument("SOURCE", "A run directory, or one of its checkpoints.")],
    output: Annotated[str, argument("OUTPUT", "A new folder.")],
    overrides: Overrides,
    step: Annotated[int | None, option("N", "The checkpoint's step.", "the newest")] = None,
    adapter_only: Annotated[bool, flag("--adapter-only", "Write only the LoRA adapters, in peft's format.")] = False,
    precision: Annotated[str, option("TYPE", "The weights' type: float32, bfloat16 or float16.")] = "float32",
    push_to_hub: Annotated[str | None, option("REPO", "Also upload the export to this repository on the Hub.")] = None,
    public: Annotated[bool, flag("--public", "Let that repository be public.")] = False,
) -> None:
    """Write a checkpoint as a Hugging Face model, with a model card."""
    result = pipelines.export(
        source,
        output,
        *overrides,
        step=step,
        adapter_only=adapter_only,
        precision=precision,
        push_to_hub=push_to_hub,
        public=public,
    )
    print(f"Wrote step {result['step']} to {result['model']}")
    if push_to_hub:
        print(f"Pushed it to {result['url']}, which is {'public' if public else 'private'}")
        if removed := cast(list[str], result["removed"]):
            print(f"Removed what would have been loaded in its place: {printable(', '.join(removed))}")
