"""`pawl chat`, which talks to a model or serves it."""

from typing import Annotated

from pawl import pipelines
from pawl.cli.app import RESULTS, command
from pawl.cli.output import print_note, until_interrupted
from pawl.cli.parameters import argument, flag, option, overrides_argument
from pawl.components.errors import InputError


@command("pawl chat runs/first --against base", RESULTS)
def chat(
    source: Annotated[str, argument("SOURCE", "A run directory, checkpoint, adapter, model folder or Hub id.")],
    overrides: Annotated[list[str], overrides_argument("Overrides of recipe keys, such as model.precision=float32.")],
    against: Annotated[str | None, option("MODEL", "A second model to ask. `base` is the one SOURCE began as.")] = None,
    system: Annotated[str | None, option("TEXT", "The system prompt.", "the run's")] = None,
    temperature: Annotated[float | None, option("T", "0 is greedy.", "the run's for validation, or 0")] = None,
    max_new_tokens: Annotated[int | None, option("N", "The longest reply.", "the run's, or 512")] = None,
    serve: Annotated[bool, flag("--serve", "Serve by OpenAI's API, on loopback and with a key.")] = False,
    port: Annotated[int | None, option("N", "The port for --serve.", "8000")] = None,
) -> None:
    """Talk to a run, a checkpoint or a model, or serve it by OpenAI's API."""
    from pawl.cli.conversation import converse

    keys = {
        "data.system_prompt": system,
        "validation.temperature": temperature,
        "rollout.max_new_tokens": max_new_tokens,
        "rollout.endpoint.port": port,
    }
    settings = [*overrides, *(f"{key}={value}" for key, value in keys.items() if value is not None)]
    if not serve and any(setting.startswith("rollout.endpoint") for setting in settings):
        raise InputError("--port and rollout.endpoint are for --serve.")
    session = pipelines.chat(source, *["rollout.endpoint={}"] * serve, *settings, against=against)
    for note in session.notes:
        print_note(note)
    if serve:
        with until_interrupted():
            session.serve(lambda note: print(note, flush=True))
    else:
        converse(session)
