"""Each command: call the function of the same name, and print what it returns."""

import contextlib
import json
import signal
import sys
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from pawl import pipelines
from pawl.cli.check_report import report_lines
from pawl.cli.evaluation_report import evaluation_report
from pawl.cli.launch_commands import k8s, slurm
from pawl.cli.progress import ProgressPrinter
from pawl.cli.projection_report import projection_lines
from pawl.cli.tables import table_lines
from pawl.components.errors import PawlError
from pawl.components.storage.branching import as_ranges
from pawl.infra.local_server import LOOPBACK
from pawl.infra.mlflow_server import MLFLOW_PORT, external_mlflow_ui
from pawl.infra.prefect_server import PREFECT_PORT, external_prefect_ui
from pawl.infra.stop import handling_signals
from pawl.pipelines.inspecting import before_and_after
from pawl.pipelines.scoring import scored_rows


def train(arguments: Namespace) -> None:
    places = {"run_dir": arguments.run_dir, "output": arguments.output}
    _print_result(pipelines.train(arguments.recipe, *arguments.overrides, **places, listener=ProgressPrinter()))


def fork(arguments: Namespace) -> None:
    options = {name: getattr(arguments, name) for name in ("at_step", "from_stage", "run_dir")}
    _print_result(pipelines.fork(arguments.directory, *arguments.overrides, **options, listener=ProgressPrinter()))


def evaluate(arguments: Namespace) -> None:
    options = {name: getattr(arguments, name) for name in ("model", "against", "data", "k", "output", "samples")}
    metrics = pipelines.evaluate(arguments.source, *arguments.overrides, **options)
    names = [arguments.model or arguments.source, *filter(None, [arguments.against])]
    print(json.dumps(metrics, indent=2) if arguments.json else evaluation_report(metrics, names))


def export(arguments: Namespace) -> None:
    result = pipelines.export(arguments.source, arguments.output, *arguments.overrides, step=arguments.step)
    print(f"Wrote step {result['step']} to {result['model']}")


def verify(arguments: Namespace) -> None:
    options = {"step": arguments.step, "replay": not arguments.no_replay}
    listener = partial(print, file=sys.stderr)
    result = pipelines.verify(arguments.directory, *arguments.overrides, **options, listener=listener)
    if arguments.json:
        print(json.dumps(result, indent=2))
    if result["faults"]:
        raise PawlError("\n  ".join([f"{arguments.directory} does not verify:", *result["faults"]]))
    if not arguments.json:
        print("Every file matches its hash.")
        if result["replayed_step"]:
            print(f"Step {result['replayed_step']} reproduces bit for bit: {', '.join(result['compared'])}.")


def serve(arguments: Namespace) -> None:
    overrides = [word for word in arguments.overrides if "=" in word and not Path(word).is_file()]
    recipes = [word for word in arguments.overrides if word not in overrides]
    with contextlib.suppress(KeyboardInterrupt), handling_signals():
        pipelines.serve(
            *recipes, overrides=overrides, cron=arguments.cron, infra=arguments.infra, listener=ProgressPrinter()
        )


def node(arguments: Namespace) -> None:
    options = {name: getattr(arguments, name) for name in ("head", "port", "cpus", "gpus") if name in arguments}
    with contextlib.suppress(KeyboardInterrupt), handling_signals():
        pipelines.node(arguments.address, **options, listener=ProgressPrinter())


def engine(arguments: Namespace) -> None:
    options = {"cpu": arguments.cpu, "path": arguments.path, "listener": ProgressPrinter()}
    python = pipelines.install_engine(arguments.engine, **options)
    where = f" rollout.engine.python={python}" if arguments.path else ""
    print(f"Installed. Select it with rollout.engine.type={arguments.engine}{where}")


def init(arguments: Namespace) -> None:
    made = pipelines.init(arguments.directory, arguments.template)
    print(f"Made {', '.join(made)} in {Path(arguments.directory).absolute()}.")
    print("Run `dvc repro` there for a trained and evaluated model. Then put your own rows in data/raw.jsonl.")


def projection(arguments: Namespace) -> None:
    options = {name: getattr(arguments, name) for name in ("student", "teacher", "trust_remote_code")}
    if arguments.action == "build":
        result = pipelines.build_projection(**options, output=arguments.output, top_k=arguments.top_k)
    else:
        result = pipelines.show_projection(arguments.file, *arguments.texts, **options)
    print(json.dumps(result, indent=2) if arguments.json else "\n".join(projection_lines(result)))


