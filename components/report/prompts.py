"""The pass rate of each prompt over training, and the prompts that no sample solved."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pawl.components.report.messages import clipped
from pawl.components.report.scan import Scan

_FEWEST_PERIODS, _MOST_PERIODS = 4, 40
_LONGEST_PROMPT = 600


@dataclass(frozen=True)
class Prompts:
    """A scan's totals for each group, and the prompt that each group belongs to."""

    scan: Scan
    of_group: np.ndarray  # Prompts are numbered from 0, in the order of their first draws.
    graded: np.ndarray  # The samples that are known to have passed or not.
    passed: np.ndarray
    reward_sum: np.ndarray

    @classmethod
    def of(cls, scan: Scan) -> "Prompts":
        _, first, inverse = np.unique(scan.groups["prompt"], return_index=True, return_inverse=True)
        is_judged = scan.samples["is_judged"]
        values = is_judged, scan.samples["passes"], np.where(is_judged, scan.rewards, 0)
        return cls(scan, first.argsort().argsort()[inverse], *map(scan.by_group, values))

    def total(self, values: np.ndarray | None = None) -> np.ndarray:
        """Return the sum of a value over each prompt's groups. Without `values`, count the groups."""
        return np.bincount(self.of_group, values)

    def last_groups(self) -> np.ndarray:
        last = np.zeros(self.of_group.max() + 1, dtype=np.int64)
        np.maximum.at(last, self.of_group, np.arange(len(self.of_group)))
        return last

    def unsolved(self) -> np.ndarray:
        """Return the prompts that have graded samples of which none passed, those with the most samples first."""
        graded = self.total(self.graded)
        found = np.flatnonzero((graded > 0) & (self.total(self.passed) == 0))
        return found[np.argsort(-graded[found], kind="stable")]


def outcomes(prompts: Prompts) -> dict[str, Any]:
    """Return for each period the groups in which none, some and all passed, and the graded and the passing samples."""
    (periods, of_group), graded, passed = _periods(prompts.scan, _MOST_PERIODS), prompts.graded, prompts.passed
    kinds = (graded > 0) & (passed == 0), (passed > 0) & (passed < graded), (graded > 0) & (passed == graded)
    totals = np.stack([np.bincount(of_group, values) for values in (*kinds, graded, passed)], axis=1)
    return {"periods": periods, "totals": totals.astype(int).tolist()}


def pass_rates(prompts: Prompts, most_rows: int) -> dict[str, Any]:
    """Return at most `most_rows` prompts, each with its graded samples, passes and mean reward in each period."""
    (shown, least_draws), last, rows = _spread_prompts(prompts, most_rows), prompts.last_groups(), []
    usual_draws = int(np.median(prompts.total()[shown]))  # With more periods than that, most cells would be empty.
    periods, of_group = _periods(prompts.scan, min(max(usual_draws, _FEWEST_PERIODS), _MOST_PERIODS))
    for prompt in shown:
        own = np.flatnonzero(prompts.of_group == prompt)
        sums = (
            np.bincount(of_group[own], x[own]).tolist() for x in (prompts.graded, prompts.passed, prompts.reward_sum)
        )
        cells = [[index, int(n), int(k), total / n] for index, (n, k, total) in enumerate(zip(*sums, strict=True)) if n]
        rows.append(_describe(prompts, prompt, last[prompt]) | {"cells": cells})
    graded_prompts = int((prompts.total(prompts.graded) > 0).sum())
    return {"periods": periods, "prompts": graded_prompts, "least_draws": least_draws, "rows": rows}


def never_solved(prompts: Prompts, most_rows: int) -> dict[str, Any]:
    """Return how many prompts no stored sample solved, and a list of at most `most_rows` of them."""
    scan, unsolved, last = prompts.scan, prompts.unsolved(), prompts.last_groups()
    graded, draws, rewards = prompts.total(prompts.graded), prompts.total(), prompts.total(prompts.reward_sum)
    ungraded = prompts.total(scan.by_group(1 - scan.samples["is_judged"]))
    rows = [
        _describe(prompts, prompt, last[prompt])
        | {"draws": int(draws[prompt]), "graded": int(graded[prompt]), "ungraded": int(ungraded[prompt])}
        | {"reward": float(rewards[prompt] / graded[prompt]), "last_step": int(scan.groups["step"][last[prompt]])}
        for prompt in unsolved[:most_rows]
    ]
    return {"count": len(unsolved), "never_graded": int((graded == 0).sum()), "rows": rows}


def _periods(scan: Scan, most: int) -> tuple[list[list[int]], np.ndarray]:
    """Split the stored steps evenly. Return each period's first and last step, and the period of each group."""
    steps, of_group = np.unique(scan.groups["step"], return_inverse=True)
    count = min(len(steps), most)
    of_step = np.arange(len(steps)) * count // len(steps)
    return [steps[of_step == index][[0, -1]].tolist() for index in range(count)], of_step[of_group]


def _spread_prompts(prompts: Prompts, most: int) -> tuple[np.ndarray, int]:
    """Return prompts from the highest pass rate to the lowest, and how often each of them was drawn at least.

    If there are too many, they are evenly spaced in that order. A prompt that was drawn once shows no change, so it is
    passed over if there are enough others.
    """
    graded, draws = prompts.total(prompts.graded), prompts.total(prompts.graded > 0)
    least_draws = 2 if (draws > 0).sum() > most and (draws > 1).sum() >= most else 1
    found = np.flatnonzero(draws >= least_draws)
    rewards, rates = (prompts.total(values)[found] / graded[found] for values in (prompts.reward_sum, prompts.passed))
    ranked = found[np.lexsort((-rewards, -rates))]
    return ranked[np.linspace(0, len(ranked) - 1, min(most, len(ranked))).round().astype(int)], least_draws


def _describe(prompts: Prompts, prompt: int, group: int) -> dict[str, Any]:
    row = next(prompts.scan.rows(group), {"source": "", "row": "?", "prompt": "(Its file has just been pruned.)"})
    text = clipped(str(row["prompt"]), _LONGEST_PROMPT)
    return {"prompt": int(prompt), "source": str(row["source"]), "row": str(row["row"]), "text": text}
