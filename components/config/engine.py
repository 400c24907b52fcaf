"""The recipe's keys for the engine that samples."""

from dataclasses import dataclass
from typing import Any, Literal

from pawl.components.config.section import Section, key


@dataclass(frozen=True, kw_only=True)
class SpeculationSettings(Section):
    method: Literal["ngram", "draft_model", "eagle", "eagle3"] = key(
        "ngram", "How tokens are drafted. The built-in engine has only `ngram`."
    )
    model: str | None = key(
        None, "The draft model's Hub id or folder, except for `ngram`. It is not trained.", path=True
    )
    tokens: int = key(4, "The most tokens to draft at once.", ge=1)
    ngram_min: int = key(2, "The shortest suffix that `ngram` looks up.", ge=1)
    ngram_max: int = key(4, "The longest suffix that `ngram` looks up.", ge=1)


@dataclass(frozen=True, kw_only=True)
class Fp8Settings(Section):
    exclude_modules: tuple[str, ...] = key((), "Endings of the names of layers to leave unrounded, such as `o_proj`.")
    first_layers: int = key(0, "Leave this many first layers unrounded.", ge=0)
    last_layers: int = key(0, "Leave this many last layers unrounded.", ge=0)
    scaling: Literal["block", "mx"] = key(
        "block", "One scale for each 128 x 128 weights, or MXFP8's power of two for each 32.", if_absent="block"
    )
    kv_cache: bool = key(False, "Cache keys and values in FP8 too, scaled for each token and head.", if_absent=False)


@dataclass(frozen=True, kw_only=True)
class EngineSettings(Section):
    type: str = key("builtin", "Pawl's own engine, vLLM, SGLang, or the Megatron trainer itself.")
    replicas: int | None = key(None, "Copies of the engine. Unset: as many as fit.", ge=1)
    tensor_parallel: int = key(1, "Devices of each replica of vLLM or SGLang, on one node.", ge=1)
    max_sequences: int = key(64, "Sequences that a replica decodes at once.", ge=1)
    timeout: float = key(600.0, "Seconds without progress after which a replica is restarted.", gt=0)
    weight_bucket_mb: int = key(32, "Weights are sent to the engine in buckets of this size.", ge=1)
    weight_transport: Literal["direct", "files"] = key(
        "direct", "Send weights by shared memory and broadcast, or through the run directory."
    )
    python: str | None = key(None, "The engine's interpreter. Unset: the installed engine's, or Pawl's.", path=True)
    options: dict[str, Any] = key(dict, "Further arguments of vLLM or SGLang, under their own names.")
    speculation: SpeculationSettings | None = key(None, "Draft tokens, and check several at once. `{}` switches it on.")
    fp8: Fp8Settings | None = key(None, "Round the weights for vLLM or SGLang to FP8. `{}` switches it on.")
