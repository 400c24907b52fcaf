"""The recipe's keys for rewards that are given to a finished answer."""

from dataclasses import MISSING, dataclass
from typing import Any, Literal

from pawl.components.recipe.section import Section, key

CODE_SPARE_SECONDS = 3  # Of the code grader's `timeout`, for starting and ending sandboxes.


@dataclass(frozen=True, kw_only=True)
class RewardSettings(Section):
    workers: int = key(1, "Grader processes.", ge=1)
    on_error: Literal["exclude", "zero", "stop"] = key(
        "exclude",
        "A failed grading or episode is left out of baseline and loss, counts as reward 0, or fails the step.",
    )


@dataclass(frozen=True, kw_only=True)
class GradingSettings(RewardSettings):
    timeout: float = key(10.0, "Seconds that one call of the grader may take.", gt=0, le=86_400)
    tools: tuple[str, ...] = key(
        (), "Functions that the model may call before it answers: `file.py:name`, or a shipped one.", path=True
    )


@dataclass(frozen=True, kw_only=True)
class MathSettings(GradingSettings):
    type: Literal["math"] = key("math", "Reward 1 if the final answer equals the row's, by math-verify.")


@dataclass(frozen=True, kw_only=True)
class PythonSettings(GradingSettings):
    type: Literal["python"] = key("python", "Reward from your own function.")
    function: str = key(MISSING, "`file.py:name` or `package.module:name`.", path=True)


@dataclass(frozen=True, kw_only=True)
class ScorerSettings(GradingSettings):
    type: Literal["reward_model"] = key("reward_model", "Reward from a sequence classifier with one label.")
    timeout: float = key(600.0, "Seconds that a reward model may take for 64 completions.", gt=0, le=86_400)
    model: str = key(MISSING, "The reward model's folder or Hub id.", path=True, min_length=1)
    revision: str | None = key(None, "Its Hub branch, tag or commit.")
    chat_template_kwargs: dict[str, Any] = key(dict, "Arguments of its chat template, as in its training.")
    trust_remote_code: bool = key(False, "Run Python code that comes with it.")
    precision: Literal["auto", "float32", "bfloat16"] = key("float32", "Of its weights and computation.")
    microbatch_tokens: int = key(4096, "Tokens per forward pass, padding included.", ge=1)


@dataclass(frozen=True, kw_only=True)
class SandboxedSettings(GradingSettings):
    isolation: Literal["bubblewrap", "none"] = key(
        "bubblewrap", "With `none`, what the model writes runs with your access to files and the network."
    )


@dataclass(frozen=True, kw_only=True)
class CodeSettings(SandboxedSettings):
    type: Literal["code"] = key("code", "Reward 1 if the completion's Python passes all of the row's tests.")
    timeout: float = key(120.0, "Seconds for all of a solution's cases. A slower one has reward 0.", gt=0, le=86_400)
    time_limit: float = key(10.0, "Seconds for a solution's unit tests, or for each of its cases.", gt=0)
    memory_mb: int = key(1024, "The address space of a solution.", ge=64, le=2**20)
    output_mb: int = key(16, "What it may print, and the size of a file that it writes.", ge=1, le=1024)


@dataclass(frozen=True, kw_only=True)
class JudgeSettings(GradingSettings):
    type: Literal["judge"] = key("judge", "Reward from 0 to 1 by a model behind an OpenAI-compatible URL.")
    timeout: float = key(600.0, "Seconds that a judge may take for 64 completions, with retries.", gt=0, le=86_400)
    url: str = key(MISSING, "The judge's base URL, such as `http://localhost:8000/v1`.")
    model_name: str = key(MISSING, "The judge's name on that server.", min_length=1)
    key_variable: str | None = key(None, "The environment variable that holds its key. Unset: no key is sent.")
    prompt: str | None = key(None, "What it is asked, with `{prompt}`, `{completion}` and `{row.COLUMN}` filled in.")
    min_score: float = key(0.0, "The score that is reward 0.")
    max_score: float = key(10.0, "The score that is reward 1.")
    score_pattern: str | None = key(None, "A regular expression with a group for the score. Unset: `Score: N`.")
    request: dict[str, Any] = key(dict, "Further fields of each request, such as `temperature` and `max_tokens`.")
    request_timeout: float = key(120.0, "Seconds to wait for one reply.", gt=0)
    concurrency: int = key(16, "Requests at once, from each grader process.", ge=1, le=64)
    retries: int = key(3, "Times to ask again after a passing fault or a reply without a score.", ge=0, le=100)


@dataclass(frozen=True, kw_only=True)
class ReasoningGymSettings(SandboxedSettings):
    type: Literal["reasoning_gym"] = key("reasoning_gym", "Reward from the scorer of the row's reasoning-gym task.")
    timeout: float = key(30.0, "Seconds that a task's scorer may take for one answer.", gt=0, le=86_400)


@dataclass(frozen=True, kw_only=True)
class UngradedSettings(GradingSettings):
    type: Literal["none"] = key("none", "No reward, for learning from a teacher alone or for collecting text.")


GraderSettings = (
    MathSettings
    | PythonSettings
    | ScorerSettings
    | CodeSettings
    | JudgeSettings
    | ReasoningGymSettings
    | UngradedSettings
)
