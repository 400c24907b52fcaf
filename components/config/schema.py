"""The `Recipe` class and its smaller sections. Each key declares its default, bounds and documentation."""

from dataclasses import MISSING, dataclass
from typing import Literal

from pawl.components.config.algorithms import (
    AdvantageSettings,
    AlgorithmSettings,
    CriticFreeSettings,
    CriticSettings,
    OnPolicySettings,
    WithTeachers,
)
from pawl.components.config.curriculum import CurriculumSettings
from pawl.components.config.data import DataSettings, EnvironmentSettings
from pawl.components.config.engine import EngineSettings
from pawl.components.config.episodes import EndpointSettings, EpisodeLimits
from pawl.components.config.logging import LoggingSettings
from pawl.components.config.model import ModelSettings
from pawl.components.config.optimisation import OptimizerSettings, ScheduleSettings
from pawl.components.config.parallelism import MegatronSettings, TorchSettings
from pawl.components.config.section import FIXED, FREE, Section, key
from pawl.components.config.teachers import TeacherSettings
from pawl.components.records import Sampling

BinPacking = Literal["first_fit_decreasing", "modified_first_fit_decreasing", "concatenative"]
BackendSettings = TorchSettings | MegatronSettings


@dataclass(frozen=True, kw_only=True)
class RolloutSettings(Section):
    prompts_per_step: int = key(32, "Prompts drawn for each step.", ge=1)
    samples_per_prompt: int = key(16, "Completions sampled for each prompt.", ge=1)
    max_new_tokens: int = key(512, "The longest completion, or turn of an episode.", ge=1)
    temperature: float = key(1.0, "Logits are divided by this, in sampling and training alike.", ge=0.01)
    top_k: int | None = key(None, "Sample from this many of the likeliest tokens.", ge=1)
    top_p: float = key(1.0, "Sample from the likeliest tokens that hold this much probability.", gt=0, le=1)
    stop_token_ids: tuple[int, ...] = key((), "Ids that end a completion, besides the model's own.")
    stop_strings: tuple[str, ...] = key((), "Text that ends a completion and stays in it.")
    banned_tokens: tuple[str, ...] = key(
        (), "Tokens, as text, that are never sampled. The trainer's logprobs still include them.", if_absent=()
    )
    curriculum: CurriculumSettings | None = key(
        None, "Draw prompts by their recent pass rate, and set aside solved ones. `{}` switches it on.", if_absent=None
    )
    max_age: int = key(0, "Sample and grade up to this many steps ahead of training. 0 is synchronous.", ge=0)
    in_flight_updates: bool = key(False, "With `max_age`, load new weights during generation, not between batches.")
    allow_uncorrected: bool = key(
        False, "Train on samples of older or FP8 weights with no `loss.correction`.", resume=FREE, if_absent=False
    )
    engine: EngineSettings = key(EngineSettings, "The inference engine.", resume=FREE)
    episodes: EpisodeLimits = key(EpisodeLimits, "Limits for environments with many turns, tools or an agent.")
    endpoint: EndpointSettings | None = key(None, "Serve the policy by OpenAI's API. `{}` switches it on.", resume=FREE)

    @property
    def size(self) -> int:
        return self.prompts_per_step * self.samples_per_prompt

    @property
    def sampling(self) -> Sampling:
        return Sampling(self.temperature, self.top_k, self.top_p)


@dataclass(frozen=True, kw_only=True)
class EarlyStoppingSettings(Section):
    metric: str | None = key(
        None, "A name in `metrics.jsonl`. Unset: the held-out score, or else the training one.", min_length=1
    )
    higher_is_better: bool | None = key(None, "Unset: rewards and accuracies should rise, and losses fall.")
    patience: int | None = key(None, "Stop after this many values of `metric` in a row that do not improve.", ge=1)
    min_delta: float = key(0.0, "For `patience`, a value must improve by more than this.", ge=0)
    target: float | None = key(None, "Stop once `metric` is at least this good.")
    window: int = key(1, "Judge the mean of this many of the latest values, to smooth a noisy metric.", ge=1)


