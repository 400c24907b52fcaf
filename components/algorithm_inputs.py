"""What an algorithm needs besides the model and the data, opened and checked before any resource is taken."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pawl.components.distillation.inputs import TeacherInfo, open_teachers
from pawl.components.dry_build import changes_the_model, dry_build
from pawl.components.errors import InputError
from pawl.components.home import pawl_home
from pawl.components.models.files import ModelFiles, ModelInfo, inspect_model
from pawl.components.recipe.algorithm_rules import optimisers, own_functions
from pawl.components.recipe.algorithms import TaughtOfflineSettings
from pawl.components.recipe.schema import Recipe
from pawl.components.records import Role


@dataclass(frozen=True)
class AlgorithmInputs:
    critic: ModelFiles | None  # What a critic of its own starts from.
    own_code: dict[str, str]  # Hashes of the user's estimator and loss.
    teachers: tuple[TeacherInfo, ...] = ()
    teacher_cache: Path | None = None

    @property
    def teacher_hosts(self) -> list[int]:
        """The teachers that have a pool: the first with each checkpoint."""
        return sorted({teacher.host for teacher in self.teachers})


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
    algorithm, cache = recipe.algorithm, None
    if isinstance(algorithm, TaughtOfflineSettings) and algorithm.cache_gb:
        cache = Path(algorithm.cache).expanduser().absolute() if algorithm.cache else pawl_home() / "teachers"
        if cache.exists() and not cache.is_dir():
            raise InputError(f"algorithm.cache: {cache} is not a folder")
    return AlgorithmInputs(critic, own_code, open_teachers(recipe, model, tokenizer), cache)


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
