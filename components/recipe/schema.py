"""Every recipe key, with its default, its bounds and its documentation.

These are plain dataclasses so that compute code can take them without pydantic. The loader hands them to
pydantic, which reads the bounds from each field's metadata.
"""

from dataclasses import MISSING, dataclass, field
from typing import Any, ClassVar, Literal

from pawl.components.records import Sampling


def key(default: Any, description: str, *, path: bool = False, **bounds: Any) -> Any:
    """A recipe key. `path` marks text that may name a file, which is then found relative to the recipe."""
    metadata = {"description": description, "path": path, **bounds}
    if callable(default):
        return field(default_factory=default, metadata=metadata)
    return field(default=default, metadata=metadata)


class Section:
    __pydantic_config__: ClassVar[dict[str, Any]] = {"extra": "forbid", "allow_inf_nan": False}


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


@dataclass(frozen=True, kw_only=True)
class AdvantageSettings(Section):
    baseline: Literal["leave_one_out", "mean"] = key(
        "leave_one_out", "The mean reward of the group's other samples, or of all of them."
    )
    scale: Literal["group_std", "peer_std", "none"] = key(
        "group_std", "Divide by the spread of the whole group, or of the baseline's samples alone (NeMo RL)."
    )


@dataclass(frozen=True, kw_only=True)
class KlSettings(Section):
    estimator: Literal["k1", "k2", "k3"] = key("k3", "The per-token estimate of the divergence.")
    input_clamp: float | None = key(20.0, "Bound on the difference of logprobs.", gt=0)
    output_clamp: float | None = key(10.0, "Bound on the estimate.", gt=0)
    clamped_gradient: Literal["keep", "zero"] = key(
        "keep", "Whether a token beyond a bound is still pulled back. NeMo RL: `zero`."
    )
    sampler_weighted: bool = key(False, "Weight each token by its probability now over that when sampled.")


@dataclass(frozen=True, kw_only=True)
class CorrectionSettings(Section):
    type: Literal["none", "untruncated", "tis", "icepop", "seq-mask-tis"] = key(
        "none", "Weight by trainer over sampler probability. Out of bounds: clamp, drop the token, drop the sample."
    )
    low: float | None = key(None, "Lower bound on the weight.", ge=0)
    high: float | None = key(None, "Upper bound on the weight.", gt=0)
    sequence_weight: Literal["mean", "product"] = key(
        "mean", "With `ratio: sequence`, the geometric mean of the tokens' weights, or their product (NeMo RL)."
    )


@dataclass(frozen=True, kw_only=True)
class LossSettings(Section):
    objective: Literal["clipped", "cispo", "reinforce"] = key("clipped", "The policy-gradient surrogate.")
    ratio: Literal["token", "sequence"] = key("token", "One ratio per token, or their geometric mean per sample.")
    average: Literal["token", "sequence"] = key("token", "Give every token the same weight, or every sample.")
    clip_low: float = key(0.2, "The ratio is clipped below at 1 minus this.", ge=0, le=1)
    clip_high: float = key(0.2, "The ratio is clipped above at 1 plus this.", ge=0)
    dual_clip: float | None = key(None, "Cap on the ratio where the advantage is negative.", gt=1)
    entropy_coef: float = key(0.0, "Weight of a bonus for the policy's entropy.", ge=0)
    positive_nll_coef: float = key(0.0, "Weight of a likelihood loss on samples with a positive reward.", ge=0)
    correction: CorrectionSettings = key(CorrectionSettings, "Correction for a sampler that differs from the trainer.")


@dataclass(frozen=True, kw_only=True)
class GrpoSettings(Section):
    type: Literal["grpo"] = key("grpo", "Group-relative advantages with a clipped loss.")
    kl_coef: float = key(0.0, "Weight of the divergence from the starting model. At 0 no reference is loaded.", ge=0)
    kl: KlSettings = key(KlSettings, "How the divergence is estimated.")
    advantage: AdvantageSettings = key(AdvantageSettings, "How rewards become advantages.")
    loss: LossSettings = key(LossSettings, "The policy loss.")


@dataclass(frozen=True, kw_only=True)
class EngineSettings(Section):
    type: Literal["builtin"] = key("builtin", "Pawl's own engine.")
    replicas: int | None = key(None, "Copies of the engine, a device each. Unset: as many as fit.", ge=1)
    max_sequences: int = key(64, "Sequences that a replica decodes at once.", ge=1)
    weight_bucket_mb: int = key(32, "Weights reach the engine in buckets of this size.", ge=1)
    python: str | None = key(None, "The engine's interpreter, with the same Python and Ray versions.", path=True)