@dataclass(frozen=True, kw_only=True)
class TrainSettings(Section):
    steps: int | None = key(None, "Steps to run; the data repeats. Without this or `epochs`: 100.", resume=FREE, ge=1)
    epochs: int | None = key(
        None, "Passes over the training rows. With `steps`, the earlier limit holds.", resume=FREE, ge=1
    )
    early_stopping: EarlyStoppingSettings | None = key(
        None, "Finish early, and keep the best step's checkpoint.", resume=FREE, if_absent=None
    )
    batch_size: int | None = key(
        None, "Samples per update (unset: the whole rollout), or an offline step's rows.", ge=1
    )
    allow_uneven_batch: bool = key(
        False, "Accept a batch that the ranks do not divide, though some then idle.", resume=FREE, if_absent=False
    )
    passes: int = key(1, "How many times to train on each rollout.", ge=1)
    microbatch_tokens: int = key(
        4096, "Tokens per forward and backward pass; shared ones count once.", resume=FREE, ge=1
    )
    logprob_tokens: int | None = key(None, "Tokens per logprob pass. Unset: `microbatch_tokens`.", resume=FREE, ge=1)
    max_grad_norm: float | None = key(1.0, "The gradient is clipped to this norm. `null` disables clipping.", gt=0)
    packing: BinPacking = key("first_fit_decreasing", "How samples are packed into microbatches.", resume=FREE)
    activation_checkpointing: bool = key(False, "Recompute each layer in the backward pass.", resume=FREE)
    optimizer: OptimizerSettings = key(OptimizerSettings, "The optimiser.")
    schedule: ScheduleSettings = key(ScheduleSettings, "The learning-rate schedule.")
    backend: BackendSettings = key(TorchSettings, "The training back end.", resume=FREE)


@dataclass(frozen=True, kw_only=True)
class ValidationSettings(Section):
    every: int = key(10, "Steps between validations. A run also validates at its start and end.", ge=1)
    max_rows: int | None = key(None, "Use only this many of the first rows that fit.", ge=1)
    samples_per_prompt: int = key(1, "Completions for each row.", ge=1)
    max_new_tokens: int | None = key(None, "The longest completion. Unset: the rollout's.", ge=1)
    temperature: float = key(0.0, "The sampling temperature. 0 is greedy.", ge=0)
    top_k: int | None = key(None, "Like `rollout.top_k`, for validation.", ge=1)
    top_p: float = key(1.0, "Like `rollout.top_p`, for validation.", gt=0, le=1)

    @property
    def sampling(self) -> Sampling:
        return Sampling(self.temperature, self.top_k, self.top_p)


@dataclass(frozen=True, kw_only=True)
class CheckpointSettings(Section):
    every: int = key(10, "Steps between checkpoints. The last step always saves one.", ge=1)
    keep: int = key(3, "How many of the newest checkpoints to keep. 1 leaves no fallback.", ge=1)
    keep_best: int = key(0, "How many of the best checkpoints by `metric` to keep as well.", ge=0)
    metric: str = key("validation/accuracy", "A name in `metrics.jsonl`, at the checkpoint's step.", min_length=1)
    higher_is_better: bool = key(True, "Whether a higher `metric` is better.")
    must_save_by: str | None = key(None, "Save and exit within `[[DD:]HH:]MM:SS` of the command's start.")
    mirror: str | None = key(None, "Copy the run to `s3://BUCKET/PREFIX`. `{name}` is the run directory's name.")

    @property
    def budget_seconds(self) -> int | None:
        if self.must_save_by is None:
            return None
        parts = reversed(self.must_save_by.split(":"))
        return sum(int(part) * unit for part, unit in zip(parts, (1, 60, 3600, 86_400), strict=False))


DiagnosisKind = Literal[
    "entropy_explosion",
    "entropy_collapse",
    "truncation",
    "same_output",
    "score_collapse",
    "divergence",
    "correct_fell",
    "held_out_fell",
    "reward_follows_length",
]


