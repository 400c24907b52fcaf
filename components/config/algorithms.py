"""The base classes of every algorithm's settings, and the sections that several algorithms share.

Each algorithm's own keys are in its file in `components/algorithms/`.
"""

from collections.abc import Iterator
from dataclasses import MISSING, dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pawl.components.config.algorithm_spec import AlgorithmSpec
from pawl.components.config.optimisation import OptimizerSettings, ScheduleSettings
from pawl.components.config.section import CONTENT, FREE, STATE, IdleKeys, Section, Variant, key
from pawl.components.config.teachers import TeacherSettings

if TYPE_CHECKING:
    from pawl.components.config.schema import Recipe


@dataclass(frozen=True, kw_only=True)
class AlgorithmSettings(Variant):
    """The `algorithm` section. A subclass declares `type`, its other keys, `spec` and `build`."""

    spec: ClassVar[AlgorithmSpec]

    def build(self, recipe: "Recipe") -> Any:
        """Return the `algorithms.base.Algorithm`. Import torch only in here: the loader imports every algorithm."""
        raise NotImplementedError

    def validate(self, recipe: "Recipe") -> Iterator[str]:
        """Yield a message for each setting that cannot work with this algorithm."""
        yield from ()

    def idle_keys(self, recipe: "Recipe") -> Iterator[IdleKeys]:
        """Yield the rules that say when this algorithm's keys have no effect."""
        yield from ()

    def advice(self, rows: Any) -> Iterator[str]:
        """Yield a note for each setting that does not suit the training rows, which are a `data.dataset.Dataset`."""
        yield from ()


@dataclass(frozen=True, kw_only=True)
class AdvantageSettings(Section):
    baseline: Literal["leave_one_out", "mean", "none"] = key(
        "leave_one_out", "Subtract the mean reward of the group's other samples, or of the whole group."
    )
    scale: Literal["group_std", "peer_std", "none"] = key(
        "group_std", "Divide by the standard deviation of the whole group, or of the baseline's samples (NeMo RL)."
    )
    per_component: bool = key(False, "Estimate each named reward separately, then sum and whiten over the samples.")
    weights: dict[str, float] = key(dict, "The weight of each named reward in that sum, by default 1.")
    function: str | None = key(None, "Your function for advantages, as `file.py:name`.", resume=CONTENT, path=True)
    whiten: bool = key(False, "Give the step's advantages mean 0 and variance 1.")
    clip: tuple[float, float] | None = key(None, "Clamp the final advantages to `[low, high]`.")


@dataclass(frozen=True, kw_only=True)
class GaeSettings(Section):
    gamma: float = key(1.0, "The discount per token.", ge=0, le=1)
    lam: float = key(0.95, "GAE's lambda.", ge=0, le=1)
    value_lam: float | None = key(None, "The lambda for the critic's targets. Unset: `lam`.", ge=0, le=1)
    length_alpha: float | None = key(None, "Use `1 - 1 / (alpha x tokens)` as the lambda for advantages.", gt=0)
    whiten: bool = key(True, "Give the step's advantages mean 0 and variance 1.")
    clip: tuple[float, float] | None = key(None, "Clamp the final advantages to `[low, high]`.")


@dataclass(frozen=True, kw_only=True)
class KlSettings(Section):
    estimator: Literal["k1", "k2", "k3"] = key("k3", "The per-token estimate of the KL.")
    applied_to: Literal["loss", "reward", "advantage"] = key(
        "loss", "Add the penalty to the loss, or subtract it from the reward or the unwhitened advantages."
    )
    input_clamp: float | None = key(20.0, "The bound on the difference of logprobs.", gt=0)
    output_clamp: float | None = key(10.0, "The bound on the estimate.", gt=0)
    clamped_gradient: Literal["keep", "zero"] = key(
        "keep", "Whether a token beyond a bound keeps its gradient. NeMo RL uses `zero`."
    )
    sampler_weighted: bool = key(False, "Weight each token by its current over its sampled probability.")


@dataclass(frozen=True, kw_only=True)
class CorrectionSettings(Section):
    type: Literal["none", "untruncated", "tis", "icepop", "seq-mask-tis"] = key(
        "none", "Weight by trainer over sampler probability. The last three clamp, drop the token or drop the sample."
    )
    low: float | None = key(None, "The lower bound on that weight.", ge=0)
    high: float | None = key(None, "The upper bound on that weight.", gt=0)
    sequence_weight: Literal["mean", "product"] = key(
        "mean", "With `ratio: sequence`, take the geometric mean or the product (NeMo RL) of token weights."
    )


@dataclass(frozen=True, kw_only=True)
class LossSettings(Section):
    objective: Literal["clipped", "cispo", "reinforce"] = key("clipped", "The policy-gradient surrogate.")
    ratio: Literal["token", "sequence"] = key("token", "Use one ratio per token, or their geometric mean per sample.")
    average: Literal["token", "sequence", "fixed"] = key(
        "token", "Average over tokens, over each sample's mean, or over samples x the token limit."
    )
    clip_low: float = key(0.2, "The ratio is clipped below at 1 minus this.", ge=0, le=1)
    clip_high: float = key(0.2, "The ratio is clipped above at 1 plus this.", ge=0)
    dual_clip: float | None = key(None, "The cap on the ratio where the advantage is negative.", gt=1)
    entropy_coef: float = key(0.0, "The weight of an entropy bonus.", ge=0)
    positive_nll_coef: float = key(0.0, "The weight of a likelihood loss on samples with a positive reward.", ge=0)
    function: str | None = key(None, "Your per-token objective, as `file.py:name`.", resume=CONTENT, path=True)
    correction: CorrectionSettings = key(CorrectionSettings, "The correction for sampler-trainer mismatch.")


