"""The settings of the shipped reward types. The loader imports this module, so each imports its reward lazily."""

import re
from collections.abc import Iterator
from dataclasses import MISSING, dataclass, replace
from typing import Any, ClassVar, Literal, Self
from urllib.parse import urlsplit

from pawl.components.config.grading import GraderSettings, RewardSpec
from pawl.components.config.schema import Recipe
from pawl.components.config.section import CONTENT, FREE, NEXT_STEP, key
from pawl.components.core.user_code import is_reference
from pawl.components.records import Row
from pawl.components.rewards.base import RewardFunction, Ungraded
from pawl.components.rows.columns import Columns

CODE_SPARE_SECONDS = 3  # The part of the code reward's `timeout` that is kept for starting and ending sandboxes.
PLACEHOLDER = re.compile(r"\{(prompt|completion|min_score|max_score|row\.[^{}\n]+)\}")  # In a judge's prompt.


@dataclass(frozen=True, kw_only=True)
class MathSettings(GraderSettings):
    spec = RewardSpec(reads_answer=True, starts_early=False)

    type: str = key("math", "Reward 1 if the final answer equals the row's.")
    verifier: Literal["pawl", "math_verify", "dapo", "answer_tags"] = key(
        "pawl", "Whose rules find and compare the answer: Pawl's, or a published recipe's.", if_absent="pawl"
    )

    def build(self, recipe: Recipe) -> RewardFunction:
        from pawl.components.rewards.maths.reward import MathReward, PublishedMathReward

        columns = {name: Columns.of(source) for name, source in recipe.data.sources().items()}
        return MathReward(columns) if self.verifier == "pawl" else PublishedMathReward(columns, self.verifier)

    def check_row(self, row: Row, columns: Columns) -> None:
        from pawl.components.rewards.maths.expected_answer import read_expected

        read_expected(row, columns)


@dataclass(frozen=True, kw_only=True)
class PythonSettings(GraderSettings):
    spec = RewardSpec(runs_user_code=True)
    may_decline: ClassVar[bool] = False  # Whether None means that it does not apply, in any signature, as in TRL's.

    type: str = key("python", "Reward from your own function.")
    function: str = key(MISSING, "A function or a list: `file.py:name` or `module:name`.", resume=CONTENT, path=True)
    weights: tuple[float, ...] = key(
        (), "Each listed function's weight. 0 only logs it.", resume=NEXT_STEP, if_absent=()
    )
    options: dict[str, Any] = key(dict, "Further keyword arguments of the function.", resume=NEXT_STEP, if_absent={})

    def build(self, recipe: Recipe) -> RewardFunction:
        from pawl.components.rewards.functions.reward import PythonReward

        return PythonReward(recipe, self)

    def validate(self) -> Iterator[str]:
        if not is_reference(self.function):
            yield "function must look like my_rewards.py:score"


class ListedPythonSettings(PythonSettings):
    """A function among `environment.rewards`."""

    may_decline = True


@dataclass(frozen=True, kw_only=True)
class ScorerSettings(GraderSettings):
    spec = RewardSpec(reads_prompt=True, needs_gpu=True, starts_early=False)

    type: str = key("reward_model", "Reward from a sequence classifier with one label.")
    timeout: float = key(600.0, "Seconds that the model may take for 64 completions.", resume=FREE, gt=0, le=86_400)
    model: str = key(MISSING, "The reward model's folder or Hub id.", resume=CONTENT, path=True, min_length=1)
    revision: str | None = key(None, "The reward model's Hub branch, tag or commit.", resume=CONTENT)
    chat_template_kwargs: dict[str, Any] = key(dict, "The chat template arguments that the model was trained with.")
    trust_remote_code: bool = key(False, "Run Python code that comes with the reward model.", resume=FREE)
    precision: Literal["auto", "float32", "bfloat16"] = key("float32", "The dtype of the reward model.")
    microbatch_tokens: int = key(4096, "Tokens per forward pass, padding included.", resume=FREE, ge=1)

    def build(self, recipe: Recipe) -> RewardFunction:
        from pawl.components.rewards.reward_model import ModelReward

        return ModelReward(self, recipe.data.sources(), may_use_gpu=recipe.resources.gpus_per_node != 0)

    def files_digest(self) -> str:
        from pawl.components.rewards.reward_model import inspect_reward_model

        return inspect_reward_model(self).digest


@dataclass(frozen=True, kw_only=True)
class SandboxedSettings(GraderSettings):
    isolation: Literal["bubblewrap", "none"] = key(
        "bubblewrap", "With `none`, what the model writes runs with your access to files and the network."
    )


