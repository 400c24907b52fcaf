"""The spec of the engine that the Megatron trainer runs on its own weights, in `trainers/megatron/sampling.py`."""

from pawl.components.engines.spec import EngineSpec
from pawl.components.engines.specs.builtin import BUILTIN

MEGATRON = EngineSpec(
    name="megatron",
    build=BUILTIN.build,  # Where there is no trainer, as in `pawl eval`, the built-in engine samples instead.
    shares_weights_with="megatron",
    runs_in_trainer=True,
    returns_routes=True,
    speculation_methods=("ngram",),
)
