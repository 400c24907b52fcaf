"""Reward against length, as counts over every graded sample."""

from typing import Any

import numpy as np

from pawl.components.report.scan import Scan

_LENGTH_BINS, _REWARD_BINS = 40, 21


def reward_by_length(scan: Scan) -> dict[str, Any] | None:
    """Return a histogram over length and reward for all steps, and for the first and the last third of them."""
    is_graded = ~np.isnan(scan.rewards)
    if not is_graded.any():
        return None
    lengths, is_cut = (scan.samples[name][is_graded] for name in ("length", "is_cut"))
    rewards, steps = scan.rewards[is_graded], scan.groups["step"].astype(np.int32)[scan.samples["group"][is_graded]]
    shortest, lowest, highest = int(lengths.min()), float(rewards.min()), float(rewards.max())
    width = (int(lengths.max()) - shortest) // _LENGTH_BINS + 1
    columns = (lengths - shortest) // width
    # The bins are centred on their values, so that rewards of exactly 0 and 1 are drawn at 0 and 1.
    scaled = (rewards / 2 - lowest / 2) / (highest / 2 - lowest / 2 or 1)
    cells = columns * _REWARD_BINS + np.rint(scaled * (_REWARD_BINS - 1)).astype(np.int32)

    def period(name: str, first: int, last: int) -> dict[str, Any]:
        chosen = (steps >= first) & (steps <= last)
        own = columns[chosen]
        counts = np.bincount(cells[chosen])
        sizes, sums, cut = (np.bincount(own, values).tolist() for values in (None, rewards[chosen], is_cut[chosen]))
        varies = np.ptp(scaled[chosen]) > 0 and np.ptp(lengths[chosen]) > 0
        return {
            "name": name,
            "steps": [first, last],
            "cells": [[*divmod(int(cell), _REWARD_BINS), int(counts[cell])] for cell in np.flatnonzero(counts)],
            "columns": [[index, n, sums[index] / n, int(cut[index])] for index, n in enumerate(sizes) if n],
            "correlation": float(np.corrcoef(lengths[chosen], scaled[chosen])[0, 1]) if varies else None,
        }

    present = np.unique(steps).tolist()
    periods, third = [period("All steps", present[0], present[-1])], max(len(present) // 3, 1)
    if len(present) > 1:
        periods += [period("Early", present[0], present[third - 1]), period("Late", present[-third], present[-1])]
    axes = {"shortest": shortest, "width": width, "lowest": lowest, "highest": highest, "reward_bins": _REWARD_BINS}
    return axes | {"periods": periods}
