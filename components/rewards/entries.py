"""The settings of `environment.rewards`: a list of rewards of any types, each with a name and a weight."""

import copy
import re
from collections.abc import Iterator
from dataclasses import MISSING, astuple, dataclass, fields, make_dataclass
from typing import Any, ClassVar

from pawl.components.config.grading import GraderSettings, RewardSpec
from pawl.components.config.schema import Recipe
from pawl.components.config.section import FREE, NEXT_STEP, Variant, key
from pawl.components.errors import RowError
from pawl.components.records import Row
from pawl.components.rewards.base import RewardFunction
from pawl.components.rows.columns import Columns

_NAME = re.compile(r"[^\W\d][\w-]*")  # A name is a part of metrics' names and of overrides' keys.
# An entry lacks the keys that belong to the whole environment, and has its own `timeout` and `weight`.
_NOT_OF_AN_ENTRY = ("workers", "on_error", "correct", "tools", "timeout", "weights")


def default_name(function: object, reward_type: object) -> str:
    """Return the name of an entry that states none."""
    return function.rpartition(":")[2] if isinstance(function, str) else str(reward_type)


@dataclass(frozen=True, kw_only=True)
class RewardEntry(Variant):
    """One reward of a list. `entry_class` makes a subclass for each reward type, which adds that type's keys."""

    reward_class: ClassVar[type[GraderSettings]]

    name: str = key("", "The reward's name in metrics and overrides. Unset: that of its function, or its type.")
    weight: float = key(1.0, "The reward's factor in the sum. With 0 it is only logged.")
    timeout: float | None = key(
        None, "Seconds for one call. Unset: `environment.timeout`.", resume=FREE, gt=0, le=86_400
    )

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", self.name or default_name(getattr(self, "function", None), self.type))

    def __reduce__(self) -> tuple[object, ...]:
        return _entry, (self.reward_class, vars(self))  # The class has no name by which it could be imported.

    def reward(self, timeout: float | None) -> GraderSettings:
        """Return the settings of this reward alone. `timeout` is the list's."""
        own = {name: value for name, value in vars(self).items() if name not in RewardEntry.__dataclass_fields__}
        if seconds := self.timeout or timeout:
            own["timeout"] = seconds
        return self.reward_class(**own)


_CLASSES: dict[type[GraderSettings], type[RewardEntry]] = {}


def entry_class(reward_class: type[GraderSettings]) -> type[RewardEntry]:
    """Return the class of a list's entries of this reward type."""
    if reward_class not in _CLASSES:
        _CLASSES[reward_class] = _new_class(reward_class)
    return _CLASSES[reward_class]


def _new_class(reward_class: type[GraderSettings]) -> type[RewardEntry]:
    keys = [(x.name, x.type, copy.copy(x)) for x in fields(reward_class) if x.name not in _NOT_OF_AN_ENTRY]
    name, namespace = f"{reward_class.__name__}Entry", {"reward_class": reward_class}
    return make_dataclass(name, keys, bases=(RewardEntry,), namespace=namespace, frozen=True, kw_only=True)


def _entry(reward_class: type[GraderSettings], values: dict[str, Any]) -> RewardEntry:
    return entry_class(reward_class)(**values)


@dataclass(frozen=True, kw_only=True)
class SumSettings(GraderSettings):
    type: str = key("sum", "The weighted sum of `rewards`. A section that has that key needs no type.")
    timeout: float | None = key(  # type: ignore[assignment]
        None, "Seconds for one call of any reward. Unset: its type's default.", resume=FREE, gt=0, le=86_400
    )
    rewards: tuple[RewardEntry, ...] = key(
        MISSING, "The rewards. Each also has the keys of its `type`, which is `python` if unset.", resume=NEXT_STEP
    )

    @property
    def spec(self) -> RewardSpec:  # type: ignore[override]
        """The needs of all the rewards, whatever their weights, so that a weight never changes which rows are used."""
        return RewardSpec(*map(any, zip(*(astuple(x.reward_class.spec) for x in self.rewards), strict=True)))

    def single_rewards(self) -> tuple[GraderSettings, ...]:
        return tuple(entry.reward(self.timeout) for entry in self.rewards)

    def build(self, recipe: Recipe) -> RewardFunction:
        from pawl.components.rewards.weighted_sum import WeightedSum

        return WeightedSum(recipe, self)

    def check_row(self, row: Row, columns: Columns) -> None:
        for entry, reward in zip(self.rewards, self.single_rewards(), strict=True):
            try:
                reward.check_row(row, columns)
            except RowError as error:
                raise RowError(f"for the reward {entry.name}: {error}") from None

    def validate(self) -> Iterator[str]:
        names = [entry.name for entry in self.rewards]
        if not any(entry.weight for entry in self.rewards):
            yield "rewards needs a reward whose weight is not 0"
        for index, (name, reward) in enumerate(zip(names, self.single_rewards(), strict=True)):
            if problems := list(reward.validate()):
                yield from (f"rewards.{index}.{problem}" for problem in problems)
            elif not _NAME.fullmatch(name):
                yield f"rewards.{index}.name must be letters, digits, _ and -, not begin with a digit: {name!r:.60}"
            elif name in names[:index]:
                yield f"rewards.{index} is called {name}, as is rewards.{names.index(name)}: give it another name"
        if self.correct and self.correct.partition("/")[0] not in names:
            yield f"correct must be {' or '.join(names)}, or NAME/KEY for a part of one, not {self.correct!r:.60}"
