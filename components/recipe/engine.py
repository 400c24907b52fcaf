"""The recipe's keys for the engine that samples."""

from dataclasses import dataclass
from typing import Any, Literal

from pawl.components.recipe.section import Section, key


@dataclass(frozen=True, kw_only=True)
class SpeculationSettings(Section):
    method: Literal["ngram", "draft_model", "eagle", "eagle3"] = key("ngram", "The built-in engine has only `ngram`.")
    model: str | None = key(None, "The drafter's Hub id or folder, for all but `ngram`. It is not trained.", path=True)
    tokens: int = key(4, "Tokens to draft at once, at most.", ge=1)
    ngram_min: int = key(2, "The shortest run of last tokens to look for.", ge=1)
    ngram_max: int = key(4, "The longest.", ge=1)


@dataclass(frozen=True, kw_only=True)
class Fp8Settings(Section):
    exclude_modules: tuple[str, ...] = key((), "Ends of the names of layers to leave as they are, such as `o_proj`.")
    first_layers: int = key(0, "Leave so many of the first layers as they are.", ge=0)
    last_layers: int = key(0, "The same for the last.", ge=0)


@dataclass(frozen=True, kw_only=True)
class EngineSettings(Section):
    type: Literal["builtin", "vllm", "sglang", "megatron"] = key(
        "builtin", "Pawl's own engine, vLLM, SGLang, or the Megatron trainer itself."
    )
    replicas: int | None = key(None, "Copies of the engine. Unset: as many as fit.", ge=1)
    tensor_parallel: int = key(1, "Devices of each replica of vLLM or SGLang, on one node.", ge=1)
    max_sequences: int = key(64, "Sequences that a replica decodes at once.", ge=1)
    timeout: float = key(600.0, "Seconds without progress after which a replica is restarted.", gt=0)
    weight_bucket_mb: int = key(32, "Weights reach the engine in buckets of this size.", ge=1)
    weight_transport: Literal["direct", "files"] = key(
        "direct", "Shared memory on the trainer's device and a broadcast to others, or files in the run directory."
    )
    python: str | None = key(
        None, "The engine's interpreter. Unset: the one from `pawl engine install`, or else Pawl's.", path=True
    )
    options: dict[str, Any] = key(dict, "Further arguments of vLLM or SGLang, under their own names.")
    speculation: SpeculationSettings | None = key(None, "Draft tokens, and check several at once. `{}` switches it on.")
    fp8: Fp8Settings | None = key(None, "Round the weights for vLLM or SGLang to FP8. `{}` switches it on.")

    @property
    def is_external(self) -> bool:
        """Whether it runs in processes of its own, perhaps from another environment."""
        return self.type in ("vllm", "sglang")
