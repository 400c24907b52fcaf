"""Inference engines, which turn prompts' token ids into sampled token ids, logprobs and weight versions.

`base.py` has the protocol that every engine implements, and `specs/` has one file for each engine in `ENGINES`.
`native/` is Pawl's own decoding loop, and `external/` drives engines such as vLLM in a child process.

The recipe loader and `pawl --help` import this package, so nothing that it imports here may import torch or numpy.
"""

from typing import TYPE_CHECKING

from pawl.components.engines.spec import EngineSpec, ExternalSpec
from pawl.components.engines.specs.builtin import BUILTIN
from pawl.components.engines.specs.megatron import MEGATRON
from pawl.components.engines.specs.sglang import SGLANG
from pawl.components.engines.specs.vllm import VLLM

if TYPE_CHECKING:
    from pawl.components.config.schema import Recipe

ENGINES: dict[str, EngineSpec] = {spec.name: spec for spec in (BUILTIN, VLLM, SGLANG, MEGATRON)}


def engine_spec(recipe: "Recipe") -> EngineSpec:
    """Return the spec of the engine that `rollout.engine.type` names."""
    return ENGINES[recipe.rollout.engine.type]


def external_engines() -> dict[str, ExternalSpec]:
    """Return, by name, the engines that run in a child process and that `pawl engine install` can install."""
    return {name: spec.external for name, spec in ENGINES.items() if spec.external}
