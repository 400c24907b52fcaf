"""The recipe's keys for rewards that are given to a finished answer."""

from dataclasses import MISSING, dataclass
from typing import Any, Literal

from pawl.components.recipe.section import Section, key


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


GraderSettings = MathSettings | PythonSettings | ScorerSettings