@dataclass(frozen=True, kw_only=True)
class RolloutSettings(Section):
    prompts_per_step: int = key(32, "Prompts drawn for each step.", ge=1)
    samples_per_prompt: int = key(16, "Completions sampled for each prompt.", ge=2)
    max_new_tokens: int = key(512, "Longest completion.", ge=1)
    temperature: float = key(1.0, "Logits are divided by this, in sampling and training alike.", ge=0.01)
    top_k: int | None = key(None, "Sample from this many of the likeliest tokens.", ge=1)
    top_p: float = key(1.0, "Sample from the likeliest tokens that hold this much probability.", gt=0, le=1)
    stop_token_ids: tuple[int, ...] = key((), "Ids that end a completion, besides the model's own.")
    stop_strings: tuple[str, ...] = key((), "Text that ends a completion and stays in it.")
    engine: EngineSettings = key(EngineSettings, "The sampler.")

    @property
    def sampling(self) -> Sampling:
        return Sampling(self.temperature, self.top_k, self.top_p)


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings(Section):
    lr: float = key(1e-6, "Learning rate.", ge=0)
    betas: tuple[float, float] = key((0.9, 0.999), "Decay of the first and second moments.")
    eps: float = key(1e-8, "Added to the divisor.", gt=0)
    weight_decay: float = key(0.0, "Decoupled weight decay.", ge=0)


@dataclass(frozen=True, kw_only=True)
class BackendSettings(Section):
    type: Literal["torch"] = key("torch", "PyTorch, with the whole model on each rank.")
    workers: int | None = key(None, "Data-parallel ranks, a device each. Unset: as many as fit.", ge=1)


@dataclass(frozen=True, kw_only=True)
class TrainSettings(Section):
    steps: int | None = key(None, "Steps to run; the data cycles. With neither this nor `epochs`: 100.", ge=1)
    epochs: int | None = key(None, "Times to draw every training row, in place of `steps`.", ge=1)
    batch_size: int | None = key(None, "Samples per optimiser update. Unset: the whole rollout.", ge=1)
    passes: int = key(1, "Times to train on each rollout.", ge=1)
    microbatch_tokens: int = key(4096, "Tokens per forward and backward pass; a shared token counts once.", ge=1)
    logprob_tokens: int | None = key(None, "The same for passes without gradient. Unset: `microbatch_tokens`.", ge=1)
    max_grad_norm: float | None = key(1.0, "The gradient is scaled down to this norm. `null`: no clipping.", gt=0)
    optimizer: OptimizerSettings = key(OptimizerSettings, "AdamW.")
    backend: BackendSettings = key(BackendSettings, "The trainer.")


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
    flat_reward_steps: int | None = key(25, "Steps in which no prompt's samples differ in reward.", ge=1)
    failing_grader_steps: int | None = key(3, "Steps in which at least half of the gradings fail.", ge=1)
    non_finite_steps: int | None = key(3, "Steps with a gradient that is not finite.", ge=1)
    drift_steps: int | None = key(5, "Steps with `train/token_mult_prob_error` above `max_prob_error`.", ge=1)
    max_prob_error: float = key(1.5, "How far sampler and trainer may be apart; 1 is perfect agreement.", ge=1)


@dataclass(frozen=True, kw_only=True)
class ResourceSettings(Section):
    nodes: int = key(1, "Machines to use. More than one needs `RAY_ADDRESS`.", ge=1)
    gpus_per_node: int | Literal["auto"] = key("auto", "`auto` takes all that there are; 0 runs on CPUs.")
    colocate: bool = key(True, "Trainer and engine take turns on the same devices, or each has its own.")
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
    data: DataSettings = key(MISSING, "The prompts.")
    environment: MathSettings | PythonSettings = key(MathSettings, "The reward.", discriminator="type")
    algorithm: GrpoSettings = key(GrpoSettings, "What is learnt from the rewards.")
    rollout: RolloutSettings = key(RolloutSettings, "Sampling for training.")
    train: TrainSettings = key(TrainSettings, "The updates.")
    validation: ValidationSettings = key(ValidationSettings, "Sampling on the held-out rows.")
    checkpoint: CheckpointSettings = key(CheckpointSettings, "Snapshots of the trainer.")
    health: HealthSettings = key(HealthSettings, "A run fails after so many bad steps in a row. `null` lets it go on.")
    resources: ResourceSettings = key(ResourceSettings, "The hardware.")
    logging: LoggingSettings = key(LoggingSettings, "The trackers. MLflow is always on.")

    @property
    def updates_per_step(self) -> int:
        rollout_size = self.rollout.prompts_per_step * self.rollout.samples_per_prompt
        return self.train.passes * rollout_size // (self.train.batch_size or rollout_size)
