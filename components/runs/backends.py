"""Builders of the trainer and the engine that a recipe names. Each is imported only in the process that runs it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from pawl.components.algorithms.base import build_algorithm
from pawl.components.config.optimisation import OptimizerSettings
from pawl.components.config.parallelism import TorchSettings
from pawl.components.config.schema import BackendSettings, Recipe
from pawl.components.core.hardware import choose_dtype
from pawl.components.engines import engine_spec
from pawl.components.engines.base import Decode, Engine
from pawl.components.engines.capabilities import require_image_support
from pawl.components.engines.spec import EngineContext
from pawl.components.images.inputs import ImageInputs
from pawl.components.models.files import ModelFiles, ModelInfo, policy_class
from pawl.components.records import Role
from pawl.components.trainers.base import Trainer, TrainerSettings

if TYPE_CHECKING:
    from pawl.components.models.language_model import LanguageModel


def trainer_settings(recipe: Recipe, role: Role = "policy") -> TrainerSettings:
    train, critic = recipe.train, recipe.critic
    optimizers = {role: critic.optimizer if critic and role == "critic" else train.optimizer}
    if critic and critic.kind == "head":
        optimizers["critic"] = critic.optimizer
    bias_rate = recipe.model.router_bias_update_rate if role == "policy" else 0.0
    return TrainerSettings(optimizers, train.max_grad_norm, train.activation_checkpointing, bias_rate)


def needs_process_group(backend: BackendSettings, ranks: int) -> bool:
    return ranks > 1 or backend.type == "megatron" or backend.cpu_offload


def build_trainer(
    recipe: Recipe,
    files: ModelFiles,
    device: torch.device,
    role: Role = "policy",
    to_train: bool = True,
    image_inputs: ImageInputs | None = None,
) -> Trainer:
    """Build the recipe's trainer, which joins the default process group if there is one.

    Without `to_train`, the trainer only scores, and is a plain torch model whatever the recipe's back end.
    """
    from pawl.components.trainers.torch_building import ModelSpec, build_torch_trainer

    backend, settings = recipe.train.backend, trainer_settings(recipe, role)
    if not to_train:  # A back end or a named optimiser may not be installed where a model is only scored.
        backend, settings = TorchSettings(), TrainerSettings(dict.fromkeys(settings.optimizers, OptimizerSettings()))
    with_reference = to_train and role == "policy" and "reference" in build_algorithm(recipe).models
    kind, dtype = model_kind(recipe, role, files), choose_dtype(recipe.model.precision, device)
    if backend.type == "megatron":
        from pawl.components.trainers.megatron.building import build_megatron_trainer

        return build_megatron_trainer(kind, files, recipe.model, backend, device, settings, dtype, with_reference)
    model_spec = ModelSpec(kind, files, recipe.model, backend, device, dtype, image_inputs)
    is_sharded = to_train and dist.is_initialized()
    return build_torch_trainer(model_spec, settings, with_reference, is_sharded)


def model_kind(recipe: Recipe, role: Role, files: ModelFiles) -> type["LanguageModel"]:
    from pawl.components.models.score_model import ScoreModel

    return ScoreModel if role == "critic" or recipe.algorithm.spec.model_head == "score" else policy_class(files)


def build_engine_on(trainer: Trainer, recipe: Recipe, decode: Decode) -> Engine:
    """Build the engine that the trainer's back end offers, which samples from the trainer's weights with no copy.

    Call it on all ranks together, and only if `can_share_weights` holds.
    """
    settings = recipe.rollout.engine
    if recipe.train.backend.type == "megatron":
        from pawl.components.trainers.megatron.sampling import build_megatron_engine

        return build_megatron_engine(trainer, decode, settings)
    from pawl.components.engines.native.builtin import SharedWeightsEngine
    from pawl.components.trainers.torch_trainer import TorchTrainer

    assert isinstance(trainer, TorchTrainer)
    return SharedWeightsEngine(trainer.model, decode, settings.max_sequences, settings.speculation)


def build_engine(
    recipe: Recipe,
    model: ModelInfo,
    device: torch.device,
    decode: Decode,
    awaits_weights: bool = False,
    gpus: Sequence[str] = (),
    image_inputs: ImageInputs | None = None,
) -> Engine:
    """Build the recipe's inference engine, with its own copy of the weights. `EngineContext` explains the arguments."""
    if image_inputs:
        require_image_support(recipe)
    context = EngineContext(model.files, model.max_length, device, decode, awaits_weights, gpus, image_inputs)
    spec = engine_spec(recipe)
    if spec.shares_weights_with or not recipe.model.lora:  # Such an engine holds the adapters as a trainer does.
        return spec.build(recipe, context)
    from pawl.components.engines.adapted import build_adapted_engine

    return build_adapted_engine(recipe, context)
