"""Building the trainer and the engine that a recipe names. Each is imported only in the process that runs it."""

from collections.abc import Callable

import torch

from pawl.components.algorithm import build_algorithm
from pawl.components.engines.base import Engine
from pawl.components.models.files import ModelFiles
from pawl.components.models.hardware import choose_dtype
from pawl.components.recipe.schema import Recipe
from pawl.components.trainers.base import Trainer


def build_trainer(recipe: Recipe, files: ModelFiles, device: torch.device) -> Trainer:
    from pawl.components.models.language_model import LanguageModel
    from pawl.components.trainers.torch_trainer import TorchTrainer

    policy = LanguageModel.load(files.local_folder(), torch.float32, device, recipe.model.trust_remote_code)
    needs_reference = "reference" in build_algorithm(recipe).models
    return TorchTrainer(policy, recipe.train, choose_dtype(recipe.model.precision, device), needs_reference)


def build_engine(recipe: Recipe, files: ModelFiles, device: torch.device, decode: Callable[[list[int]], str]) -> Engine:
    from pawl.components.engines.builtin import BuiltinEngine
    from pawl.components.models.language_model import LanguageModel

    dtype = choose_dtype(recipe.model.precision, device)
    model = LanguageModel.load(files.local_folder(), dtype, device, recipe.model.trust_remote_code)
    return BuiltinEngine(model, decode, recipe.rollout.engine.max_sequences)
