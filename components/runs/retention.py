"""Pruning of checkpoints, journal, images and rollouts. It reads only the directory, so it holds across restarts."""

import math
from collections.abc import Sequence
from functools import cmp_to_key
from itertools import groupby
from typing import Any

from pawl.components.config.schema import CheckpointSettings
from pawl.components.metrics import sample_scores as scoring
from pawl.components.metrics.sample_scores import MEASURES, RowKey, SampleScore, row_scores
from pawl.components.runs.validations import Validations
from pawl.components.storage.journal import AHEAD
from pawl.components.storage.run_directory import RunDirectory

_IMAGE_SECONDS = 86_400


def best_steps(directory: RunDirectory, steps: Sequence[int], settings: CheckpointSettings) -> list[int]:
    """Return the `keep_best` of these steps under each reward and set of held-out rows that the run has had.

    Metrics under two rewards cannot be compared, so neither reward may cost the other its checkpoints.
    A step that lacks the metric is never chosen.
    """
    if not settings.keep_best:
        return []
    lines, validations = {line["step"]: line for line in directory.metrics.read()}, Validations(directory)
    steps = [step for step in steps if lines.get(step, {}).get(settings.metric) is not None]
    if settings.metric.startswith("validation/"):
        series = validations.series(steps)
    else:
        series = [list(some) for _, some in groupby(steps, validations.training_reward)]
    rankings = (_ranked([lines[step] for step in some], validations, settings) for some in series)
    return [step for ranking in rankings for step in ranking[: settings.keep_best]]


def _ranked(lines: Sequence[dict[str, Any]], validations: Validations, settings: CheckpointSettings) -> list[int]:
    """Return the steps, best first. A tie goes to the newer step."""
    sign, values = 1 if settings.higher_is_better else -1, {line["step"]: line[settings.metric] for line in lines}
    # Where gradings failed, two steps are compared only on the rows that were graded in both.
    by_sample = values if _may_lack_rows(lines) else ()
    scores = {step: list(map(SampleScore.of_row, validations.rows(step))) for step in by_sample}

    def order(first: int, second: int) -> int:
        lead = sign * (values[first] - values[second])
        if scores.get(first) and scores.get(second):
            both = scoring.floor_rewards(scores[first], scores[second])
            ours, theirs = (_row_scores(settings.metric, some, scoring.leading_measure(*both)) for some in both)
            shared = ours.keys() & theirs.keys()
            if 2 * len(shared) < max(len(ours), len(theirs)):  # So few rows must not cost a well-measured checkpoint.
                lead = len(ours) - len(theirs)
            elif shared:
                lead = sign * math.fsum(ours[row] - theirs[row] for row in shared)
        return (1 if lead > 0 else -1) if lead else first - second

    return sorted(values, key=cmp_to_key(order), reverse=True)


def _may_lack_rows(lines: Sequence[dict[str, Any]]) -> bool:
    return any(
        line.get("validation/grader_errors")
        or line.get("validation/grader_timeouts")
        or line.get("validation/graded_rows", math.inf) < line.get("validation/samples", 0)
        for line in lines
    )


def _row_scores(metric: str, scores: Sequence[SampleScore], leading: str) -> dict[RowKey, float]:
    """Return each graded row's value of the metric, or nothing if the metric does not depend on grading."""
    name = metric.removeprefix("validation/")
    if metric.startswith("validation/rewards/"):
        return row_scores(scores, lambda score: score.components.get(name.removeprefix("rewards/")))
    if name == "pass_k":
        return {row: float(max(x) > 0) for row, x in scoring.values_by_row(scores, MEASURES[leading]).items()}
    if metric in ("validation/accuracy", "validation/reward"):
        return row_scores(scores, MEASURES[leading if name == "accuracy" else name])
    return {}


def prune_checkpoints(directory: RunDirectory, settings: CheckpointSettings, finished_step: int) -> None:
    """Delete old checkpoints, and the journal up to the second-newest one. A best checkpoint keeps no journal."""
    steps = [step for step in directory.checkpoints.complete() if step <= finished_step]
    newest = steps[-settings.keep :]
    kept = {*newest, *best_steps(directory, steps, settings)}
    if best := directory.read_state().best:
        kept.add(best.step)
    if len(steps) > 1:
        directory.journal.forget_through(newest[-2:][0])
        _prune_images(directory)
    for step in set(steps) - kept:
        directory.remove_checkpoint(step)


def _prune_images(directory: RunDirectory) -> None:
    """Delete unreferenced images, except recently used ones: an image is stored before the journal refers to it."""
    if unused := set(directory.images.unused_for(_IMAGE_SECONDS)):
        journal = directory.journal
        unused -= {x for step in (AHEAD, *journal.steps()) for e in journal.entries(step) for x in journal.media(e)}
        for sha256 in unused.intersection(directory.images.unused_for(_IMAGE_SECONDS)):
            directory.images.path(sha256).unlink()


def prune_rollouts(directory: RunDirectory, keep: int, finished_step: int) -> None:
    old = [path for step, path in directory.rollouts_files().items() if step <= finished_step - keep]
    directory.checksums.forget(old)
    for path in old:
        path.unlink()
