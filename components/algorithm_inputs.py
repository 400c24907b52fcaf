"""What an algorithm needs besides the model and the data, opened and checked before any resource is taken."""

from dataclasses import dataclass, replace
from typing import Any

from pawl.components.errors import InputError
from pawl.components.models.files import ModelFiles, ModelInfo, inspect_model
from pawl.components.recipe.algorithm_rules import optimisers, own_functions
from pawl.components.recipe.schema import Recipe


@dataclass(frozen=True)
class AlgorithmInputs:
    critic: ModelFiles | None  # What a critic of its own starts from.
    own_code: dict[str, str]  # Hashes of the user's estimator and loss.


def open_algorithm_inputs(recipe: Recipe, model: ModelInfo, tokenizer: Any) -> AlgorithmInputs:
    """torch is imported only for the recipes that need it here."""
    critic, own_code = _critic_files(recipe, model, tokenizer), {}
    if own_functions(recipe):
        from pawl.components.own_maths import load_own_maths

        own_code = load_own_maths(recipe)
    for prefix, optimizer, _ in optimisers(recipe):
        if optimizer.name != "adamw":
            from pawl.components.trainers.optimizer import check_optimizer

            check_optimizer(optimizer, f"{prefix}optimizer")
    _try_building(recipe, model.files, scores=recipe.algorithm.type == "reward_model")
    if critic:
        _try_building(recipe, critic, scores=True)
    return AlgorithmInputs(critic, own_code)


def _critic_files(recipe: Recipe, model: ModelInfo, tokenizer: Any) -> ModelFiles | None:
    if recipe.critic is None or recipe.critic.kind == "head":
        return None
    if recipe.critic.model is None:
        return model.files
    settings = replace(recipe.model, name=recipe.critic.model, revision=None, tokenizer=None, max_length=None)
    try:
        critic, its_tokenizer = inspect_model(settings)
    except InputError as error:
        raise InputError(f"algorithm.critic.model: {str(error).removeprefix('model.name: ')}") from None
    if its_tokenizer.get_vocab() != tokenizer.get_vocab():
        raise InputError("algorithm.critic.model: it reads the policy's token ids, so it needs the same vocabulary")
    if critic.max_length < model.max_length:
        raise InputError(f"algorithm.critic.model has a context of {critic.max_length} tokens: lower model.max_length")
    return critic.files


def _try_building(recipe: Recipe, files: ModelFiles, scores: bool) -> None:
    """Without weights, so that it takes no memory."""
    if not (scores or recipe.model.lora or recipe.train.activation_checkpointing):
        return
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

    from pawl.components.models.recompute import recomputing_layers

    trust = {"trust_remote_code": recipe.model.trust_remote_code}
    config: Any = AutoConfig.from_pretrained(files.folder, **trust)
    kind: Any = AutoModelForSequenceClassification if scores else AutoModelForCausalLM
    with torch.device("meta"):
        try:
            module = kind.from_config(config, **trust)
        except ValueError:
            module = None
        if scores and not hasattr(module, "score"):
            advice = "Use algorithm.critic.kind=head." if recipe.critic else "Choose another model."
            raise InputError(f"transformers has no {config.model_type} model with a score head. {advice}")
        if scores and config.num_labels != 1 and "SequenceClassification" in str(config.architectures):
            raise InputError(f"{files.name} is a classifier with {config.num_labels} labels, and a score has one.")
        if recipe.train.activation_checkpointing:
            with recomputing_layers(module):
                pass
        if recipe.model.lora:
            from pawl.components.models.adapter import Adapter

            Adapter(module, recipe.model.lora, files)
