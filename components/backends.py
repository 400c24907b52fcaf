"""Building the trainer and the engine that a recipe names. Each is imported only in the process that runs it."""

from collections.abc import Callable

import torch

from pawl.components.algorithm import build_algorithm
from pawl.components.engines.base import Engine
from pawl.components.models.files import ModelFiles
from pawl.components.models.hardware import choose_dtype
from pawl.components.recipe.optimisation import OptimizerSettings
from pawl.components.recipe.schema import Recipe
from pawl.components.records import Role
from pawl.components.trainers.base import Trainer, TrainerSettings


def trainer_settings(recipe: Recipe, role: Role = "policy") -> TrainerSettings:
    train, critic = recipe.train, recipe.critic
    optimizers = {role: critic.optimizer if critic and role == "critic" else train.optimizer}
    if critic and critic.kind == "head":
        optimizers["critic"] = critic.optimizer
    return TrainerSettings(optimizers, train.max_grad_norm, train.activation_checkpointing)


def build_trainer(
    recipe: Recipe, files: ModelFiles, device: torch.device, role: Role = "policy", to_train: bool = True
) -> Trainer:
    from pawl.components.models.language_model import LanguageModel
    from pawl.components.models.score_model import ScoreModel
    from pawl.components.trainers.torch_trainer import TorchTrainer

    kind = ScoreModel if role == "critic" or recipe.algorithm.type == "reward_model" else LanguageModel
    model, adapter = kind.load(files.local_folder(), torch.float32, device, recipe.model.trust_remote_code), None
    if recipe.model.lora:
        from pawl.components.models.adapter import Adapter

        adapter = Adapter(model.module, recipe.model.lora, files)
    reference = to_train and role == "policy" and "reference" in build_algorithm(recipe).models
    dtype = choose_dtype(recipe.model.precision, device)
    settings = trainer_settings(recipe, role)
    if not to_train:  # A named optimiser may not be installed where a model is only scored or exported.
        settings = TrainerSettings(dict.fromkeys(settings.optimizers, OptimizerSettings()))
    return TorchTrainer(model, settings, dtype, reference, adapter)


def build_engine(recipe: Recipe, files: ModelFiles, device: torch.device, decode: Callable[[list[int]], str]) -> Engine:
    from pawl.components.engines.builtin import BuiltinEngine
    from pawl.components.models.language_model import LanguageModel

    dtype = choose_dtype(recipe.model.precision, device)
    model = LanguageModel.load(files.local_folder(), dtype, device, recipe.model.trust_remote_code)
    return BuiltinEngine(model, decode, recipe.rollout.engine.max_sequences)
