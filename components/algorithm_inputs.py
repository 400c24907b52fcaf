"""What an algorithm needs besides the model and the data, opened and checked before any resource is taken."""

from dataclasses import dataclass, replace
from typing import Any

from pawl.components.dry_build import changes_the_model, dry_build
from pawl.components.errors import InputError
from pawl.components.models.files import ModelFiles, ModelInfo, inspect_model
from pawl.components.recipe.algorithm_rules import optimisers, own_functions
from pawl.components.recipe.schema import Recipe
from pawl.components.records import Role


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
    for role, files in learners(model.files, critic).items():
        if changes_the_model(recipe, role):
            dry_build(recipe, files, role)
    return AlgorithmInputs(critic, own_code)


def learners(policy: ModelFiles, critic: ModelFiles | None) -> dict[Role, ModelFiles]:
    """What each pool that trains starts from."""
    return {"policy": policy, "critic": critic} if critic else {"policy": policy}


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
