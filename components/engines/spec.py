"""The records that describe an engine to the rest of Pawl, which never tests for an engine by its name."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

    from pawl.components.config.engine import EngineSettings
    from pawl.components.config.schema import Recipe
    from pawl.components.engines.base import Decode, Engine
    from pawl.components.images.inputs import ImageInputs
    from pawl.components.models.files import ModelFiles

CHILD_PACKAGE = "pawl_engine"  # The name under which the engine's process imports the folder `child`.
Arguments = dict[str, Any]

# Reasons for `refused_options` that hold for every engine.
SETS_DISTRIBUTION = "the engine must sample from the trainer's distribution, and report it"
DRIVES_ENGINE = "Pawl sets it to drive the engine"
USES_NETWORK = "a replica keeps to its own processes on one machine"


@dataclass(frozen=True)
class EngineContext:
    """What building an engine needs besides the recipe."""

    files: ModelFiles
    max_length: int  # The most tokens in a prompt and its completion together.
    device: torch.device
    decode: Decode
    awaits_weights: bool = False  # The trainer will send the weights, so the engine may skip loading the checkpoint.
    gpus: Sequence[str] = ()  # The replica's GPUs, as CUDA_VISIBLE_DEVICES names them. Empty means this process's.
    image_inputs: ImageInputs | None = None  # Set for a vision-language model.
    # With LoRA, the rank of each linear layer's adapter, by the name of the layer's weight.
    adapter_ranks: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class EngineSpec:
    """How to build one type of engine, and what it supports. The defaults claim no optional feature."""

    name: str  # The value of `rollout.engine.type`.
    # Builds a replica that holds its own copy of the weights. Import torch inside this function.
    build: Callable[[Recipe, EngineContext], Engine]
    validate: Callable[[Recipe], Iterable[str]] = lambda _: ()  # Yields an error for each setting that cannot work.
    # The `train.backend.type` whose trainer can run this engine on the very weights that it trains, with no copy.
    shares_weights_with: str | None = None
    runs_in_trainer: bool = False  # It never has workers of its own: all of the trainer's ranks sample in lockstep.
    has_slow_path: bool = False  # It falls back to plain transformers for some models, which `pawl check` forecasts.
    is_deterministic: bool = False  # On a CPU, the same requests in the same order give the same bits.
    supports_images: bool = False
    supports_two_way_images: bool = False  # An image's tokens can see each other both ways, as Gemma's do.
    fp8_scalings: tuple[str, ...] = ()  # The values of `rollout.engine.fp8.scaling` that it can load.
    supports_fp8_cache: bool = False
    returns_routes: bool = False  # It gives `Completion.routes`, which `model.router_replay` needs.
    speculation_methods: tuple[str, ...] = ()
    speculates_with_images: bool = False
    external: ExternalSpec | None = None  # Set if the engine is another project's, and runs in a child process.

    @property
    def is_external(self) -> bool:
        return self.external is not None


@dataclass(frozen=True, kw_only=True)
class EngineLaunch:
    """What an external engine's arguments depend on, besides `rollout.engine`."""

    folder: str  # The model's files.
    dtype: str
    max_length: int
    gpu_fraction: float | None  # The fraction of each GPU's memory that the engine may use. None on a CPU.
    awaits_weights: bool = False  # The trainer will send the weights, so the engine must not read the checkpoint's.
    trust_remote_code: bool = False
    reads_images: bool = False
    has_two_way_images: bool = False
    has_unused_towers: bool = False  # The folder is a multimodal release, and the run has only text.
    returns_routes: bool = False
    adapter_rank: int = 0  # Of the LoRA adapter that the engine applies itself. 0 if there is none.
    adapter_targets: tuple[str, ...] = ()  # The kinds of layer that have it, such as `q_proj`.
    text_config: Mapping[str, Any] = field(default_factory=dict)  # The language model's, as the trainer reads it.
    text_config_key: str = "text_config"  # Where a multimodal release's config.json has that part.
    drafter: str | None = None  # The folder of the draft model for speculative decoding.
    config_changes: dict[str, Any] = field(default_factory=dict)  # Overrides of the model's config.json.

    @property
    def on_gpu(self) -> bool:
        return self.gpu_fraction is not None


@dataclass(frozen=True, kw_only=True)
class ExternalSpec:
    """An engine from another project. Its package on PyPI has the same name as its `EngineSpec`."""

    title: str  # The engine's name in messages.
    version: str  # The only version that is accepted, since weight updates rely on the engine's private names.
    driver_module: str  # The module in `child/` that implements `serving.Driver`.
    # Returns the driver's default arguments, which `rollout.engine.options` may replace, and its fixed arguments.
    arguments: Callable[[EngineSettings, EngineLaunch], tuple[Arguments, Arguments]]
    # By reason, space-separated globs of the options that users may not set. With `validate`, they must
    # cover all fixed arguments.
    refused_options: Mapping[str, str]
    memory_option: str  # The argument that takes the fraction of a GPU's memory.
    memory_includes_activations: bool = True  # If false, that fraction is for the weights and the KV cache alone.
    # Raises InputError if the settings cannot work with this CUDA compute capability, which is None on a CPU.
    check_device: Callable[[EngineSettings, tuple[int, int] | None], None] = lambda *_: None
    variables: Mapping[str, str | None] = field(default_factory=dict)  # For its processes. None unsets a variable.
    default_variables: Mapping[str, str] = field(default_factory=dict)  # The user's environment may override these.
    extra_packages: tuple[str, ...] = ()  # Installed beside the engine.
    cpu_driver_module: str | None = None  # Replaces `driver_module` after `pawl engine install --cpu`.
    cpu_variables: Mapping[str, str] = field(default_factory=dict)
    cpu_skipped_packages: tuple[str, ...] = ()  # Prefixes of the requirements that `--cpu` does not install.

    def all_arguments(self, settings: EngineSettings, launch: EngineLaunch) -> Arguments:
        """Return the engine's arguments. The user's options replace defaults, but never what Pawl depends on."""
        defaults, fixed = self.arguments(settings, launch)
        memory = {self.memory_option: launch.gpu_fraction} if launch.on_gpu else {}
        return defaults | memory | settings.options | fixed


def build_external(recipe: Recipe, context: EngineContext) -> Engine:
    """Start an engine in a child process. This is the `build` of every spec that has `external`."""
    from pawl.components.engines.external.starting import build_external_engine

    return build_external_engine(recipe, context)
