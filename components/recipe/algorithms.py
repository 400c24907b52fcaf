"""The recipe's keys for each algorithm. `presets.py` has the defaults that differ between them."""

from dataclasses import dataclass
from typing import Literal

from pawl.components.recipe.optimisation import OptimizerSettings, ScheduleSettings
from pawl.components.recipe.section import Section, key
from pawl.components.recipe.teachers import TaughtSettings, TopKSettings, XTokenDivergenceSettings

_OWN = "`file.py:name` of your own function that gives"


@dataclass(frozen=True, kw_only=True)
class AdvantageSettings(Section):
    baseline: Literal["leave_one_out", "mean", "none"] = key(
        "leave_one_out", "The mean reward of the group's other samples, or of all of them."
    )
    scale: Literal["group_std", "peer_std", "none"] = key(
        "group_std", "Divide by the spread of the whole group, or of the baseline's samples alone (NeMo RL)."
    )
    per_component: bool = key(False, "Do that for each named reward, add them up, and whiten over the samples.")
    weights: dict[str, float] = key(dict, "Of the named rewards in that sum. Each is 1 unless it is given.")
    function: str | None = key(None, f"{_OWN} the advantages, in place of the above.", path=True)
    whiten: bool = key(False, "Then give the step's tokens mean 0 and variance 1.")
    clip: tuple[float, float] | None = key(None, "Last, clamp to `[low, high]`.")


@dataclass(frozen=True, kw_only=True)
class GaeSettings(Section):
    gamma: float = key(1.0, "Discount per token.", ge=0, le=1)
    lam: float = key(0.95, "GAE's lambda.", ge=0, le=1)
    value_lam: float | None = key(None, "Lambda for the critic's targets. Unset: `lam`.", ge=0, le=1)
    length_alpha: float | None = key(None, "Use `1 - 1 / (alpha x tokens)` as a sample's lambda for advantages.", gt=0)
    whiten: bool = key(True, "Give the step's advantages mean 0 and variance 1.")
    clip: tuple[float, float] | None = key(None, "Last, clamp to `[low, high]`.")


@dataclass(frozen=True, kw_only=True)
class KlSettings(Section):
    estimator: Literal["k1", "k2", "k3"] = key("k3", "The per-token estimate of the divergence.")
    applied_to: Literal["loss", "reward", "advantage"] = key(
        "loss", "A term of the loss, or taken from the reward, or from each token's advantage before whitening."
    )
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
    average: Literal["token", "sequence", "fixed"] = key(
        "token", "Over tokens, over each sample's mean, or over samples x the most that one can have."
    )
    clip_low: float = key(0.2, "The ratio is clipped below at 1 minus this.", ge=0, le=1)
    clip_high: float = key(0.2, "The ratio is clipped above at 1 plus this.", ge=0)
    dual_clip: float | None = key(None, "Cap on the ratio where the advantage is negative.", gt=1)
    entropy_coef: float = key(0.0, "Weight of a bonus for the policy's entropy.", ge=0)
    positive_nll_coef: float = key(0.0, "Weight of a likelihood loss on samples with a positive reward.", ge=0)
    function: str | None = key(None, f"{_OWN} a loss per token, in place of `objective`.", path=True)
    correction: CorrectionSettings = key(CorrectionSettings, "Correction for a sampler that differs from the trainer.")


@dataclass(frozen=True, kw_only=True)
class ShapingSettings(Section):
    scale_from: tuple[float, float] = key((0.0, 1.0), "The range that rewards are clamped to before `scale_to`.")
    scale_to: tuple[float, float] | None = key(None, "Map that range linearly onto this one.")
    overlong_buffer: int | None = key(None, "A penalty grows over so many last tokens before `overlong_limit`.", ge=1)
    overlong_penalty: float = key(1.0, "Its size at the limit.", gt=0)
    overlong_limit: int | None = key(None, "Unset: the most tokens that a sample can have, over all its turns.", ge=1)
    truncated_factor: float = key(1.0, "A cut-off sample loses 1 minus this of its reward's size.", ge=0, le=1)
    truncated_negative: Literal["lower", "scale"] = key(
        "lower", "So a negative reward falls. `scale` multiplies it as NeMo RL does, which raises it."
    )
    truncated: Literal["train", "mask", "exclude"] = key(
        "train", "A cut-off sample is trained on, is left out of the loss, or is also left out of baselines."
    )
    max_prob_error: float | None = key(None, "Leave out of the loss a sample whose own mismatch is above this.", ge=1)