@dataclass(frozen=True, kw_only=True)
class CodeSettings(SandboxedSettings):
    type: str = key("code", "Reward 1 if the completion's Python passes all of the row's tests.")
    timeout: float = key(120.0, "Seconds for all of a solution's cases, or it scores 0.", resume=FREE, gt=0, le=86_400)
    time_limit: float = key(10.0, "Seconds for a solution's unit tests, or for each of its cases.", gt=0)
    memory_mb: int = key(1024, "The address space that a solution may use.", ge=64, le=2**20)
    output_mb: int = key(16, "The most that a solution may print, or write to one file.", ge=1, le=1024)

    def build(self, recipe: Recipe) -> RewardFunction:
        from pawl.components.rewards.unit_tests import CodeReward

        return CodeReward(self)

    def check_row(self, row: Row, columns: Columns) -> None:
        from pawl.components.rewards.unit_tests import read_tests

        read_tests(row)

    def for_trial(self, seconds: float) -> Self:
        return self  # A shorter timeout would change the grade.

    def validate(self) -> Iterator[str]:
        if self.timeout < self.time_limit + CODE_SPARE_SECONDS:
            yield f"timeout must be at least {CODE_SPARE_SECONDS} seconds more than time_limit"


@dataclass(frozen=True, kw_only=True)
class JudgeSettings(GraderSettings):
    spec = RewardSpec(reads_prompt=True, calls_service=True)

    type: str = key("judge", "Reward from 0 to 1 by a model behind an OpenAI-compatible URL.")
    timeout: float = key(600.0, "Seconds to judge 64 completions, with retries.", resume=FREE, gt=0, le=86_400)
    url: str = key(MISSING, "The judge's base URL, such as `http://localhost:8000/v1`.", resume=FREE)
    model_name: str = key(MISSING, "The judge's name on that server.", min_length=1)
    key_variable: str | None = key(None, "The variable that holds the API key. Unset: no key is sent.", resume=FREE)
    prompt: str | None = key(None, "The judge's prompt, with `{prompt}`, `{completion}` and `{row.COLUMN}` filled in.")
    min_score: float = key(0.0, "The score that is reward 0.")
    max_score: float = key(10.0, "The score that is reward 1.")
    score_pattern: str | None = key(None, "A regular expression with a group for the score. Unset: `Score: N`.")
    request: dict[str, Any] = key(dict, "More request fields: `max_tokens`, a `temperature` not 0.", resume=NEXT_STEP)
    request_timeout: float = key(120.0, "Seconds to wait for one reply.", resume=FREE, gt=0)
    concurrency: int = key(16, "Requests in flight from each grader process.", resume=FREE, ge=1, le=64)
    retries: int = key(3, "Retries after an error. Rate limits are retried until `timeout`.", resume=FREE, ge=0, le=100)

    def build(self, recipe: Recipe) -> RewardFunction:
        from pawl.components.rewards.judge import JudgeReward

        return JudgeReward(self, recipe.data.sources())

    def check_row(self, row: Row, columns: Columns) -> None:
        from pawl.components.rewards.judge import question

        question(self, [], "", row)

    def for_trial(self, seconds: float) -> Self:
        return replace(self, timeout=min(self.timeout, seconds), retries=0)

    def validate(self) -> Iterator[str]:
        try:
            url = urlsplit(self.url)
            is_url = url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0
        except ValueError:
            is_url = False
        if not is_url:
            yield "url must look like http://localhost:8000/v1"
        elif "@" in url.netloc or url.query or url.fragment:
            yield "url may hold no credential or query, as it is stored with the run. A key goes in key_variable."
        if self.key_variable is not None and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", self.key_variable):
            yield "key_variable must be the name of an environment variable, in capitals, and not the key itself"
        if self.min_score >= self.max_score:
            yield "min_score must be below max_score"
        if self.prompt is not None:
            if "{completion}" not in self.prompt:
                yield "prompt must contain {completion}"
            for word in re.findall(r"\{([a-z_]+)\}", PLACEHOLDER.sub("", self.prompt))[:1]:
                if not re.search(rf"\\\w+\{{{word}\}}", self.prompt):  # Braces after a backslash are LaTeX.
                    yield f"prompt has {{{word}}}, which nothing fills in. For a column, write {{row.{word}}}"
        try:
            if self.score_pattern is not None and re.compile(self.score_pattern).groups != 1:
                yield "score_pattern must have exactly one group, around the number"
        except re.error as error:
            yield f"score_pattern is not a regular expression: {error}"
        if self.request.keys() & {"model", "messages", "stream"}:
            yield "request may not hold model, messages or stream"


@dataclass(frozen=True, kw_only=True)
class ReasoningGymSettings(SandboxedSettings):
    type: str = key("reasoning_gym", "Reward from the scorer of the row's reasoning-gym task.")
    timeout: float = key(30.0, "Seconds that a task's scorer may take for one answer.", resume=FREE, gt=0, le=86_400)

    def build(self, recipe: Recipe) -> RewardFunction:
        from pawl.components.rewards.reasoning_tasks import ReasoningGymReward

        return ReasoningGymReward(self)

    def check_row(self, row: Row, columns: Columns) -> None:
        from pawl.components.rewards.reasoning_tasks import read_task_name

        read_task_name(row)


@dataclass(frozen=True, kw_only=True)
class UngradedSettings(GraderSettings):
    spec = RewardSpec(gives_reward=False, starts_early=False)

    type: str = key("none", "No reward, for learning from a teacher alone or for collecting text.")

    def build(self, recipe: Recipe) -> RewardFunction:
        return Ungraded()
