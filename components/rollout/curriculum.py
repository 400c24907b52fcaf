"""A curriculum: it walks the usual order of the rows, and skips prompts by their recent pass rate.

The choice is a pure function of the seed and of earlier steps' pass rates, so a continued run makes the same one.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from pawl.components.config.curriculum import CurriculumSettings
from pawl.components.core.seeds import derive_seed
from pawl.components.storage.pass_rates import RowPosition

_SEEDS = 2**63  # `derive_seed` is uniform below this.


@dataclass(frozen=True)
class Standing:
    """What is known about a row: its recent pass rate, and the last step that sampled it."""

    pass_rate: float
    step: int


@dataclass(frozen=True)
class Choice:
    """The draws of one round, and counts of the draws that were looked at to find them."""

    draws: Sequence[int]
    new: int  # Chosen draws whose row has no pass rate yet.
    skipped: int
    set_aside: int  # The skipped draws whose row is solved.


class PassHistory:
    """The pass rates of each row's groups, by step."""

    def __init__(self, memory: float) -> None:
        self._memory = memory
        self._standings: dict[RowPosition, list[Standing]] = defaultdict(list)

    def add(self, step: int, pass_rates: Iterable[tuple[RowPosition, float]]) -> None:
        """Add a step's groups. Steps must be added in order."""
        for row, rate in pass_rates:
            earlier = self._standings[row]
            recent = rate + self._memory * (earlier[-1].pass_rate - rate) if earlier else rate
            earlier.append(Standing(recent, step))

    def standing(self, row: RowPosition, through_step: int) -> Standing | None:
        """Return the row's standing as it was after a step, or None if it had not been graded by then."""
        return next((known for known in reversed(self._standings.get(row, ())) if known.step <= through_step), None)


def chance(standing: Standing | None, step: int, settings: CurriculumSettings) -> float:
    """Return the chance that `step` samples a row whose turn has come.

    4p(1 - p) is the variance of passing, scaled to 1 at its peak. A group's advantages are 0 where that variance is.
    """
    if standing is None:
        return 1.0
    if standing.pass_rate >= settings.solved_rate:
        return float(step - standing.step >= settings.recheck_after)
    return max(4 * standing.pass_rate * (1 - standing.pass_rate), settings.min_chance)


def choose(
    candidates: range,
    count: int,
    standing_of: Callable[[int], Standing | None],
    step: int,
    seed: int,
    settings: CurriculumSettings,
) -> Choice:
    """Return the first `count` draws that their chance accepts. If too few are, the likeliest others fill the round."""
    chances, accepted = dict[int, float](), list[int]()
    for draw in candidates:
        chances[draw] = chance(standing_of(draw), step, settings)
        if derive_seed(seed, "curriculum", draw) < chances[draw] * _SEEDS:
            accepted.append(draw)
            if len(accepted) == count:
                break
    others = sorted(chances.keys() - set(accepted), key=lambda draw: (-chances[draw], draw))
    draws = sorted(accepted + others[: count - len(accepted)])
    skipped = [draw for draw in others[count - len(accepted) :] if draw < draws[-1]]
    return Choice(
        # A range names the same journal entries as a run without a curriculum, which a fork or a sweep can then reuse.
        draws=tuple(draws) if skipped else range(draws[0], draws[-1] + 1),
        new=sum(standing_of(draw) is None for draw in draws),
        skipped=len(skipped),
        set_aside=sum(not chances[draw] for draw in skipped),
    )
