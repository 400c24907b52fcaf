"""The keyword reward, which is 1 for an answer that contains the row's keyword."""

from dataclasses import dataclass

from pawl.components.config.grading import GraderSettings
from pawl.components.config.schema import Recipe
from pawl.components.config.section import key
from pawl.components.errors import RowError
from pawl.components.records import Grade, Row
from pawl.components.rewards.base import Attempt, RewardFunction
from pawl.components.rows.columns import Columns


@dataclass(frozen=True, kw_only=True)
class KeywordSettings(GraderSettings):
    type: str = key("toy_keyword", "Reward 1 if the answer contains the row's keyword.")
    column: str = key("keyword", "The column that holds the keyword.", min_length=1)

    def build(self, recipe: Recipe) -> RewardFunction:
        return KeywordReward(self.column)

    def check_row(self, row: Row, columns: Columns) -> None:
        if not isinstance(row.get(self.column), str):
            raise RowError(f"the row needs text in its column {self.column!r}")


class KeywordReward(RewardFunction):
    def __init__(self, column: str) -> None:
        self._column = column

    def grade_one(self, attempt: Attempt) -> Grade:
        return Grade(float(attempt.row[self._column] in attempt.answer_part))
