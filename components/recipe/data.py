"""The recipe's keys for rows and their rewards."""

from dataclasses import MISSING, dataclass
from typing import Literal

from pawl.components.recipe.section import Section, key


@dataclass(frozen=True, kw_only=True)
class DataSource(Section):
    name: str | None = key(None, "A JSONL or JSON file, a Hub dataset id, or `word-problems`.", path=True, min_length=1)
    subset: str | None = key(None, "The Hub dataset's configuration.")
    split: str | None = key(None, "Of a Hub or built-in dataset. Unset: `train`; for validation, a held-out split.")
    repo: str | None = key(None, "In place of `name`: a DVC or Git repository, as a folder or URL.", path=True)
    path: str | None = key(None, "The file within `repo`.", min_length=1)
    revision: str | None = key(None, "A branch, tag or commit of `repo`. Unset: its `HEAD`.")


@dataclass(frozen=True, kw_only=True)
class DataSettings(Section):
    train: DataSource = key(MISSING, "The training rows. Plain text stands for `{name: TEXT}`.")
    validation: DataSource | None = key(None, "The held-out rows, in the same form. Unset: no validation.")
    prompt_key: str | None = key(None, "The column of prompts, as text or messages. Unset: recognised by name.")
    answer_key: str | None = key(None, "The column of answers for `math`. Unset: recognised by name.")
    system_prompt: str | None = key(None, "Put before each prompt that has no system message of its own.")
    prompt_template: str | None = key(None, "Text around the last user message, with `{prompt}` in its place.")
    shuffle: bool = key(True, "Draw the rows in a new seeded order each epoch.")
    overlong: Literal["drop", "error"] = key("drop", "What to do with a prompt that fills `model.max_length`.")


@dataclass(frozen=True, kw_only=True)
class GradingSettings(Section):
    timeout: float = key(10.0, "Seconds that one call of the grader may take.", gt=0, le=86_400)
    workers: int = key(1, "Grader processes.", ge=1)
    on_error: Literal["exclude", "zero", "stop"] = key(
        "exclude", "A failed grading leaves its sample out of baseline and loss, counts as reward 0, or fails the step."
    )


@dataclass(frozen=True, kw_only=True)
class MathSettings(GradingSettings):
    type: Literal["math"] = key("math", "Reward 1 if the final answer equals the row's, by math-verify.")


@dataclass(frozen=True, kw_only=True)
class PythonSettings(GradingSettings):
    type: Literal["python"] = key("python", "Reward from your own function.")
    function: str = key(MISSING, "`file.py:name` or `package.module:name`.", path=True)


EnvironmentSettings = MathSettings | PythonSettings