def check(arguments: Namespace) -> None:
    depth = {"recipe_only": arguments.recipe_only, "layout_only": arguments.layout_only}
    result = pipelines.check(arguments.recipe, *arguments.overrides, **depth)
    if arguments.json:
        print(json.dumps(result, indent=2, default=str))
        return
    print(*report_lines(result), f"{arguments.recipe} is valid.", sep="\n")


def import_recipe(arguments: Namespace) -> None:
    options = {"output": arguments.output, "recipe_only": arguments.recipe_only}
    text = pipelines.import_recipe(arguments.file, *arguments.overrides, **options)
    print(f"Wrote {arguments.output}.\n" if arguments.output else text, end="")


def recipes(arguments: Namespace) -> None:
    found, columns = pipelines.list_recipes(), ("name", "algorithm", "model", "hardware", "run")
    print(json.dumps(found, indent=2) if arguments.json else "\n".join(table_lines(found, columns)))


def doctor(arguments: Namespace) -> None:
    found = pipelines.doctor()
    print(json.dumps(found, indent=2) if arguments.json else "\n".join(table_lines(found)))
    if problems := [finding["name"] for finding in found if finding["state"] == "problem"]:
        raise PawlError(f"There is a problem with {', '.join(problems)}.")


def score(arguments: Namespace) -> None:
    for row in scored_rows(arguments.recipe, arguments.file, arguments.overrides):
        print(json.dumps(row), flush=True)


def status(arguments: Namespace) -> None:
    run = pipelines.status(arguments.directory)
    if arguments.json:
        print(json.dumps(run, indent=2))
    else:
        _print_status(run)


def ui(arguments: Namespace) -> None:
    print("Starting the servers...", flush=True)
    with contextlib.suppress(KeyboardInterrupt), handling_signals(), pipelines.ui() as addresses:
        print(f"Prefect: {addresses.prefect}\nMLflow:  {addresses.mlflow}\nPress Ctrl-C to stop.", flush=True)
        while True:
            signal.pause()


def _print_result(run: dict[str, Any]) -> None:
    print()
    if pair := before_and_after(run):
        gained = pair[1]["reward"] > pair[0]["reward"]
        heading = "The held-out prompt that gained most" if gained else "No held-out prompt gained. One of them"
        print(f"{heading}: {_shortened(pair[0]['prompt'])}")
        for label, row in zip(("before", "after"), pair, strict=True):
            print(f"  {label:6} (reward {row['reward']:g}): {_shortened(row['completion'])}")
        print()
    _print_status(run)
    for name, external, port in (
        ("Prefect", external_prefect_ui(), PREFECT_PORT),
        ("MLflow", external_mlflow_ui(), MLFLOW_PORT),
    ):
        print(f"{name + ' UI:':13}{external or f'run `pawl ui`, which serves it at http://{LOOPBACK}:{port}'}")


def _print_status(run: dict[str, Any]) -> None:
    print(f"Run:         {run['run_dir']}")
    print(f"State:       {run['state']} at step {run['step']} of {run['total_steps']}")
    if run["error"]:
        print(f"Error:       {run['error']}")
    if (reward := run["metrics"].get("train/reward")) is not None:
        print(f"Reward:      {reward:.3f}")
    for name in ("accuracy", "teacher_gap", "loss"):
        if points := [point for point in run["validation"] if point.get(name) is not None]:
            ends = points[:1] + points[1:][-1:]
            print(f"Validation:  {name} " + " -> ".join(f"{point[name]:.3f} (step {point['step']})" for point in ends))
    print(f"Checkpoints: {', '.join(f'step {step}' for step in run['checkpoints']) or 'none'}")
    print(f"Can fork at: {as_ranges(run['fork_steps'])}")
    if run["parent"]:
        print(f"Forked from: {run['parent']['run_dir']} at step {run['parent']['step']}")
    if run["model"]:
        print(f"Model:       {run['model']}")
    if run["adapter"]:
        print(f"Adapter:     {run['adapter']}")


def _shortened(text: str, limit: int = 400) -> str:
    """One printable line, since a model may write anything, terminal escapes included."""
    line = "".join(char if char.isprintable() else " " for char in text)
    return line if len(line) <= limit else f"{line[: limit // 2]} [...] {line[-limit // 2 :]}"


COMMANDS: dict[str, Callable[[Namespace], None]] = {
    "eval": evaluate,
    "import": import_recipe,
    **{f.__name__: f for f in (projection, recipes, doctor, k8s, slurm)},
    **{f.__name__: f for f in (train, check, score, status, ui, export, fork, verify, serve, init, node, engine)},
}