@dataclass(frozen=True, kw_only=True)
class DynamicSamplingSettings(Section):
    max_rounds: int = key(10, "Times to sample in one step.", ge=1)
    multiplier: float = key(1.0, "A round draws this many times `rollout.prompts_per_step`.", ge=1)
    shortfall: Literal["train", "stop"] = key("train", "If the last round leaves too few groups. With none, it stops.")


@dataclass(frozen=True, kw_only=True)
class OnPolicySettings(Section):
    kl_coef: float = key(0.0, "Weight of the divergence from the starting model. At 0 no reference is loaded.", ge=0)
    kl: KlSettings = key(KlSettings, "How the divergence is estimated.")
    shaping: ShapingSettings = key(ShapingSettings, "What happens to graded samples before their advantages.")
    dynamic_sampling: DynamicSamplingSettings | None = key(
        None, "Sample on until the step has enough groups whose rewards differ. `{}` switches it on."
    )
    loss: LossSettings = key(LossSettings, "The policy loss.")

    @property
    def learns_from_rewards(self) -> bool:
        return True

    @property
    def learns_from_advantages(self) -> bool:
        return True


@dataclass(frozen=True, kw_only=True)
class CriticFreeSettings(OnPolicySettings):
    advantage: AdvantageSettings = key(AdvantageSettings, "How rewards become advantages.")


@dataclass(frozen=True, kw_only=True)
class GrpoSettings(CriticFreeSettings):
    type: Literal["grpo", "gspo", "dapo", "cispo", "gdpo", "reinforce_plus_plus", "rloo", "dr_grpo"] = key(
        "grpo", "Policy gradients with no critic. These differ only in their defaults."
    )


@dataclass(frozen=True, kw_only=True)
class TaughtOnPolicySettings(TaughtSettings, CriticFreeSettings):
    reward_coef: float = key(0.0, "Weight of the reward's advantage, beside the teacher's signal.", ge=0)

    @property
    def learns_from_rewards(self) -> bool:
        return self.reward_coef > 0


@dataclass(frozen=True, kw_only=True)
class OpdSettings(TaughtOnPolicySettings):
    type: Literal["opd"] = key("opd", "The advantage is the teacher's logprob less the student's, with any tokenizer.")


@dataclass(frozen=True, kw_only=True)
class DistillationSettings(TaughtOnPolicySettings):
    type: Literal["distillation"] = key("distillation", "Match the teacher's top k on the student's own samples.")
    divergence: TopKSettings = key(TopKSettings, "How the two are compared.")

    @property
    def learns_from_advantages(self) -> bool:
        return self.learns_from_rewards


@dataclass(frozen=True, kw_only=True)
class CriticSettings(Section):
    kind: Literal["model", "head"] = key("model", "A model of its own in its own pool, or a value head on the policy.")
    model: str | None = key(None, "What it starts from, such as a reward model. Unset: `model.name`.", path=True)
    workers: int | None = key(None, "Its data-parallel ranks. Unset: as many as fit.", ge=1)
    warmup_steps: int = key(0, "Steps at the start in which only the critic trains.", ge=0)
    loss_coef: float = key(1.0, "Weight of the value loss.", gt=0)
    clip: float | None = key(0.2, "How far a value may move in one step before its gradient stops.", gt=0)
    optimizer: OptimizerSettings = key(OptimizerSettings, "The critic's, or the head's.")
    schedule: ScheduleSettings = key(ScheduleSettings, "Of that optimiser.")


