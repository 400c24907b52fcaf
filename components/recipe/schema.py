"""Every recipe key, with its default, its bounds and its documentation. Some sections have files of their own."""

from dataclasses import MISSING, dataclass
from typing import Any, Literal

from pawl.components.recipe.algorithms import (
    AlgorithmSettings,
    CriticSettings,
    GrpoSettings,
    OnPolicySettings,
    PpoSettings,
)
from pawl.components.recipe.data import DataSettings, EnvironmentSettings
from pawl.components.recipe.engine import EngineSettings
from pawl.components.recipe.episodes import EndpointSettings, EpisodeLimits
from pawl.components.recipe.grading import MathSettings
from pawl.components.recipe.images import VisionSettings
from pawl.components.recipe.megatron import MegatronSettings
from pawl.components.recipe.optimisation import OptimizerSettings, ScheduleSettings
from pawl.components.recipe.parallelism import TorchSettings
from pawl.components.recipe.section import Section, key
from pawl.components.recipe.teachers import TaughtSettings, TeacherSettings
from pawl.components.records import Sampling

BinPacking = Literal["first_fit_decreasing", "modified_first_fit_decreasing", "concatenative"]
BackendSettings = TorchSettings | MegatronSettings


@dataclass(frozen=True, kw_only=True)
class LoraSettings(Section):
    rank: int = key(8, "Of each adapter.", ge=1)
    alpha: float = key(16.0, "An adapter's output is scaled by this over `rank`.", gt=0)
    target_modules: tuple[str, ...] = key((), "Ends of layer names, such as `q_proj`. Unset: every linear layer.")
    exclude_modules: tuple[str, ...] = key((), "Ends of the names of layers to leave out.")


@dataclass(frozen=True, kw_only=True)
class ModelSettings(Section):
    name: str = key(MISSING, "A Hugging Face Hub id or a folder.", path=True, min_length=1)
    revision: str | None = key(None, "The Hub branch, tag or commit.")
    tokenizer: str | None = key(None, "A Hub id or folder, if the tokenizer is not the model's own.", path=True)
    chat_template: str | None = key(
        None, "A Jinja template, or a file that holds one. `none` gives the model plain text.", path=True
    )
    chat_template_kwargs: dict[str, Any] = key(dict, "Template arguments, such as `{enable_thinking: false}`.")
    trust_remote_code: bool = key(False, "Run Python code that comes with the model or tokenizer.")
    precision: Literal["auto", "float32", "bfloat16"] = key(
        "auto", "Of the computation; master weights stay float32. `auto` is bfloat16 where the hardware has it."
    )
    max_length: int | None = key(None, "Tokens of prompt and completion together. Unset: the model's context.", ge=2)
    lora: LoraSettings | None = key(None, "Train low-rank adapters and freeze the rest. `{}` switches it on.")
    freeze_router: bool = key(False, "In a mixture of experts, leave the routers' weights as they are.")
    vision: VisionSettings | None = key(None, "For a vision-language model: what is frozen, and how images are sized.")


@dataclass(frozen=True, kw_only=True)
class RolloutSettings(Section):
    prompts_per_step: int = key(32, "Prompts drawn for each step.", ge=1)
    samples_per_prompt: int = key(16, "Completions sampled for each prompt.", ge=1)
    max_new_tokens: int = key(512, "Longest completion, or turn of an episode.", ge=1)
    temperature: float = key(1.0, "Logits are divided by this, in sampling and training alike.", ge=0.01)
    top_k: int | None = key(None, "Sample from this many of the likeliest tokens.", ge=1)
    top_p: float = key(1.0, "Sample from the likeliest tokens that hold this much probability.", gt=0, le=1)
    stop_token_ids: tuple[int, ...] = key((), "Ids that end a completion, besides the model's own.")
    stop_strings: tuple[str, ...] = key((), "Text that ends a completion and stays in it.")
    max_age: int = key(0, "Sample and grade up to so many steps ahead of training. 0 is synchronous.", ge=0)
    in_flight_updates: bool = key(False, "With that, change the weights in mid-generation and not between batches.")
    engine: EngineSettings = key(EngineSettings, "The sampler.")
    episodes: EpisodeLimits = key(EpisodeLimits, "Limits for environments with many turns, tools or an agent.")
    endpoint: EndpointSettings | None = key(None, "Serve the policy as OpenAI's API does. `{}` switches it on.")

    @property
    def size(self) -> int:
        return self.prompts_per_step * self.samples_per_prompt

    @property
    def sampling(self) -> Sampling:
        return Sampling(self.temperature, self.top_k, self.top_p)


