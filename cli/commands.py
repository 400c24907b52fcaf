"""Each command: call the function of the same name, and print what it returns."""

import contextlib
import json
import signal
from argparse import Namespace
from collections.abc import Callable
from typing import Any

from pawl import pipelines
from pawl.cli.progress import ProgressPrinter
from pawl.infra.local_server import LOOPBACK
from pawl.infra.mlflow_server import MLFLOW_PORT, external_mlflow_ui
from pawl.infra.prefect_server import PREFECT_PORT, external_prefect_ui
from pawl.pipelines.inspecting import before_and_after
from pawl.pipelines.scoring import scored_rows


def train(arguments: Namespace) -> None:
    run = pipelines.train(arguments.recipe, *arguments.overrides, run_dir=arguments.run_dir, listener=ProgressPrinter())
    print()
    if pair := before_and_after(run):
        print(f"The held-out prompt that gained most: {_shortened(pair[0]['prompt'])}")
        for label, row in zip(("before", "after"), pair, strict=True):
            print(f"  {label:6} (reward {row['reward']:g}): {_shortened(row['completion'])}")
        print()
    _print_status(run)
    for name, external, port in (
        ("Prefect", external_prefect_ui(), PREFECT_PORT),
        ("MLflow", external_mlflow_ui(), MLFLOW_PORT),
    ):
        print(f"{name + ' UI:':13}{external or f'run `pawl ui`, which serves it at http://{LOOPBACK}:{port}'}")


def check(arguments: Namespace) -> None:
    result = pipelines.check(arguments.recipe, *arguments.overrides, recipe_only=arguments.recipe_only)
    if arguments.json:
        print(json.dumps(result, indent=2, default=str))
        return
    if data := result.get("data"):
        print(f"Model:       {result['recipe']['model']['name']}")
        print(f"Training:    {data['train_rows']} rows, {data['train_tokens']} prompt tokens, {result['steps']} steps")
        print(f"Validation:  {data['validation_rows']} rows")
        print(f"Longest prompt: {data['longest_prompt']} tokens. The first, as the model reads it:")
        print(f"\n{data['first_prompt']}\n", *result["notes"], sep="\n")
    print(f"{arguments.recipe} is valid.")


def score(arguments: Namespace) -> None:
    for row in scored_rows(arguments.recipe, arguments.file, arguments.overrides):
        print(json.dumps(row), flush=True)


def status(arguments: Namespace) -> None:
    run = pipelines.status(arguments.run_dir)
    if arguments.json:
        print(json.dumps(run, indent=2))
    else:
        _print_status(run)


def ui(arguments: Namespace) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    print("Starting the servers...", flush=True)
    with contextlib.suppress(KeyboardInterrupt), pipelines.ui() as addresses:
        print(f"Prefect: {addresses.prefect}\nMLflow:  {addresses.mlflow}\nPress Ctrl-C to stop.", flush=True)
        while True:
            signal.pause()


def _print_status(run: dict[str, Any]) -> None:
    print(f"Run:         {run['run_dir']}")
    print(f"State:       {run['state']} at step {run['step']} of {run['total_steps']}")
    if run["error"]:
        print(f"Error:       {run['error']}")
    if (reward := run["metrics"].get("train/reward")) is not None:
        print(f"Reward:      {reward:.3f}")
    if points := run["validation"]:
        ends = points[:1] + points[1:][-1:]
        print("Validation:  " + " -> ".join(f"{point['accuracy']:.3f} (step {point['step']})" for point in ends))
    print(f"Checkpoints: {', '.join(f'step {step}' for step in run['checkpoints']) or 'none'}")
    if run["model"]:
        print(f"Model:       {run['model']}")


def _shortened(text: str, limit: int = 400) -> str:
    """One printable line, since a model may write anything, terminal escapes included."""
    line = "".join(char if char.isprintable() else " " for char in text)
    return line if len(line) <= limit else f"{line[: limit // 2]} [...] {line[-limit // 2 :]}"


COMMANDS: dict[str, Callable[[Namespace], None]] = {f.__name__: f for f in (train, check, score, status, ui)}
