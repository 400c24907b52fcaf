"""The reward types, and the grader that calls them. To add a type, write its file and list its settings class here."""

from pawl.components.config.grading import GraderSettings
from pawl.components.rewards import settings

# The settings class for each value of `environment.type` that grades finished completions. The first is the default.
REWARDS: dict[str, type[GraderSettings]] = {
    "math": settings.MathSettings,
    "python": settings.PythonSettings,
    "reward_model": settings.ScorerSettings,
    "code": settings.CodeSettings,
    "judge": settings.JudgeSettings,
    "reasoning_gym": settings.ReasoningGymSettings,
    "none": settings.UngradedSettings,
}
