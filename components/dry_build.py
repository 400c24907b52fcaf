"""Building a recipe's model without weights, so that what cannot work shows before any resource is taken."""

from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from pawl.components.errors import InputError
from pawl.components.models.files import ModelFiles
from pawl.components.recipe.parallelism import TorchSettings
from pawl.components.recipe.schema import Recipe
from pawl.components.records import Role
from pawl.components.trainers.megatron.support import require_support

if TYPE_CHECKING:
    from pawl.components.models.language_model import LanguageModel
    from pawl.components.trainers.torch_building import Blueprint


def changes_the_model(recipe: Recipe, role: Role) -> bool:
    """If not, any model will do, and the driver is spared importing torch."""
    scores = role == "critic" or recipe.algorithm.type == "reward_model"
    is_divided = replace(recipe.train.backend, workers=None) != TorchSettings()
    model = recipe.model
    freezes = model.freeze_router or model.vision
    return bool(scores or is_divided or model.lora or freezes or recipe.train.activation_checkpointing)


def dry_build(recipe: Recipe, files: ModelFiles, role: Role) -> "LanguageModel":
    """The whole model on the meta device, with its adapters, and with what is frozen marked so."""
    import torch
    from transformers import AutoConfig

    from pawl.components.backends import model_kind
    from pawl.components.models.recompute import recomputing_layers
    from pawl.components.models.score_model import ScoreModel
    from pawl.components.trainers.torch_building import Blueprint, prepare

    backend, kind = recipe.train.backend, model_kind(recipe, role, files)
    config = AutoConfig.from_pretrained(files.folder, trust_remote_code=recipe.model.trust_remote_code)
    if backend.type == "megatron":
        require_support(recipe, backend, config)
        backend = TorchSettings()
    blueprint = Blueprint(kind, files, recipe.model, backend, torch.device("cpu"))
    model = _blank_with_score_head(recipe, blueprint, config) if kind is ScoreModel else blueprint.blank()
    if recipe.train.activation_checkpointing:
        with recomputing_layers(model.module):
            pass
    prepare(model, blueprint)
    return model


def _blank_with_score_head(recipe: Recipe, blueprint: "Blueprint", config: Any) -> "LanguageModel":
    if config.num_labels != 1 and "SequenceClassification" in str(config.architectures):
        name = blueprint.files.name
        raise InputError(f"{name} is a classifier with {config.num_labels} labels, and a score has one.")
    with suppress(ValueError):
        if hasattr((model := blueprint.blank()).module, "score"):
            return model
    advice = "Use algorithm.critic.kind=head." if recipe.critic else "Choose another model."
    raise InputError(f"transformers has no {config.model_type} model with a score head. {advice}")
