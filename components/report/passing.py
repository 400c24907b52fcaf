"""The rule by which a stored sample counts as having solved its prompt."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from pawl.components.metrics.sample_scores import VERL_CORRECT, VERL_REWARD
from pawl.components.records import Row

BY_REWARD = ""  # Stands for a component where the whole reward decides, for want of anything better.


@dataclass(frozen=True)
class PassRule:
    """The test for a solved prompt. It follows a validation's accuracy, unless the user has `chosen` another."""

    correct: Mapping[str, str] = field(default_factory=dict)  # By dataset, the component that means a right answer.
    ungraded: Collection[str] = ()  # The datasets that have no reward.
    with_lists: Collection[str] = ()  # The datasets with several rewards, of which one may not apply to a sample.
    reward_from_step: int = 1  # The rewards of earlier steps were others, which may lack that component.
    chosen: str | float | None = None  # A component that must be above 0, or a reward that must be reached.

    def reward_of(self, row: Row) -> float | None:
        """Return the sample's reward, or None if it has none that says anything about the answer."""
        reward = row["reward"]
        if reward is None or row.get("left_out", bool(row["error"])) or row["source"] in self.ungraded:
            return None
        return float(reward) if math.isfinite(reward) else None

    def judge(self, row: Row, step: int) -> tuple[bool | None, str | None]:
        """Return whether the sample passes, or None if that is not known, and the component that decided, if any."""
        if self.reward_of(row) is None:
            return None, None
        if row["error"]:
            return False, None
        if isinstance(self.chosen, int | float):
            return row["reward"] >= self.chosen, None
        named = self.chosen or self.correct.get(row["source"])
        name = named or VERL_CORRECT
        values = row.get("logged", {}) | row["components"]
        if isinstance(value := values.get(name), int | float):
            return value > 0, name
        if not named or max(step, 1) < self.reward_from_step or (name == VERL_REWARD and not row["components"]):
            return row["reward"] > 0, BY_REWARD
        return None if row["source"] in self.with_lists and name.partition("/")[0] not in values else False, None

    def describe(self, components: Collection[str], has_other_rewards: bool) -> tuple[str, bool]:
        """Return the rule as a sentence, and whether it tells right answers from merely rewarded ones.

        `components` are those that decided. `has_other_rewards` is whether the whole reward decided for a sample
        and was neither 0 nor 1.
        """
        if isinstance(self.chosen, int | float):
            return f"A sample passes if its reward is at least {self.chosen:g}.", True
        if named := sorted({*components, *([self.chosen] if self.chosen else self.correct.values())}):
            rule = f"A sample passes if its reward's {' or '.join(named)} is above 0."
            if has_other_rewards:
                return f"{rule} Where the reward has no such part, any reward above 0 passes.", False
            return rule, True
        if not has_other_rewards:
            return "A sample passes if its reward is 1.", True
        return (
            "This reward does not say which answers are right, so any reward above 0 passes, partial credit too. "
            "To be stricter, give pawl report --solved a reward to reach or the name of a component.",
            False,
        )
