"""The recipe's keys for teachers, and for how a student is compared with them."""

from dataclasses import MISSING, dataclass
from typing import Any, Literal

from pawl.components.recipe.section import Section, key

XTokenMethod = Literal["boundary", "projected", "gold", "gold_relaxed"]


@dataclass(frozen=True, kw_only=True)
class TeacherSettings(Section):
    name: str = key(MISSING, "A Hugging Face Hub id or a folder.", path=True, min_length=1)
    revision: str | None = key(None, "The Hub branch, tag or commit.")
    tokenizer: str | None = key(None, "A Hub id or folder, if the tokenizer is not the teacher's own.", path=True)
    chat_template: str | None = key(
        None, "Across tokenizers, as for `model`. With `none` it reads the student's text as it is.", path=True
    )
    chat_template_kwargs: dict[str, Any] = key(dict, "Across tokenizers, as for `model`.")
    trust_remote_code: bool = key(False, "Run Python code that comes with the teacher or its tokenizer.")
    precision: Literal["auto", "float32", "bfloat16"] | None = key(None, "Unset: `model.precision`.")
    workers: int | None = key(None, "Its devices. Unset: as many as fit.", ge=1)
    shard: bool = key(False, "Divide its weights over those devices, in place of a copy on each.")
    datasets: tuple[str, ...] = key((), "The places in `data` that it teaches, such as `train.0`. Not for `xtoken`.")
    agents: tuple[str, ...] = key((), "The NeMo Gym agents that it teaches. With neither, it teaches all the rest.")
    weight: float = key(1.0, "For `xtoken`: of its term in the loss.", gt=0)
    projection: str | None = key(
        None, "For `xtoken`: a matrix from `pawl projection build`. Unset: the tokenizer is the student's.", path=True
    )
    method: XTokenMethod | None = key(None, "For `xtoken`: its own, in place of `divergence.method`.")

    @property
    def is_default(self) -> bool:
        return not self.datasets and not self.agents


@dataclass(frozen=True, kw_only=True)
class TaughtSettings(Section):
    teachers: TeacherSettings | tuple[TeacherSettings, ...] = key(
        MISSING, "A frozen model, or a list of them. Plain text stands for `{name: TEXT}`."
    )


@dataclass(frozen=True, kw_only=True)
class TopKSettings(Section):
    top_k: int = key(64, "The teacher's likeliest tokens that are compared one by one.", ge=1)
    outside: Literal["bucket", "ignore", "zero"] = key(
        "bucket", "The other tokens are one more outcome, are left out (NeMo RL), or have no mass for the teacher."
    )
    direction: Literal["forward", "reverse", "mixed"] = key("mixed", "`forward` is KL(teacher, student).")
    forward_weight: float = key(0.5, "The share of `forward` in `mixed`.", ge=0, le=1)
    temperature: float = key(1.0, "Both sides' logits are divided by this, and the loss grows by its square.", gt=0)


@dataclass(frozen=True, kw_only=True)
class XTokenDivergenceSettings(Section):
    method: XTokenMethod = key("boundary", "A true KL where both have read the same text, or one of NeMo RL's losses.")
    direction: Literal["forward", "reverse"] = key("forward", "`forward` is KL(teacher, student).")
    temperature: float = key(1.0, "Both sides' logits are divided by this, and the loss grows by its square.", gt=0)
    vocab_top_k: int = key(8192, "In NeMo RL's losses: the teacher's tokens that a sample is compared on.", ge=1)
    uncommon_top_k: int = key(8192, "In the gold losses: the likeliest unpaired tokens that are compared.", ge=1)
