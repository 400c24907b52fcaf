"""The recipe's keys for teachers, and for how a student is compared with them."""

from dataclasses import MISSING, dataclass
from typing import Any, Literal

from pawl.components.config.section import CONTENT, FREE, Section, key

XTokenMethod = Literal["boundary", "projected", "gold", "gold_relaxed"]


@dataclass(frozen=True, kw_only=True)
class TeacherSettings(Section):
    name: str = key(MISSING, "A Hugging Face Hub id or a folder.", resume=CONTENT, path=True, min_length=1)
    revision: str | None = key(None, "The Hub branch, tag or commit.", resume=CONTENT)
    tokenizer: str | None = key(None, "Another tokenizer's Hub id or folder.", resume=CONTENT, path=True)
    chat_template: str | None = key(
        None,
        "Its template, across tokenizers. With `none` it reads the student's text.",
        resume=CONTENT,
        path=True,
    )
    chat_template_kwargs: dict[str, Any] = key(dict, "Arguments of that template.", resume=CONTENT)
    trust_remote_code: bool = key(False, "Run Python code that comes with the teacher.", resume=FREE)
    precision: Literal["auto", "float32", "bfloat16"] | None = key(None, "Its precision. Unset: `model.precision`.")
    workers: int | None = key(None, "Its number of devices. Unset: as many as fit.", resume=FREE, ge=1)
    shard: bool = key(False, "Shard its weights over those devices instead of copying them.", resume=FREE)
    datasets: tuple[str, ...] = key((), "The datasets that it teaches, such as `train.0`. Not for `xtoken`.")
    agents: tuple[str, ...] = key((), "The NeMo Gym agents that it teaches. With neither list, it takes the rest.")
    weight: float = key(1.0, "For `xtoken`: the weight of its term in the loss.", gt=0)
    projection: str | None = key(
        None,
        "For `xtoken` across tokenizers: a file from `pawl projection build`.",
        resume=CONTENT,
        path=True,
    )
    method: XTokenMethod | None = key(None, "For `xtoken`: overrides `divergence.method`.")

    @property
    def is_default(self) -> bool:
        """Whether this teacher takes the samples that no other teacher names."""
        return not self.datasets and not self.agents


@dataclass(frozen=True, kw_only=True)
class TopKSettings(Section):
    top_k: int = key(64, "How many of the teacher's likeliest tokens are compared.", ge=1)
    outside: Literal["bucket", "ignore", "zero"] = key(
        "bucket", "The other tokens form one outcome, are ignored (NeMo RL), or have no teacher mass."
    )
    direction: Literal["forward", "reverse", "mixed"] = key("mixed", "`forward` is KL(teacher, student).")
    forward_weight: float = key(0.5, "The weight of `forward` in `mixed`.", ge=0, le=1)
    temperature: float = key(1.0, "Both sides' logits are divided by this; the loss grows by its square.", gt=0)


@dataclass(frozen=True, kw_only=True)
class XTokenDivergenceSettings(Section):
    method: XTokenMethod = key("boundary", "`boundary` is a true KL. The others are NeMo RL's losses.")
    direction: Literal["forward", "reverse"] = key("forward", "`forward` is KL(teacher, student).")
    temperature: float = key(1.0, "Both sides' logits are divided by this; the loss grows by its square.", gt=0)
    vocab_top_k: int = key(8192, "How many teacher tokens NeMo RL's losses compare.", ge=1)
    uncommon_top_k: int = key(8192, "How many unpaired tokens the gold losses compare.", ge=1)
