"""A build of the recipe's model without weights, which finds what cannot work before any resource is taken."""

from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from pawl.components.config.parallelism import TorchSettings
from pawl.components.config.schema import Recipe
from pawl.components.errors import InputError
from pawl.components.models.files import ModelFiles
from pawl.components.records import Role
from pawl.components.trainers.megatron.support import require_plain_adapter, require_support

if TYPE_CHECKING:
    from pawl.components.models.language_model import LanguageModel
    from pawl.components.trainers.torch_building import ModelSpec


def changes_the_model(recipe: Recipe, role: Role) -> bool:
    """Return whether the recipe alters the stock model. If not, the driver needs no dry build and no torch."""
    scores = role == "critic" or recipe.algorithm.spec.model_head == "score"
    is_parallel = replace(recipe.train.backend, workers=None) != TorchSettings()
    model = recipe.model
    freezes = model.freeze_router or model.vision
    recomputes = recipe.train.activation_checkpointing
    return bool(scores or is_parallel or model.lora or freezes or recomputes or _router_keys(recipe))


def dry_build(recipe: Recipe, files: ModelFiles, role: Role) -> "LanguageModel":
    """Build the whole model on the meta device, with its adapters, and with its frozen weights marked."""
    import torch
    from transformers import AutoConfig

    from pawl.components.models.recompute import recomputing_layers
    from pawl.components.models.score_model import ScoreModel
    from pawl.components.runs.backends import model_kind
    from pawl.components.trainers.torch_building import ModelSpec, prepare

    backend, kind = recipe.train.backend, model_kind(recipe, role, files)
    config = AutoConfig.from_pretrained(files.local_folder(), trust_remote_code=recipe.model.trust_remote_code)
    if backend.type == "megatron":
        require_support(recipe, backend, config)
        backend = TorchSettings()
    model_spec = ModelSpec(kind, files, recipe.model, backend, torch.device("cpu"))
    model = _blank_with_score_head(recipe, model_spec, config) if kind is ScoreModel else model_spec.blank()
    if recipe.train.activation_checkpointing:
        with recomputing_layers(model.module):
            pass
    _, adapter = prepare(model, model_spec)
    if recipe.train.backend.type == "megatron":
        require_plain_adapter(adapter)
    if role == "policy":
        _require_routers(recipe, model)
    return model


def _router_keys(recipe: Recipe) -> list[str]:
    names = "router_replay", "load_balancing_coef", "router_bias_update_rate"
    return [f"model.{name}" for name in names if getattr(recipe.model, name)]


def _require_routers(recipe: Recipe, model: "LanguageModel") -> None:
    from pawl.components.models.routers import find_routers

    if keys := _router_keys(recipe):
        routers = find_routers(model.module, keys[0])
        if recipe.model.router_bias_update_rate and routers[0].bias is None:
            message = f"the routers of {model.module.config.model_type} have no bias that steers their choice"
            raise InputError(message, key="model.router_bias_update_rate", hint="Use model.load_balancing_coef.")


def _blank_with_score_head(recipe: Recipe, model_spec: "ModelSpec", config: Any) -> "LanguageModel":
    if config.num_labels != 1 and "SequenceClassification" in str(config.architectures):
        raise InputError(f"{model_spec.files.name} is a classifier with {config.num_labels} labels, not one score.")
    with suppress(ValueError):
        if hasattr((model := model_spec.blank()).module, "score"):
            return model
    advice = "Use algorithm.critic.kind=head." if recipe.critic else "Choose another model."
    raise InputError(f"transformers has no {config.model_type} model with a score head", hint=advice)