@dataclass(frozen=True, kw_only=True)
class TrainSettings(Section):
    steps: int | None = key(None, "Steps to run; the data cycles. With neither this nor `epochs`: 100.", ge=1)
    epochs: int | None = key(None, "Times to draw every training row. With `steps` too, the first limit holds.", ge=1)
    batch_size: int | None = key(
        None, "Samples per optimiser update. Unset: the whole rollout. Without rollouts, the rows of a step.", ge=1
    )
    passes: int = key(1, "Times to train on each rollout.", ge=1)
    microbatch_tokens: int = key(4096, "Tokens per forward and backward pass; a shared token counts once.", ge=1)
    logprob_tokens: int | None = key(None, "The same for passes without gradient. Unset: `microbatch_tokens`.", ge=1)
    max_grad_norm: float | None = key(1.0, "The gradient is scaled down to this norm. `null`: no clipping.", gt=0)
    packing: BinPacking = key("first_fit_decreasing", "How samples that share a row are put into microbatches.")
    activation_checkpointing: bool = key(False, "Keep only each layer's input, and run it again on the way back.")
    optimizer: OptimizerSettings = key(OptimizerSettings, "The optimiser.")
    schedule: ScheduleSettings = key(ScheduleSettings, "A factor on the learning rate, by optimiser update.")
    backend: BackendSettings = key(TorchSettings, "The trainer.", discriminator="type")


@dataclass(frozen=True, kw_only=True)
class ValidationSettings(Section):
    every: int = key(10, "Steps between validations. A run also validates at its start and end.", ge=1)
    max_rows: int | None = key(None, "Use only the first rows that fit.", ge=1)
    samples_per_prompt: int = key(1, "Completions for each row.", ge=1)
    max_new_tokens: int | None = key(None, "Unset: the rollout's.", ge=1)
    temperature: float = key(0.0, "0 is greedy.", ge=0)
    top_k: int | None = key(None, "As for the rollout.", ge=1)
    top_p: float = key(1.0, "As for the rollout.", gt=0, le=1)

    @property
    def sampling(self) -> Sampling:
        return Sampling(self.temperature, self.top_k, self.top_p)


@dataclass(frozen=True, kw_only=True)
class CheckpointSettings(Section):
    every: int = key(10, "Steps between checkpoints. The last step always saves one.", ge=1)
    keep: int = key(3, "How many of the newest to keep. With 1, there is none to fall back on.", ge=1)
    keep_best: int = key(0, "How many of the best by `metric` to keep as well.", ge=0)
    metric: str = key("validation/accuracy", "A name in `metrics.jsonl`, at the checkpoint's step.", min_length=1)
    higher_is_better: bool = key(True, "Of `metric`.")
    must_save_by: str | None = key(None, "`[[DD:]HH:]MM:SS` from the command's start, by which to save and exit.")
    mirror: str | None = key(None, "`s3://BUCKET/PREFIX` to copy the run to. `{name}` is the run directory's name.")

    @property
    def budget_seconds(self) -> int | None:
        if self.must_save_by is None:
            return None
        parts = reversed(self.must_save_by.split(":"))
        return sum(int(part) * unit for part, unit in zip(parts, (1, 60, 3600, 86_400), strict=False))


@dataclass(frozen=True, kw_only=True)
class HealthSettings(Section):
    flat_reward_steps: int | None = key(
        25, "Steps in which no prompt's samples differ in reward, or all are masked.", ge=1
    )
    failing_grader_steps: int | None = key(3, "Steps in which at least half of the gradings fail.", ge=1)
    non_finite_steps: int | None = key(3, "Steps with a gradient that is not finite.", ge=1)
    untaught_steps: int | None = key(3, "Steps in which a teacher could score none of the tokens.", ge=1)
    drift_steps: int | None = key(5, "Steps with `train/token_mult_prob_error` above `max_prob_error`.", ge=1)
    max_prob_error: float = key(1.5, "How far sampler and trainer may be apart; 1 is perfect agreement.", ge=1)


