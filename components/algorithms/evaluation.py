"""The algorithm under which `pawl evaluate` scores a recipe's held-out rows."""

from dataclasses import replace

from pawl.components.algorithms.grpo import GrpoSettings
from pawl.components.algorithms.sft import SftSettings
from pawl.components.config.algorithms import OfflineTeacherSettings
from pawl.components.config.derived import has_rewards
from pawl.components.config.schema import Recipe


def without_unneeded_teachers(recipe: Recipe) -> Recipe:
    """Return the recipe with an algorithm that has no teachers, unless its held-out metric needs them."""
    if isinstance(recipe.algorithm, OfflineTeacherSettings):  # The held-out metric is the plain cross-entropy.
        return replace(recipe, algorithm=SftSettings(turns=recipe.algorithm.turns))
    if recipe.teachers and has_rewards(recipe, "validation"):
        return replace(recipe, algorithm=GrpoSettings())
    return recipe
