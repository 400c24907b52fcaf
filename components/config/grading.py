"""The base classes of the recipe's `environment` section. The reward types are in `components/rewards`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from pawl.components.config.section import CONTENT, FREE, NEXT_STEP, Variant, key
from pawl.components.records import Row

if TYPE_CHECKING:
    from pawl.components.config.schema import Recipe


@dataclass(frozen=True)
class RewardSpec:
    """What the rest of Pawl must know about a reward type."""

    gives_reward: bool = True
    reads_answer: bool = False  # Each row needs an answer, whose column `data.answer_key` may name.
    reads_prompt: bool = False  # `pawl score` needs a prompt in each row.
    runs_user_code: bool = False  # `pawl check` tries it on completions in many forms.
    needs_gpu: bool = False  # Its graders get a GPU if there is one, and `pawl check` does not call it.
    calls_service: bool = False  # It retries by itself, and a hang or a crash is not blamed on the samples.
    starts_early: bool = True  # It is started once before training, to find errors and to read its `code_digest`.


@dataclass(frozen=True, kw_only=True)
class RewardSettings(Variant):
    """The keys that every environment has."""

    spec: ClassVar[RewardSpec] = RewardSpec()

    workers: int = key(1, "The number of grader processes.", resume=FREE, ge=1)
    on_error: Literal["lowest", "exclude", "zero", "stop"] = key(
        "lowest",
        "What a failed grading or episode gets. `lowest` gives its group's lowest reward, but leaves the sample out"
        " if a service failed. The others leave it out, give reward 0, or stop the run.",
        resume=NEXT_STEP,
    )
    correct: str | None = key(
        None, "The reward component or logged metric that is above 0 for a correct answer.", resume=FREE, if_absent=None
    )

    def validate(self) -> Iterator[str]:
        """Yield a message for each setting that cannot work. Each begins with the key's name within this section."""
        yield from ()

    def single_rewards(self) -> tuple["GraderSettings", ...]:
        """Return the rewards that grade finished completions: this one, each of a list, or none for an episode."""
        return (self,) if isinstance(self, GraderSettings) else ()


@dataclass(frozen=True, kw_only=True)
class GraderSettings(RewardSettings):
    """A reward for a finished completion. A subclass declares `type`, its other keys and `build`."""

    timeout: float = key(10.0, "Seconds that one call of the reward may take.", resume=FREE, gt=0, le=86_400)
    tools: tuple[str, ...] = key(
        (),
        "Functions that the model may call before it answers: `file.py:name`, or shipped.",
        resume=CONTENT,
        path=True,
    )

    def build(self, recipe: "Recipe") -> Any:
        """Return the `rewards.base.RewardFunction`. Keep heavy imports in here: the loader imports every type."""
        raise NotImplementedError

    def check_row(self, row: Row, columns: Any) -> None:
        """Raise `RowError` if no completion could be graded against a row. `columns` is its dataset's `Columns`."""

    def files_digest(self) -> str | None:
        """Return what the reward's `code_digest` will be, without building it. Used unless `spec.starts_early`."""
        return None

    def for_trial(self, seconds: float) -> Self:
        """Return the settings with which `pawl check` tries the reward, giving up after about this many seconds."""
        return replace(self, timeout=min(self.timeout, seconds))