@dataclass(frozen=True, kw_only=True)
class HealthSettings(Section):
    flat_reward_steps: int | None = key(
        25, "Steps in which no group's rewards differ, or every sample is masked.", ge=1
    )
    failing_grader_steps: int | None = key(3, "Steps in which at least half of the gradings fail.", ge=1)
    non_finite_steps: int | None = key(3, "Steps with a gradient that is not finite.", ge=1)
    untaught_steps: int | None = key(3, "Steps in which a teacher could score none of the tokens.", ge=1)
    drift_steps: int | None = key(5, "Steps with `train/token_mult_prob_error` above `max_prob_error`.", ge=1)
    max_prob_error: float = key(1.5, "The tolerated sampler-trainer mismatch; 1 is perfect agreement.", ge=1)
    expected: tuple[DiagnosisKind, ...] = key(
        (), "Diagnoses that the task intends. They give no warning, and do not count in a sweep.", if_absent=()
    )


@dataclass(frozen=True, kw_only=True)
class ResourceSettings(Section):
    nodes: int = key(1, "Machines to use. More than one needs `RAY_ADDRESS`.", ge=1)
    gpus_per_node: int | Literal["auto"] = key("auto", "GPUs per machine. `auto` takes all; 0 runs on CPUs.")
    colocate: bool = key(True, "Whether the pools that hold a model share the same devices.")
    max_restarts: int = key(5, "The most recoveries from a dead worker or server within one step.", ge=0)


@dataclass(frozen=True, kw_only=True)
class Recipe(Section):
    """A run's complete settings. `recipe.load.load_recipe` builds and checks one."""

    seed: int = key(0, "The seed of the data order and of every sample.", resume=FIXED, ge=0)
    mode: Literal["train", "collect"] = key(
        "train", "`collect` samples, grades and writes rollouts without training.", resume=FIXED
    )
    model: ModelSettings = key(MISSING, "The model to train.", resume=FIXED)
    data: DataSettings = key(MISSING, "The datasets, and how their rows are read.", resume=FIXED)
    environment: EnvironmentSettings = key(MISSING, "The reward.", resume=FIXED)
    algorithm: AlgorithmSettings = key(MISSING, "The training algorithm.", resume=FIXED)
    rollout: RolloutSettings = key(RolloutSettings, "How training samples are generated.", resume=FIXED)
    train: TrainSettings = key(TrainSettings, "How the weights are updated.", resume=FIXED)
    validation: ValidationSettings = key(ValidationSettings, "How held-out rows are scored.", resume=FREE)
    checkpoint: CheckpointSettings = key(CheckpointSettings, "When checkpoints are saved and kept.", resume=FREE)
    health: HealthSettings = key(
        HealthSettings, "A run fails after this many bad steps in a row. `null` disables a rule.", resume=FREE
    )
    resources: ResourceSettings = key(ResourceSettings, "The hardware.", resume=FREE)
    logging: LoggingSettings = key(LoggingSettings, "The experiment trackers. MLflow is always on.", resume=FREE)

    @property
    def on_policy(self) -> OnPolicySettings | None:
        """The `algorithm` section if the algorithm learns from the policy's own samples, and otherwise None."""
        return self.algorithm if isinstance(self.algorithm, OnPolicySettings) else None

    @property
    def group_advantage(self) -> AdvantageSettings | None:
        """The `algorithm.advantage` section, if the algorithm compares a prompt's samples and has no critic."""
        return self.algorithm.advantage if isinstance(self.algorithm, CriticFreeSettings) else None

    @property
    def critic(self) -> CriticSettings | None:
        return vars(self.algorithm)["critic"] if self.algorithm.spec.needs_critic else None

    @property
    def teachers(self) -> tuple[TeacherSettings, ...]:
        given = self.algorithm.teachers if isinstance(self.algorithm, WithTeachers) else ()
        return given if isinstance(given, tuple) else (given,)

    @property
    def shuffle_seed(self) -> int | None:
        return self.seed if self.data.shuffle else None

    @property
    def rows_per_step(self) -> int:
        """The number of rows that a step draws, or with dynamic sampling each round of a step."""
        if not self.on_policy:
            return self.train.batch_size or 1
        dynamic = self.on_policy.dynamic_sampling
        return round(self.rollout.prompts_per_step * (dynamic.multiplier if dynamic else 1))

    @property
    def update_size(self) -> int:
        """The number of samples in one optimiser update, or for an offline algorithm the number of rows."""
        return self.train.batch_size or self.rollout.size

    @property
    def updates_per_step(self) -> int:
        return self.train.passes * self.rollout.size // self.update_size if self.on_policy else 1
