"""Starting vLLM or SGLang as a recipe describes it."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from pawl.components.engines.external.arguments import Launch, engine_arguments
from pawl.components.engines.external.client import ExternalEngine
from pawl.components.engines.external.environment import find_environment
from pawl.components.engines.external.process import EngineProcess
from pawl.components.engines.external.refusals import external_conflicts
from pawl.components.engines.external.staging import Staging
from pawl.components.engines.external.tower import Tower
from pawl.components.engines.external.variables import child_variables
from pawl.components.engines.external.weights import CheckpointFormat
from pawl.components.engines.stopping import Decode
from pawl.components.errors import InputError
from pawl.components.images.sight import Sight
from pawl.components.models.files import ModelFiles, find_files
from pawl.components.models.hardware import choose_dtype
from pawl.components.models.language_model import LanguageModel
from pawl.components.models.vision_model import VisionLanguageModel
from pawl.components.recipe.engine import EngineSettings
from pawl.components.recipe.schema import Recipe

_TITLES = {"vllm": "vLLM", "sglang": "SGLang"}


def build_external_engine(
    recipe: Recipe,
    files: ModelFiles,
    device: torch.device,
    decode: Decode,
    *,
    max_length: int,
    blank: bool,
    gpus: Sequence[str] = (),
    threads: int = 1,
    sight: Sight | None = None,
) -> ExternalEngine:
    """A `blank` one reads no weights and must be sent them. Any other reads the folder's, and ignores `fp8`.

    `gpus` are the replica's, as CUDA_VISIBLE_DEVICES names them. Empty, they are this process's.
    """
    settings, on_gpu = recipe.rollout.engine, device.type == "cuda"
    if problems := list(external_conflicts(recipe)):
        raise InputError("; ".join(problems))
    environment = find_environment(settings)
    _require_fitting_device(settings, device, environment.uses_stand_ins, blank)
    folder, dtype = files.local_folder(), choose_dtype(recipe.model.precision, device)
    model = _fitting_model(recipe, folder, sight)
    weights = CheckpointFormat(model, dtype, device, settings.fp8 if blank else None)
    launch = Launch(
        folder=str(folder),
        dtype=str(dtype).removeprefix("torch."),
        max_length=max_length,
        on_gpu=on_gpu,
        blank=blank,
        shares_gpu=blank and recipe.resources.colocate,
        trust_remote_code=recipe.model.trust_remote_code,
        drafter=_drafter_folder(settings),
        reads_images=sight is not None,
        config_changes=_config_changes(folder, model, weights),
    )
    arguments = engine_arguments(settings, launch)
    has_weights, tower = arguments["load_format"] != "dummy", None
    if sight and isinstance(model, VisionLanguageModel):
        tower = Tower(model, sight, dtype, device)
        if has_weights:
            tower.read(folder, model.blank(folder, recipe.model.trust_remote_code).module)
    threads = max(1, threads // settings.tensor_parallel)
    process = EngineProcess(
        _TITLES[settings.type],
        environment.python,
        f"{settings.type}_{'cpu' if environment.uses_stand_ins else 'driver'}",
        child_variables(settings.type, environment.python, on_gpu, gpus, threads),
        settings.timeout,
    )
    process.start(arguments)
    # Ranks on other GPUs could open this one's memory only at the price of a context on it, or over peer access.
    staging = Staging(device if settings.tensor_parallel == 1 else torch.device("cpu"))
    return ExternalEngine(process, weights, staging, decode, settings.weight_bucket_mb << 20, has_weights, tower)


def require_fitting_model(recipe: Recipe, folder: Path, sight: Sight | None) -> None:
    """Refuse what only building the engine would, such as a layer that FP8 cannot divide into blocks."""
    CheckpointFormat(
        _fitting_model(recipe, folder, sight), torch.float32, torch.device("cpu"), recipe.rollout.engine.fp8
    )


def _require_fitting_device(settings: EngineSettings, device: torch.device, uses_stand_ins: bool, blank: bool) -> None:
    on_gpu, is_sglang = device.type == "cuda", settings.type == "sglang"
    if on_gpu and uses_stand_ins:
        raise InputError(
            f"rollout.engine.type: this {settings.type} was installed with --cpu, and the run is on GPUs. "
            "Install it without, or set resources.gpus_per_node=0."
        )
    if is_sglang and settings.speculation and not on_gpu:
        raise InputError("rollout.engine.speculation: on a CPU SGLang checks drafts greedily, whatever the temperature")
    if (
        is_sglang
        and settings.fp8
        and blank
        and on_gpu
        and not (8, 9) <= torch.cuda.get_device_capability(device) < (10, 0)
    ):
        raise InputError(
            "rollout.engine.fp8: except on Ada and Hopper GPUs, SGLang repacks FP8 weights and cannot load them again. "
            "Use vllm."
        )


def _fitting_model(recipe: Recipe, folder: Path, sight: Sight | None) -> LanguageModel:
    """On the meta device. Refuses what the engine would get wrong without an error."""
    model = (VisionLanguageModel if sight else LanguageModel).blank(folder, recipe.model.trust_remote_code)
    config = model.module.config
    is_sglang_moe = recipe.rollout.engine.type == "sglang" and config.model_type == "qwen3_moe"
    if is_sglang_moe and (config.mlp_only_layers or config.decoder_sparse_step != 1):
        raise InputError("rollout.engine.type: SGLang takes a Qwen3-MoE's dense layers for experts. Use vllm.")
    return model


def _drafter_folder(settings: EngineSettings) -> str | None:
    if not settings.speculation or not settings.speculation.model:
        return None
    return str(find_files(settings.speculation.model, None, "rollout.engine.speculation.model", True).folder)


def _config_changes(folder: Path, model: LanguageModel, weights: CheckpointFormat) -> dict[str, Any]:
    changes: dict[str, Any] = {"quantization_config": weights.fp8.quantization_config} if weights.fp8 else {}
    is_tied = getattr(model.module.config, "tie_word_embeddings", False)
    if json.loads((folder / "config.json").read_text()).get("tie_word_embeddings", True) and not is_tied:
        changes["tie_word_embeddings"] = False  # The files may hold two tensors, whatever config.json says.
    return changes
