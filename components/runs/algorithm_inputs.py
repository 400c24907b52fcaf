"""The critic, teachers and custom code of an algorithm, opened and checked before any resource is taken."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pawl.components.config.derived import custom_functions, optimisers
from pawl.components.config.schema import Recipe
from pawl.components.distillation.cache import teacher_cache_folder
from pawl.components.distillation.inputs import TeacherInfo, open_teachers
from pawl.components.errors import InputError
from pawl.components.models.files import ModelFiles, ModelInfo, inspect_model
from pawl.components.records import Role
from pawl.components.runs.dry_build import changes_the_model, dry_build


@dataclass(frozen=True)
class AlgorithmInputs:
    critic: ModelFiles | None  # The initial weights of a critic that is a separate model.
    custom_code: dict[str, str]  # Hashes of the user's estimator and loss.
    teachers: tuple[TeacherInfo, ...] = ()
    teacher_cache: Path | None = None

    @property
    def teacher_hosts(self) -> list[int]:
        """The indices of the teachers that get a pool. Teachers with the same checkpoint use the first one's."""
        return sorted({teacher.host for teacher in self.teachers})


def open_algorithm_inputs(recipe: Recipe, model: ModelInfo, tokenizer: Any, loads_code: bool = True) -> AlgorithmInputs:
    """Open and check the algorithm's inputs. This imports torch only for the recipes that need it."""
    critic, custom_code = _critic_files(recipe, model, tokenizer), {}
    if loads_code and custom_functions(recipe):
        from pawl.components.losses.custom import load_custom_functions

        custom_code = load_custom_functions(recipe)
    for prefix, optimizer, _ in optimisers(recipe):
        if optimizer.name != "adamw":
            from pawl.components.trainers.optimizer import check_optimizer

            check_optimizer(optimizer, f"{prefix}optimizer")
    for role, files in learners(model.files, critic).items():
        if changes_the_model(recipe, role):
            dry_build(recipe, files, role)
    cache = teacher_cache_folder(recipe)
    return AlgorithmInputs(critic, custom_code, open_teachers(recipe, model, tokenizer), cache)


def learners(policy: ModelFiles, critic: ModelFiles | None) -> dict[Role, ModelFiles]:
    """Return the initial model files of each role that has a pool of trainers."""
    return {"policy": policy, "critic": critic} if critic else {"policy": policy}


def _critic_files(recipe: Recipe, model: ModelInfo, tokenizer: Any) -> ModelFiles | None:
    if recipe.critic is None or recipe.critic.kind == "head":
        return None
    if recipe.critic.model is None:
        return model.files
    key = "algorithm.critic.model"
    settings = replace(
        recipe.model, name=recipe.critic.model, revision=None, tokenizer=None, max_length=None, config_overrides={}
    )
    try:
        critic, critic_tokenizer = inspect_model(settings)
    except InputError as error:
        problem = error.message if error.key in (None, "model.name") else f"{error.key}: {error.message}"
        raise InputError(problem, key=key, hint=error.hint) from None
    if critic_tokenizer.get_vocab() != tokenizer.get_vocab():
        raise InputError("the critic reads the policy's token ids, so it needs the same vocabulary", key=key)
    if critic.max_length < model.max_length:
        raise InputError(f"{key} has a context of {critic.max_length} tokens: lower model.max_length")
    return critic.files
