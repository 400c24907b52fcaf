"""Successive halving: at steps N, 2N, 4N and so on, the worse half of a sweep's remaining runs is dropped.

Each decision reads only the metrics up to its step, so a sweep that is continued makes the same ones.
"""

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from pawl.components.config.schema import EarlyStoppingSettings, Recipe
from pawl.components.errors import InputError
from pawl.components.metrics.diagnosis import diagnose_run
from pawl.components.metrics.sample_scores import correct_components
from pawl.components.recipe.logged_metrics import stopping_conflicts, stopping_rule

Yardstick = tuple[str | None, str | None]  # Hashes of the reward and of the held-out rows that measure a run.
_GOALS = {None: None, "max": True, "min": False}
_OPTIONS = {"train.early_stopping.metric": "--metric", "train.early_stopping.higher_is_better": "--goal"}


@dataclass(frozen=True)
class Halving:
    first_step: int
    metric: str
    higher_is_better: bool

    def steps(self, total_steps: int) -> list[int]:
        """Return the steps after which runs are dropped."""
        doubling = (self.first_step << times for times in range(total_steps.bit_length()))
        return [step for step in doubling if step < total_steps]

    def score(self, lines: Sequence[Mapping[str, Any]], step: int) -> float | None:
        """Return a run's value at a step, or at its end if that came first. None means absent or not finite.

        A training metric is noisy, so it is averaged over the later half of those steps.
        """
        lines = [line for line in lines if 0 < line["step"] <= step and self.metric in line]
        counted = lines[-1:] if self.metric.startswith("validation/") else lines[len(lines) // 2 :]
        values = [line[self.metric] for line in counted]
        return fmean(values) if values and None not in values else None

    def survivors(self, scores: Mapping[str, float | None], unsound: Container[str] = ()) -> list[str]:
        """Return the better half, rounded up. Unsound runs rank below all sound ones, and a tie goes to the earlier."""
        sign = -1 if self.higher_is_better else 1
        ranked = sorted(scores, key=lambda name: (scores[name] is None, name in unsound, sign * (scores[name] or 0)))
        kept = ranked[: math.ceil(len(ranked) / 2)]
        return [name for name in scores if name in kept]


def is_unsound(lines: Sequence[Mapping[str, Any]], recipe: Recipe) -> bool:
    """Return whether these metrics show a collapse or a gamed reward. Samples are not read, as they may be pruned."""
    correct_names = set(correct_components(recipe).values())
    return bool(lines and diagnose_run(lines, correct_names=correct_names, expected=recipe.health.expected))


def checked_halving(
    first_step: int, metric: str | None, goal: str | None, runs: Sequence[tuple[Recipe, Yardstick]], total_steps: int
) -> Halving:
    """Return the rule, or raise `InputError` if it could not rank these runs."""
    if not isinstance(first_step, int) or not 0 < first_step < total_steps:
        raise InputError(f"must be a step before the last one, which is {total_steps}", key="--halve-at")
    if goal not in _GOALS:
        raise InputError(f"must be max or min, not {goal!r}", key="--goal")
    rules = {_rule(recipe, metric, _GOALS[goal]) for recipe, _ in runs}
    name, higher_is_better = min(rules)
    ways = {(yardstick, repr(recipe.algorithm) if name.endswith("loss") else None) for recipe, yardstick in runs}
    if not metric and (len(rules) > 1 or len(ways) > 1):
        problem = f"These runs differ in how {name} is measured, so it cannot rank them"
        raise InputError(problem, hint="Name a metric that means the same in all of them with --metric.")
    for every in (recipe.validation.every for recipe, _ in runs):
        if name.startswith("validation/") and first_step % every:
            problem = f"step {first_step} has no {name}, since validation.every is {every}"
            raise InputError(problem, key="--halve-at", hint="Choose a multiple of that, or another --metric.")
    return Halving(first_step, name, higher_is_better)


def _rule(recipe: Recipe, metric: str | None, higher_is_better: bool | None) -> tuple[str, bool]:
    """Return the metric and its direction, with the defaults and the checks that early stopping has for them."""
    settings = EarlyStoppingSettings(metric=metric or None, higher_is_better=higher_is_better, patience=1)
    recipe = replace(recipe, mode="train", train=replace(recipe.train, early_stopping=settings))
    for problem in stopping_conflicts(recipe):
        for key, option in _OPTIONS.items():
            problem = problem.replace(key, option)
        raise InputError(problem)
    rule = stopping_rule(recipe)
    assert rule is not None
    return str(rule.metric), bool(rule.higher_is_better)
