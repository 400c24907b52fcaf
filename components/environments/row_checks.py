"""What a grader needs of a row, checked before training. Faults are `ValueError`s."""

from pawl.components.environments.code_rows import read_tests
from pawl.components.environments.judge_prompt import question
from pawl.components.environments.reasoning_tasks import read_task_name
from pawl.components.recipe.grading import CodeSettings, JudgeSettings, ReasoningGymSettings
from pawl.components.records import Row


def check_row(row: Row, settings: object) -> None:
    if isinstance(settings, CodeSettings):
        read_tests(row)
    elif isinstance(settings, JudgeSettings):
        question(settings, "", "", row)
    elif isinstance(settings, ReasoningGymSettings):
        read_task_name(row)


def row_demands(settings: object) -> object:
    """All that decides whether `check_row` accepts a row."""
    return getattr(settings, "type", None), getattr(settings, "prompt", None)