@dataclass(frozen=True, kw_only=True)
class PpoSettings(OnPolicySettings):
    type: Literal["ppo"] = key("ppo", "Advantages by GAE from a learnt critic.")
    advantage: GaeSettings = key(GaeSettings, "How rewards and values become advantages.")
    critic: CriticSettings = key(CriticSettings, "The estimate of each token's value.")


@dataclass(frozen=True, kw_only=True)
class OwnLossSettings(Section):
    function: str | None = key(None, f"{_OWN} a loss per token (`sft`) or per pair.", path=True)


@dataclass(frozen=True, kw_only=True)
class SftSettings(Section):
    type: Literal["sft"] = key("sft", "Imitate the assistant's turns.")
    turns: Literal["all", "last"] = key("all", "Which of the assistant's turns carry loss.")
    loss: OwnLossSettings = key(OwnLossSettings, "By default the mean negative logprob.")


@dataclass(frozen=True, kw_only=True)
class DpoSettings(Section):
    type: Literal["dpo"] = key("dpo", "Prefer each row's chosen answer to its rejected one.")
    beta: float = key(0.1, "Scale of the difference between the two answers' scores.", gt=0)
    length_normalised: bool = key(False, "Divide an answer's score by its tokens.")
    preference_coef: float = key(1.0, "Weight of the preference loss.", gt=0)
    sft_coef: float = key(0.0, "Weight of the chosen answer's negative logprob.", ge=0)
    sft_length_normalised: bool = key(False, "Divide that by its tokens.")
    loss: OwnLossSettings = key(OwnLossSettings, "By default the negative log-sigmoid of the difference.")


@dataclass(frozen=True, kw_only=True)
class RewardModelSettings(Section):
    type: Literal["reward_model"] = key("reward_model", "Learn a score that is higher for each row's chosen answer.")
    loss: OwnLossSettings = key(OwnLossSettings, "By default the negative log-sigmoid of the difference.")


@dataclass(frozen=True, kw_only=True)
class TaughtOfflineSettings(TaughtSettings):
    turns: Literal["all", "last"] = key("all", "Which of the assistant's turns carry loss.")
    ce_coef: float = key(0.1, "Weight of the cross-entropy on the dataset's own tokens.", ge=0)
    cache: str | None = key(None, "A folder for the teachers' outputs. Unset: `teachers` in Pawl's home.", path=True)
    cache_gb: float = key(50.0, "The size at which it takes no more. 0 switches it off.", ge=0)


@dataclass(frozen=True, kw_only=True)
class OffPolicyDistillationSettings(TaughtOfflineSettings):
    type: Literal["off_policy_distillation"] = key("off_policy_distillation", "Match the teacher's top k on a dataset.")
    divergence: TopKSettings = key(TopKSettings, "How the two are compared.")


@dataclass(frozen=True, kw_only=True)
class XTokenSettings(TaughtOfflineSettings):
    type: Literal["xtoken"] = key("xtoken", "Match all the teachers on a dataset, with any tokenizers.")
    divergence: XTokenDivergenceSettings = key(XTokenDivergenceSettings, "How the two are compared.")
    alignment: Literal["bytes", "nemo"] = key("bytes", "Cut where both tokenizers do, or match tokens as NeMo RL does.")
    exact_chunks_only: bool = key(False, "Leave out the chunks whose two sides spell different text.")
    balance: bool = key(False, "Scale each sample's divergence to the size of its cross-entropy.")
    combine: Literal["sum", "mean_logits", "best"] = key(
        "sum", "Add up the teachers' terms, average their logits, or take for each sample the lowest cross-entropy."
    )
    weigh_by: Literal["ce", "entropy", "max_prob"] | None = key(
        None, "In place of `weight`, a softmax over the teachers of how sure each is of the sample."
    )
    sharpness: float = key(1.0, "A factor within that softmax.", gt=0)
    scale_by_vocabulary: bool = key(False, "Multiply a term by the log of its teacher's vocabulary over the least.")


AlgorithmSettings = (
    GrpoSettings
    | PpoSettings
    | SftSettings
    | DpoSettings
    | RewardModelSettings
    | DistillationSettings
    | OpdSettings
    | OffPolicyDistillationSettings
    | XTokenSettings
)
