"""The recipe's keys for the policy's model."""

from dataclasses import MISSING, dataclass
from typing import Any, Literal

from pawl.components.config.images import VisionSettings
from pawl.components.config.lora import LoraSettings
from pawl.components.config.section import CONTENT, FREE, NEVER, STATE, Section, key


@dataclass(frozen=True, kw_only=True)
class ModelSettings(Section):
    name: str = key(
        MISSING, "A Hub id, a model's folder, a run or a checkpoint.", resume=CONTENT, path=True, min_length=1
    )
    revision: str | None = key(None, "The Hub branch, tag or commit.", resume=CONTENT)
    tokenizer: str | None = key(None, "Another tokenizer's Hub id or folder.", resume=CONTENT, path=True)
    chat_template: str | None = key(
        None,
        "A Jinja template or its file. `none` gives the model plain text.",
        resume=CONTENT,
        path=True,
    )
    chat_template_kwargs: dict[str, Any] = key(dict, "Template arguments, such as `{enable_thinking: false}`.")
    trust_remote_code: bool = key(False, "Run Python code that comes with the model or tokenizer.", resume=FREE)
    config_overrides: dict[str, Any] = key(
        dict, "Changes to config.json, such as `{max_position_embeddings: 65536}`.", resume=NEVER, if_absent={}
    )
    precision: Literal["auto", "float32", "bfloat16"] = key(
        "auto",
        "The compute type; master weights stay float32. `auto` prefers bfloat16.",
        resume=NEVER,
    )
    max_length: int | None = key(None, "The most tokens of prompt plus completion. Unset: the model's context.", ge=2)
    lora: LoraSettings | None = key(None, "Train only low-rank adapters. `{}` switches it on.", resume=STATE)
    freeze_router: bool = key(False, "Freeze the routers of a mixture of experts.")
    router_replay: bool = key(False, "In RL, the trainer uses the experts that the sampler chose.", if_absent=False)
    load_balancing_coef: float = key(
        0.0, "The weight of the loss that evens out the use of experts.", ge=0, if_absent=0.0
    )
    router_bias_update_rate: float = key(
        0.0,
        "The step by which each update moves a router's bias towards idle experts.",
        resume=STATE,
        ge=0,
        if_absent=0.0,
    )
    vision: VisionSettings | None = key(
        None, "The settings of the vision tower. Rows with images, or `{}`, switch it on.", resume=STATE
    )
