"""Measures held-out accuracy against steps and time, for Pawl and TRL: `python -m benchmarks.learning DIR`.

Pawl runs a pipeline whose stage `grpo` gets each seed. TRL then trains the same SFT model on the same prompts, with the
same reward and settings. `DIR` keeps each finished curve, so the same command continues.
"""

import argparse
import json
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

from pawl import pipelines
from pawl.components.storage.run_directory import RunDirectory
from pawl.infra.process.environment import prepare_environment

_COLOURS = {"Pawl": "#3b6fb6", "TRL": "#d9822b"}


@dataclass(frozen=True)
class Point:
    """One validation. `seconds` is the time of the steps up to it, without start-up, validations and checkpoints."""

    step: int
    seconds: float
    accuracy: float
    tokens: float  # The mean length of an answer.


@dataclass(frozen=True)
class Curve:
    recipe: str  # The file of the resolved settings.
    points: list[Point]


def pawl_curve(pipeline: str, overrides: list[str], seed: int, folder: Path) -> Curve:
    os.environ["PAWL_HOME"] = str(folder / "home")
    pipelines.pipeline(pipeline, *overrides, f"grpo.seed={seed}", run_dir=folder / "pipeline")
    run = RunDirectory((folder / "pipeline/grpo").resolve())
    lines = run.metrics.read()
    points = [
        Point(line["step"], seconds, line["validation/accuracy"], line["validation/avg_length"])
        for line, seconds in zip(lines, accumulate(map(_training_seconds, lines)), strict=True)
        if "validation/accuracy" in line
    ]
    return Curve(str(run.recipe_file), points)


def _training_seconds(line: dict[str, Any]) -> float:
    aside = line.get("timing/train/validate", 0) + line.get("timing/train/checkpoint", 0)
    return line["timing/train/total_step_time"] - aside if line["step"] else 0.0


def trl_curve(recipe: str, seconds: float | None) -> Curve:
    from benchmarks.trl_learning import validations

    return Curve(recipe, [Point(*found) for found in validations(Path(recipe), seconds)])


def _kept(file: Path, measure: Callable[..., Curve], *arguments: object) -> Curve:
    """Return the curve in `file`, after measuring it in a fresh process if there is none."""
    if not file.exists():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
            file.write_text(json.dumps(asdict(executor.submit(measure, *arguments).result())))
    stored = json.loads(file.read_text())
    return Curve(stored["recipe"], [Point(**point) for point in stored["points"]])


def draw_curves(curves: dict[tuple[str, int], Curve], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure((8, 3), layout="constrained")
    by_step, by_time = figure.subplots(1, 2, sharey=True)
    lines = {}
    for (system, _), curve in curves.items():
        style = {"color": _COLOURS[system], "marker": "o", "markersize": 3, "alpha": 0.8}
        accuracies = [point.accuracy for point in curve.points]
        by_step.plot([point.step for point in curve.points], accuracies, **style)
        (lines[system],) = by_time.plot([point.seconds / 60 for point in curve.points], accuracies, **style)
    by_step.set(xlabel="GRPO steps", ylabel="Held-out accuracy", ylim=(0, None))
    by_time.set(xlabel="Minutes of training")
    by_step.legend(lines.values(), lines.keys(), frameon=False, loc="lower right")
    for panel in (by_step, by_time):
        panel.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the runs and their curves")
    parser.add_argument("overrides", nargs="*", help="of the pipeline, such as grpo.train.steps=50")
    parser.add_argument("--pipeline", default="arithmetic")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--trl-seeds", type=int, nargs="*", help="default: the same seeds")
    parser.add_argument("--trl-minutes", type=float, help="stop each TRL run after this much training. Default: never")
    parser.add_argument("--chart", type=Path, help="a picture to write")
    arguments = parser.parse_args()
    prepare_environment()
    folder, curves = arguments.folder.absolute(), dict[tuple[str, int], Curve]()
    folder.mkdir(parents=True, exist_ok=True)
    for seed in arguments.seeds:
        settings = arguments.pipeline, arguments.overrides, seed, folder
        curves["Pawl", seed] = _kept(folder / f"pawl-{seed}.json", pawl_curve, *settings)
    for seed in arguments.seeds if arguments.trl_seeds is None else arguments.trl_seeds:
        limit = arguments.trl_minutes and 60 * arguments.trl_minutes
        curves["TRL", seed] = _kept(folder / f"trl-{seed}.json", trl_curve, curves["Pawl", seed].recipe, limit)

    print("| System | Seed | Steps | Seconds a step | Accuracy | Tokens an answer |\n|---|---|---|---|---|---|")
    for (system, seed), curve in curves.items():
        first, last = curve.points[0], curve.points[-1]
        changes = f"{first.accuracy:.3f} to {last.accuracy:.3f} | {first.tokens:.1f} to {last.tokens:.1f}"
        print(f"| {system} | {seed} | {last.step} | {last.seconds / last.step:.1f} | {changes} |")
    if arguments.chart:
        draw_curves(curves, arguments.chart)


if __name__ == "__main__":
    main()