@dataclass(frozen=True, kw_only=True)
class ShapingSettings(Section):
    scale_from: tuple[float, float] = key((0.0, 1.0), "Rewards are clamped to this range before `scale_to`.")
    scale_to: tuple[float, float] | None = key(None, "Map `scale_from` linearly onto this range.")
    overlong_buffer: int | None = key(None, "A penalty grows over this many tokens before `overlong_limit`.", ge=1)
    overlong_penalty: float = key(1.0, "The size of that penalty at the limit.", gt=0)
    overlong_limit: int | None = key(None, "That limit, in tokens. Unset: the most that a sample can have.", ge=1)
    truncated_factor: float = key(1.0, "A cut-off sample keeps this fraction of a positive reward.", ge=0, le=1)
    truncated_negative: Literal["lower", "scale"] = key(
        "lower", "A cut-off sample's negative reward falls too, or is multiplied and so rises (NeMo RL)."
    )
    truncated: Literal["train", "mask", "exclude"] = key(
        "train", "Train on cut-off samples, mask their loss, or also exclude them from baselines."
    )
    max_prob_error: float | None = key(None, "Mask a sample whose sampler-trainer mismatch is above this.", ge=1)


@dataclass(frozen=True, kw_only=True)
class DynamicSamplingSettings(Section):
    max_rounds: int = key(10, "The most rounds of sampling in one step.", ge=1)
    multiplier: float = key(1.0, "A round draws this many times `rollout.prompts_per_step`.", ge=1)
    shortfall: Literal["train", "stop"] = key("train", "What to do if too few groups remain. With none, the run stops.")


@dataclass(frozen=True, kw_only=True)
class OnPolicySettings(AlgorithmSettings):
    """The base class of algorithms that learn from the policy's own samples."""

    kl_coef: float = key(0.0, "The weight of the KL from the starting model. At 0 no reference is loaded.", ge=0)
    kl: KlSettings = key(KlSettings, "How the KL is estimated.")
    shaping: ShapingSettings = key(ShapingSettings, "How rewards are adjusted before advantages.")
    dynamic_sampling: DynamicSamplingSettings | None = key(
        None, "Sample until enough groups have differing rewards. `{}` switches it on."
    )
    loss: LossSettings = key(LossSettings, "The policy loss.")

    @property
    def learns_from_rewards(self) -> bool:
        return True

    @property
    def learns_from_advantages(self) -> bool:
        """Whether the loss has a policy-gradient term. Top-k distillation has one only if it uses rewards."""
        return self.learns_from_rewards or self.spec.teacher_output != "top_k"


@dataclass(frozen=True, kw_only=True)
class CriticFreeSettings(OnPolicySettings):
    """The base class of on-policy algorithms that compare a prompt's samples instead of learning a critic."""

    advantage: AdvantageSettings = key(AdvantageSettings, "How rewards become advantages.")


@dataclass(frozen=True, kw_only=True)
class CriticSettings(Section):
    kind: Literal["model", "head"] = key("model", "Use a separate model, or a value head on the policy.", resume=STATE)
    model: str | None = key(None, "The critic's starting model. Unset: `model.name`.", resume=CONTENT, path=True)
    workers: int | None = key(None, "The critic's data-parallel ranks. Unset: as many as fit.", resume=FREE, ge=1)
    warmup_steps: int = key(0, "Only the critic trains in this many first steps.", ge=0)
    loss_coef: float = key(1.0, "The weight of the value loss.", gt=0)
    clip: float | None = key(0.2, "How far a value may move in one step before its gradient stops.", gt=0)
    optimizer: OptimizerSettings = key(OptimizerSettings, "The critic's optimiser.")
    schedule: ScheduleSettings = key(ScheduleSettings, "The critic's learning-rate schedule.")


@dataclass(frozen=True, kw_only=True)
class CustomLossSettings(Section):
    function: str | None = key(None, "Your loss per token or pair, as `file.py:name`.", resume=CONTENT, path=True)


@dataclass(frozen=True, kw_only=True)
class WithTeachers(AlgorithmSettings):
    teachers: TeacherSettings | tuple[TeacherSettings, ...] = key(
        MISSING, "A frozen model, or a list of them. Plain text stands for `{name: TEXT}`."
    )


@dataclass(frozen=True, kw_only=True)
class OnPolicyTeacherSettings(WithTeachers, CriticFreeSettings):
    """The base class of algorithms whose teachers score the policy's own samples."""

    reward_coef: float = key(0.0, "The weight of the reward's advantage, beside the teacher's signal.", ge=0)

    @property
    def learns_from_rewards(self) -> bool:
        return self.reward_coef > 0


@dataclass(frozen=True, kw_only=True)
class OfflineTeacherSettings(WithTeachers):
    """The base class of algorithms whose teachers score a dataset."""

    turns: Literal["all", "last"] = key("all", "The assistant turns to train on.")
    ce_coef: float = key(0.1, "The weight of the cross-entropy on the dataset's tokens.", ge=0)
    cache: str | None = key(None, "The teachers' cache. Unset: `teachers` in Pawl's home.", resume=FREE, path=True)
    cache_gb: float = key(50.0, "The cache stops growing at this size. 0 switches it off.", resume=FREE, ge=0)
