"""The records that a run keeps in `lineage.json` and `state.json`. `formats.py` gives their stored keys."""

from dataclasses import dataclass, field
from typing import Any

from pawl.components.core.handles import Progress, Stage
from pawl.components.core.pins import Pins


@dataclass(frozen=True)
class RewardVersion:
    """The reward that grades a run's steps from `from_step` on."""

    from_step: int
    function: str | None
    sha256: str | None  # The hash of the reward's code and model.
    settings: list[dict[str, Any]] | None = None  # One for each way of grading. The first release stored none.
    maths_version: int | None = None


@dataclass(frozen=True)
class TeacherOrigin:
    name: str
    commit: str | None
    projection: str | None


@dataclass(frozen=True)
class ParentRun:
    """The run and the step at which a fork was made."""

    run_id: str
    step: int
    from_stage: Stage | None  # The first stage of the next step that the fork did not reuse.
    run_dir: str
    hashes: dict[str, str]


@dataclass(frozen=True)
class SourceRun:
    """The run and the step whose weights another run has as one of its models."""

    run_id: str
    step: int
    run_dir: str


@dataclass(frozen=True)
class InheritedRecipe:
    """A recipe that trained some of the steps which a fork inherited, up to `through_step`."""

    through_step: int
    recipe: dict[str, Any]
    loss_code: str | None  # The hash of the recipe's custom loss.


@dataclass(frozen=True)
class ArithmeticSpan:
    """Consecutive steps that were computed with the same software, hardware and layout."""

    from_step: int
    through_step: int | None  # None for the newest span.
    arithmetic: dict[str, Any] | None  # None if an earlier Pawl computed the steps and recorded nothing.


@dataclass(frozen=True)
class ValidationBasis:
    """Hashes of what the validations from `from_step` on measure: the reward, the rows and the settings."""

    from_step: int
    hashes: dict[str, str]


@dataclass(frozen=True)
class FinalModel:
    step: int
    sha256: str


@dataclass(frozen=True)
class Lineage:
    """The inputs that a run was made from, followed by its history. `run_id` is empty until the run has begun."""

    hashes: dict[str, str] = field(default_factory=dict)  # By the name that messages use, such as `training data`.
    settings: dict[str, Any] = field(default_factory=dict)  # The settings that decide the maths, by dotted key.
    model_commit: str | None = None
    teachers: tuple[TeacherOrigin, ...] = ()
    source_runs: dict[str, SourceRun] = field(default_factory=dict)  # By the model's key, such as `model.name`.
    validation_data: str | None = None  # The hash of the held-out rows.
    data_sources: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    rewards: tuple[RewardVersion, ...] = ()  # Oldest first.
    pins: Pins | None = None  # The first release stored none.
    versions: dict[str, str | None] = field(default_factory=dict)

    run_id: str = ""
    recipe_file: str | None = None  # The recipe that the directory belongs to.
    parent: ParentRun | None = None
    inherited_recipes: tuple[InheritedRecipe, ...] = ()
    arithmetic: tuple[ArithmeticSpan, ...] = (ArithmeticSpan(1, None, None),)
    validations: tuple[ValidationBasis, ...] = ()
    on_error_from_step: int = 1  # The step at which `environment.on_error` last changed.
    schedule_from_step: int = 1  # The step at which a new length of the run last changed a decaying schedule.
    final_model: FinalModel | None = None

    @property
    def inherited_steps(self) -> int:
        return self.parent.step if self.parent else 0

    def reward_at(self, step: int) -> RewardVersion:
        """Return the reward that grades a step. The validation at step 0 has the reward of step 1."""
        return [reward for reward in self.rewards if reward.from_step <= max(step, 1)][-1]


@dataclass(frozen=True)
class BestStep:
    """The step with the best value so far of the metric that `early_stopping` follows."""

    metric: str
    step: int
    value: float


@dataclass(frozen=True)
class RunState:
    """Bookkeeping about a run. Losing it costs no training, so a damaged file is read as an empty state."""

    total_steps: int | None = None
    finished: Progress | None = None
    stop_reason: str | None = None  # Why the run finished before `total_steps`. It counts only with `finished`.
    best: BestStep | None = None
    published: bool = False  # Whether MLflow has the finished run and its model.
    error: str | None = None
    flow_run: str | None = None  # The id of the latest Prefect flow run.
    diagnosed_at: int = 0  # The last step at which a health check stopped the run.
    is_trial: bool = False  # Whether this is a temporary fork made by `pawl verify`.
    saves_step_0: bool = False  # Whether a trial must also checkpoint the weights that it starts from.
    rerun: str | None = None  # The id of the latest request to do a step again.
    comparison: dict[str, Any] | None = None  # Retraining's comparison of models. It is empty until it has a result.
    promoted: bool | None = None  # None until retraining has decided.
