"""The reward types, and the grader that calls them. To add a type, write its file and list its settings class here."""

from pawl.components.config.grading import GraderSettings
from pawl.components.rewards import settings
from pawl.components.rewards.entries import RewardEntry, SumSettings, entry_class

# The settings class for each value of `environment.type` that grades finished completions. The first is the default.
REWARDS: dict[str, type[GraderSettings]] = {
    "math": settings.MathSettings,
    "python": settings.PythonSettings,
    "reward_model": settings.ScorerSettings,
    "code": settings.CodeSettings,
    "judge": settings.JudgeSettings,
    "reasoning_gym": settings.ReasoningGymSettings,
    "sum": SumSettings,
    "none": settings.UngradedSettings,
}
# The same for an entry of `environment.rewards`.
ENTRIES: dict[str, type[RewardEntry]] = {"python": entry_class(settings.ListedPythonSettings)} | {
    name: entry_class(each) for name, each in REWARDS.items() if name not in ("python", "sum", "none")
}
