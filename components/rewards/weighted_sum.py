"""The weighted sum of a list of rewards, and the start of any reward's processes."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

from pawl.components.config.grading import GraderSettings
from pawl.components.config.schema import Recipe
from pawl.components.core.files import digest_of
from pawl.components.errors import InputError
from pawl.components.records import Grade
from pawl.components.rewards.base import Attempt, RewardFunction
from pawl.components.rewards.entries import RewardEntry, SumSettings, default_name
from pawl.components.rewards.isolation import IsolatedReward

_FAILED = ".error"  # Ends the key of the remark on a failure. No name has a dot, and a reward's own keys have a slash.


class WeightedSum(RewardFunction, ExitStack):
    """A list of rewards, each in a process of its own, so that they share no modules, deadline or crash."""

    def __init__(self, recipe: Recipe, settings: SumSettings) -> None:
        super().__init__()
        self.settings = settings
        with ExitStack() as stack:
            pairs = zip(settings.rewards, settings.single_rewards(), strict=True)
            self._running = [stack.enter_context(start_entry(recipe, *pair)) for pair in pairs]
            self.push(stack.pop_all())
        self.code_digest = summed_code(settings, [reward.code_digest for reward in self._running])
        self.bindings = [binding for reward in self._running for binding in reward.bindings]

    def grade(self, attempts: Sequence[Attempt]) -> list[Grade]:
        by_reward = [reward.grade(attempts) for reward in self._running]
        return [summed(self.settings.rewards, grades) for grades in zip(*by_reward, strict=True)]


def start_reward(recipe: Recipe, settings: GraderSettings) -> IsolatedReward | WeightedSum:
    return WeightedSum(recipe, settings) if isinstance(settings, SumSettings) else IsolatedReward(recipe, settings)


def start_entry(recipe: Recipe, entry: RewardEntry, reward: GraderSettings) -> IsolatedReward:
    """Start one reward of a list. An error names the entry's keys."""
    try:
        return IsolatedReward(recipe, reward)
    except InputError as error:
        key = f"environment.rewards.{entry.name}"
        raise InputError(error.message.replace(" environment.", f" {key}."), key=key) from None


def summed_code(settings: SumSettings, codes: Sequence[str | None]) -> str:
    """Combine the code hashes of a list's rewards. A file may hold several functions, so their names count too."""
    pairs = zip(settings.rewards, codes, strict=True)
    return digest_of({x.name: (default_name(getattr(x, "function", None), x.type), code) for x, code in pairs})


def summed(entries: Sequence[RewardEntry], grades: Sequence[Grade]) -> Grade:
    """Combine one sample's grades. A reward with a weight is a component, and one without is a logged metric."""
    pairs = list(zip(entries, grades, strict=True))
    weights = {entry.name: entry.weight for entry in entries if entry.weight}
    if failed := [(entry, grade) for entry, grade in pairs if entry.weight and grade.error]:
        entry, grade = min(failed, key=lambda pair: pair[1].transient)  # A service's failure must not excuse a sample.
        error = f"{entry.name}: {grade.error}"
        return replace(grade, error=error, logged={}, remarks={}, weights=weights)
    components, logged, remarks = dict[str, float](), dict[str, float](), dict[str, str]()
    for entry, grade in pairs:
        if grade.error:
            remarks[entry.name + _FAILED] = grade.error
        elif grade.applies:
            (components if entry.weight else logged)[entry.name] = grade.reward
        logged |= {f"{entry.name}/{name}": x for name, x in {**grade.logged, **grade.components}.items()}
        remarks |= {f"{entry.name}/{name}": x for name, x in grade.remarks.items()}
    terms = [weights[name] * value for name, value in components.items()]
    if not math.isfinite(sum(terms)):
        return Grade(error=f"the weighted sum of {components} is not finite", weights=weights)
    applying = {name: weights[name] for name in components}
    return Grade(math.fsum(terms), components, applies=bool(terms), logged=logged, remarks=remarks, weights=applying)


def logging_failures(grade: Grade) -> dict[str, str]:
    """Return the errors of a list's rewards with weight 0, by name. They leave the sample graded."""
    remarks = grade.remarks.items() if grade.weights else ()
    return {key.removesuffix(_FAILED): error for key, error in remarks if "/" not in key}