@dataclass(frozen=True, kw_only=True)
class ResourceSettings(Section):
    nodes: int = key(1, "Machines to use. More than one needs `RAY_ADDRESS`.", ge=1)
    gpus_per_node: int | Literal["auto"] = key("auto", "`auto` takes all that there are; 0 runs on CPUs.")
    colocate: bool = key(True, "The pools that hold a model take turns on the same devices, or each has its own.")
    max_restarts: int = key(5, "Times to recover from a dead worker or server without finishing a step.", ge=0)


@dataclass(frozen=True, kw_only=True)
class LoggingSettings(Section):
    experiment: str = key("pawl", "The MLflow experiment and W&B project.", min_length=1)
    sample_rollouts: int = key(8, "Rollouts per step in the trackers' table. 0 switches it off.", ge=0)
    keep_rollouts: int | None = key(None, "How many of the newest files in `rollouts/` to keep. Unset: all.", ge=1)
    register: bool = key(True, "Copy the final model into MLflow's model registry.")
    model_name: str | None = key(None, "Its name there. Unset: the run directory's.", min_length=1)
    tensorboard: bool = key(False, "Also write TensorBoard events into the run directory.")
    wandb: bool = key(False, "Also log to Weights & Biases.")


@dataclass(frozen=True, kw_only=True)
class Recipe(Section):
    seed: int = key(0, "Decides the order of the data and every sample.", ge=0)
    mode: Literal["train", "collect"] = key("train", "`collect` samples, grades and writes rollouts, but never trains.")
    model: ModelSettings = key(MISSING, "The model to train.")
    data: DataSettings = key(MISSING, "The rows.")
    environment: EnvironmentSettings = key(MathSettings, "The reward.", discriminator="type")
    algorithm: AlgorithmSettings = key(GrpoSettings, "What is learnt, and how.", discriminator="type")
    rollout: RolloutSettings = key(RolloutSettings, "Sampling for training.")
    train: TrainSettings = key(TrainSettings, "The updates.")
    validation: ValidationSettings = key(ValidationSettings, "Scoring the held-out rows.")
    checkpoint: CheckpointSettings = key(CheckpointSettings, "Snapshots of the trainer.")
    health: HealthSettings = key(HealthSettings, "A run fails after so many bad steps in a row. `null` lets it go on.")
    resources: ResourceSettings = key(ResourceSettings, "The hardware.")
    logging: LoggingSettings = key(LoggingSettings, "The trackers. MLflow is always on.")

    @property
    def on_policy(self) -> OnPolicySettings | None:
        """The algorithm, if it learns from the policy's own samples."""
        return self.algorithm if isinstance(self.algorithm, OnPolicySettings) else None

    @property
    def critic(self) -> CriticSettings | None:
        return self.algorithm.critic if isinstance(self.algorithm, PpoSettings) else None

    @property
    def teachers(self) -> tuple[TeacherSettings, ...]:
        given = self.algorithm.teachers if isinstance(self.algorithm, TaughtSettings) else ()
        return given if isinstance(given, tuple) else (given,)

    @property
    def shuffle_seed(self) -> int | None:
        return self.seed if self.data.shuffle else None

    @property
    def rows_per_step(self) -> int:
        """With dynamic sampling, of each round."""
        if not self.on_policy:
            return self.train.batch_size or 1
        dynamic = self.on_policy.dynamic_sampling
        return round(self.rollout.prompts_per_step * (dynamic.multiplier if dynamic else 1))

    @property
    def update_size(self) -> int:
        """Samples, or without rollouts rows."""
        return self.train.batch_size or self.rollout.size

    @property
    def updates_per_step(self) -> int:
        return self.train.passes * self.rollout.size // self.update_size if self.on_policy else 1
