"""Building the trainer and the engine that a recipe names. Each is imported only in the process that runs it."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from pawl.components.algorithm import build_algorithm
from pawl.components.engines.base import Engine
from pawl.components.images.formats import reads_images
from pawl.components.images.sight import Sight
from pawl.components.models.files import ModelFiles, ModelInfo
from pawl.components.models.hardware import choose_dtype
from pawl.components.recipe.optimisation import OptimizerSettings
from pawl.components.recipe.parallelism import TorchSettings
from pawl.components.recipe.schema import BackendSettings, Recipe
from pawl.components.records import Role
from pawl.components.trainers.base import Trainer, TrainerSettings

if TYPE_CHECKING:
    from pawl.components.models.language_model import LanguageModel


def trainer_settings(recipe: Recipe, role: Role = "policy") -> TrainerSettings:
    train, critic = recipe.train, recipe.critic
    optimizers = {role: critic.optimizer if critic and role == "critic" else train.optimizer}
    if critic and critic.kind == "head":
        optimizers["critic"] = critic.optimizer
    return TrainerSettings(optimizers, train.max_grad_norm, train.activation_checkpointing)


def needs_process_group(backend: BackendSettings, ranks: int) -> bool:
    return ranks > 1 or backend.type == "megatron" or backend.cpu_offload


def build_trainer(
    recipe: Recipe,
    files: ModelFiles,
    device: torch.device,
    role: Role = "policy",
    to_train: bool = True,
    sight: Sight | None = None,
) -> Trainer:
    """It joins the default process group, if there is one. One that is not `to_train` is a plain torch model."""
    from pawl.components.trainers.torch_building import Blueprint, build_torch_trainer

    backend, settings = recipe.train.backend, trainer_settings(recipe, role)
    if not to_train:  # A back end or a named optimiser may not be installed where a model is only scored.
        backend, settings = TorchSettings(), TrainerSettings(dict.fromkeys(settings.optimizers, OptimizerSettings()))
    with_reference = to_train and role == "policy" and "reference" in build_algorithm(recipe).models
    kind, dtype = model_kind(recipe, role, files), choose_dtype(recipe.model.precision, device)
    if backend.type == "megatron":
        from pawl.components.trainers.megatron.building import build_megatron_trainer

        return build_megatron_trainer(kind, files, recipe.model, backend, device, settings, dtype, with_reference)
    blueprint = Blueprint(kind, files, recipe.model, backend, device, sight)
    is_sharded = to_train and dist.is_initialized()
    return build_torch_trainer(blueprint, settings, dtype, with_reference, is_sharded)


def model_kind(recipe: Recipe, role: Role, files: ModelFiles) -> type["LanguageModel"]:
    from pawl.components.models.score_model import ScoreModel

    return ScoreModel if role == "critic" or recipe.algorithm.type == "reward_model" else policy_kind(files)


def policy_kind(files: ModelFiles) -> type["LanguageModel"]:
    from pawl.components.models.language_model import LanguageModel
    from pawl.components.models.vision_model import VisionLanguageModel

    return VisionLanguageModel if reads_images(files.local_folder()) else LanguageModel


def build_engine(
    recipe: Recipe,
    model: ModelInfo,
    device: torch.device,
    decode: Callable[[list[int]], str],
    awaits_weights: bool = False,
    gpus: Sequence[str] = (),
    sight: Sight | None = None,
) -> Engine:
    """One that holds its own weights. If it `awaits_weights`, it may start without the model's."""
    settings = recipe.rollout.engine
    if settings.is_external:
        from pawl.components.engines.external.building import build_external_engine

        return build_external_engine(
            recipe,
            model.files,
            device,
            decode,
            max_length=model.max_length,
            blank=awaits_weights,
            gpus=gpus,
            threads=torch.get_num_threads(),
            sight=sight,
        )
    from pawl.components.engines.builtin import BuiltinEngine

    dtype = choose_dtype(recipe.model.precision, device)
    loaded = policy_kind(model.files).load(model.files.local_folder(), dtype, device, recipe.model.trust_remote_code)
    loaded.sight = sight
    return BuiltinEngine(loaded, decode, settings.max_sequences, settings.speculation)
