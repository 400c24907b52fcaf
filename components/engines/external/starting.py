"""Starts vLLM or SGLang for a recipe, and refuses a model that the engine would run wrongly."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from pawl.components.config.schema import Recipe
from pawl.components.core.hardware import choose_dtype
from pawl.components.engines import external_engines
from pawl.components.engines.capabilities import engine_conflicts
from pawl.components.engines.external.adapters import EngineAdapter
from pawl.components.engines.external.engine import ExternalEngine
from pawl.components.engines.external.environment import child_variables, find_environment
from pawl.components.engines.external.gpu_memory import gpu_fraction, replica_needs
from pawl.components.engines.external.process import EngineProcess
from pawl.components.engines.external.routes import RouteLayout
from pawl.components.engines.external.tower import VisionTower
from pawl.components.engines.external.weights import CheckpointFormat, Staging
from pawl.components.engines.spec import EngineContext, EngineLaunch
from pawl.components.errors import InputError
from pawl.components.images.inputs import ImageInputs
from pawl.components.models.edited_folders import without_quantisation
from pawl.components.models.families import family_of
from pawl.components.models.files import find_files
from pawl.components.models.language_model import LanguageModel
from pawl.components.models.vision_model import VisionLanguageModel
from pawl.components.models.weight_files import read_mapping


def build_external_engine(recipe: Recipe, context: EngineContext) -> ExternalEngine:
    """Start the recipe's engine in a child process.

    An engine that awaits weights reads none from the model's folder. Any other reads them there, and ignores `fp8`.
    """
    settings, spec = recipe.rollout.engine, external_engines()[recipe.rollout.engine.type]
    device, on_gpu, awaits_weights = context.device, context.device.type == "cuda", context.awaits_weights
    if problems := list(engine_conflicts(recipe)):
        raise InputError("; ".join(problems))
    environment = find_environment(settings)
    if on_gpu and environment.uses_stand_ins:
        raise InputError(
            f"this {settings.type} was installed with --cpu, and the run is on GPUs",
            key="rollout.engine.type",
            hint="Install it without, or set resources.gpus_per_node=0.",
        )
    fp8 = settings.fp8 if awaits_weights else None
    spec.check_device(replace(settings, fp8=fp8), torch.cuda.get_device_capability(device) if on_gpu else None)
    folder, dtype = context.files.local_folder(), choose_dtype(recipe.model.precision, device)
    model = _meta_model(recipe, folder, context.image_inputs)
    weights = CheckpointFormat(model, dtype, device, fp8)
    fraction = drafter = None
    if on_gpu:
        needs = replica_needs(recipe, model, dtype.itemsize, context.max_length, takes_updates=awaits_weights)
        fraction = gpu_fraction(settings, needs, torch.cuda.get_device_properties(device).total_memory)
    if settings.speculation and settings.speculation.model:
        drafter = str(find_files(settings.speculation.model, None, "rollout.engine.speculation.model", True).folder)
    # Users may override whether the checkpoint is read.
    has_weights = settings.options.get("load_format", "dummy" if awaits_weights else "auto") != "dummy"
    engine_folder = without_quantisation(folder) if awaits_weights else folder
    if has_weights and engine_folder != folder:
        reason = "the engine cannot read a quantised release and then take the trainer's weights"
        raise InputError(reason, key="rollout.engine.options.load_format", hint="Leave it unset.")
    routes = RouteLayout.of(model) if awaits_weights and recipe.model.router_replay else None
    config, adapter = model.module.config, None
    if family_of(config.model_type).engines_apply_adapters and not (fp8 or settings.speculation):
        adapter = EngineAdapter.of(context.adapter_ranks, weights.shapes)
    launch = EngineLaunch(
        folder=str(engine_folder),
        dtype=str(dtype).removeprefix("torch."),
        max_length=context.max_length,
        gpu_fraction=fraction,
        awaits_weights=awaits_weights,
        trust_remote_code=recipe.model.trust_remote_code,
        drafter=drafter,
        reads_images=context.image_inputs is not None,
        has_two_way_images=context.image_inputs is not None and context.image_inputs.format.looks_ahead,
        has_unused_towers=context.image_inputs is None and "vision_config" in read_mapping(folder / "config.json"),
        config_changes=_config_changes(folder, model, weights),
        returns_routes=routes is not None,
        adapter_rank=adapter.rank if adapter else 0,
        adapter_targets=adapter.targets if adapter else (),
        text_config=config.get_text_config().to_dict(),
        text_config_key="llm_config" if "llm_config" in read_mapping(folder / "config.json") else "text_config",
    )
    tower = None
    if context.image_inputs and isinstance(model, VisionLanguageModel):
        tower = VisionTower(model, context.image_inputs, dtype, device)
        if has_weights:
            tower.read(folder, recipe.model.trust_remote_code)
    threads = max(1, torch.get_num_threads() // settings.tensor_parallel)
    variables = child_variables(spec, environment.python, on_gpu, context.gpus, threads)
    module = spec.cpu_driver_module if environment.uses_stand_ins and spec.cpu_driver_module else spec.driver_module
    process = EngineProcess(spec.title, environment.python, module, variables, settings.timeout)
    process.start(spec.all_arguments(replace(settings, fp8=fp8), launch))
    staging = Staging(device, on_host=settings.weight_transport == "files")  # Users choose files where CUDA IPC fails.
    bucket_bytes = settings.weight_bucket_mb << 20
    return ExternalEngine(process, weights, staging, context.decode, bucket_bytes, has_weights, tower, routes, adapter)


def require_fitting_model(recipe: Recipe, folder: Path, image_inputs: ImageInputs | None) -> None:
    """Raise InputError for a model that the engine cannot take, such as one that FP8 cannot divide into blocks."""
    model = _meta_model(recipe, folder, image_inputs)
    CheckpointFormat(model, torch.float32, torch.device("cpu"), recipe.rollout.engine.fp8)


def _meta_model(recipe: Recipe, folder: Path, image_inputs: ImageInputs | None) -> LanguageModel:
    """Build the model on the meta device, and refuse it if the engine would silently run it wrong."""
    model = (VisionLanguageModel if image_inputs else LanguageModel).blank(folder, recipe.model.trust_remote_code)
    config = model.module.config
    refusal = family_of(config.model_type).refused_engines.get(recipe.rollout.engine.type)
    if refusal and (reason := refusal(config)):
        raise InputError(reason, key="rollout.engine.type")
    fp8 = recipe.rollout.engine.fp8
    if fp8 and fp8.kv_cache and getattr(config.get_text_config(), "kv_lora_rank", None):
        raise InputError(
            "latent attention caches no heads, which the scales are for", key="rollout.engine.fp8.kv_cache"
        )
    return model


def _config_changes(folder: Path, model: LanguageModel, weights: CheckpointFormat) -> dict[str, Any]:
    changes: dict[str, Any] = {"quantization_config": weights.fp8.quantization_config} if weights.fp8 else {}
    is_tied = getattr(model.module.config, "tie_word_embeddings", False)
    if read_mapping(folder / "config.json").get("tie_word_embeddings", True) and not is_tied:
        changes["tie_word_embeddings"] = False  # The checkpoint may hold two tensors, whatever config.json says.
    return changes
