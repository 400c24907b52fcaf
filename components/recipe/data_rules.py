"""What the settings for rows and rewards amount to, and the conflicts among them."""

import re
from collections.abc import Iterator

from pawl.components.recipe.data import DataSource, EnvironmentSettings, Role
from pawl.components.recipe.episodes import PlayedSettings
from pawl.components.recipe.grading import MathSettings, PythonSettings, ScorerSettings, UngradedSettings
from pawl.components.recipe.grading_rules import grading_conflicts
from pawl.components.recipe.image_rules import vision_conflicts
from pawl.components.recipe.keys import is_json
from pawl.components.recipe.schema import Recipe
from pawl.components.user_code import is_reference


def environments(recipe: Recipe) -> dict[str, EnvironmentSettings]:
    """What grades each dataset, by its place in `data`."""
    return {place: source.environment or recipe.environment for place, source in recipe.data.sources().items()}


def is_episodic(environment: EnvironmentSettings) -> bool:
    return isinstance(environment, PlayedSettings) or bool(environment.tools)


def episodic_environments(recipe: Recipe) -> dict[str, EnvironmentSettings]:
    return {place: used for place, used in environments(recipe).items() if recipe.on_policy and is_episodic(used)}


def most_sampled_tokens(recipe: Recipe) -> int:
    """Of one sample, over all its turns."""
    rollout, limits = recipe.rollout, recipe.rollout.episodes
    if not episodic_environments(recipe):
        return rollout.max_new_tokens
    return min(filter(None, [limits.max_tokens, limits.max_turns * rollout.max_new_tokens]))


def has_rewards(recipe: Recipe, *roles: Role) -> bool:
    """Whether any dataset in these roles is graded. Rows that are split off for validation are in `train`."""
    sources = recipe.data.sources(*roles) or recipe.data.sources()
    return bool(recipe.on_policy) and any(
        (x.environment or recipe.environment).type != "none" for x in sources.values()
    )


def ungraded_datasets(recipe: Recipe) -> set[str]:
    return {place for place, used in environments(recipe).items() if used.type == "none"}


def needs_gpu_graders(recipe: Recipe) -> bool:
    return bool(recipe.on_policy) and any(isinstance(used, ScorerSettings) for used in environments(recipe).values())


def learns_from_pairs(recipe: Recipe) -> bool:
    return recipe.algorithm.type in ("dpo", "reward_model")


def data_conflicts(recipe: Recipe) -> Iterator[str]:
    data = recipe.data
    if data.train == () or data.validation == ():
        yield f"data.{'train' if data.train == () else 'validation'} is an empty list"
        return
    if data.validation and data.validation_split:
        yield "data.validation and data.validation_split are alternatives: set one of them to null"
    if data.validation_split and data.validation_split > 1 and data.validation_split % 1:
        yield "data.validation_split must be a share below 1, or a whole number of rows"
    if data.overlong == "truncate" and recipe.on_policy:
        yield "data.overlong truncate is for algorithms that sample nothing; a prompt that is cut asks something else"
    if data.max_prompt_length and not recipe.on_policy:
        yield "data.max_prompt_length is for algorithms that sample; model.max_length limits a whole row"
    yield from _environment_conflicts("environment", recipe.environment)
    yield from _weight_conflicts(recipe)
    yield from vision_conflicts(recipe)

    stated = data.stated("train") | data.stated("validation")
    for name, value in data.row_settings().items():
        heirs = [source for source in stated.values() if name not in source.row_settings()]
        yield from _row_setting_conflicts(recipe, "data", name, value, heirs)
    for place, source in stated.items():
        yield from _source_conflicts(f"data.{place}", source)
        for name, value in source.row_settings().items():
            yield from _row_setting_conflicts(recipe, f"data.{place}", name, value, [source])
        if source.environment is None:
            continue
        yield from _environment_conflicts(f"data.{place}.environment", source.environment)
        if not recipe.on_policy:
            yield f"data.{place}.environment has no effect: {recipe.algorithm.type} grades nothing"
        if source.environment.workers != 1:
            yield f"data.{place}.environment.workers has no effect: environment.workers serve every dataset"
    is_unused = all(source.environment for source in stated.values())
    defaults = [kind(workers=recipe.environment.workers) for kind in (MathSettings, UngradedSettings)]
    if is_unused and recipe.environment not in defaults:
        yield "environment has no effect, except for its workers: every dataset has its own"


def _row_setting_conflicts(
    recipe: Recipe, section: str, name: str, value: str, users: list[DataSource]
) -> Iterator[str]:
    dotted = f"{section}.{name}"
    if not users:
        yield f"{dotted} has no effect: every dataset has its own"
    elif name == "prompt_template" and "{prompt}" not in value:
        yield f"{dotted} must contain {{prompt}}"
    elif name in ("chosen_key", "rejected_key") and not learns_from_pairs(recipe):
        yield f"{dotted} is for dpo and reward_model"
    elif name == "answer_key" and learns_from_pairs(recipe):
        yield f"{dotted} is not for pairs: name their columns with chosen_key and rejected_key"
    elif name == "answer_key" and recipe.on_policy:
        types = {(source.environment or recipe.environment).type for source in users}
        if "math" not in types:
            yield f"{dotted} is for environment.type math; a reward function reads the row itself"


def _weight_conflicts(recipe: Recipe) -> Iterator[str]:
    weighted = [source.weight is not None for source in recipe.data.stated("train").values()]
    if weighted == [True]:
        yield "data.train.weight has no effect on a single dataset"
    elif any(weighted) and not all(weighted):
        yield f"data.train.{weighted.index(False)}.weight is required: give every dataset a weight, or none"
    for place, source in recipe.data.stated("validation").items():
        if source.weight is not None:
            yield f"data.{place}.weight has no effect: each held-out row counts once"


def _environment_conflicts(name: str, environment: EnvironmentSettings) -> Iterator[str]:
    yield from grading_conflicts(name, environment)
    if isinstance(environment, PythonSettings) and not is_reference(environment.function):
        yield f"{name}.function must look like my_rewards.py:score"
    if isinstance(environment, ScorerSettings) and not is_json(environment.chat_template_kwargs):
        yield f"{name}.chat_template_kwargs may hold only JSON values: put quotes around a date"


def _source_conflicts(name: str, source: DataSource) -> Iterator[str]:
    if source.transform is not None and not is_reference(source.transform):
        yield f"{name}.transform must look like my_rows.py:reshape"
    if source.repo is None:
        if source.name is None:
            yield f"{name}.name is required, or else {name}.repo and path"
        elif source.path:
            yield f"{name}.path needs {name}.repo"
    elif source.path is None or source.name or source.subset or source.split:
        yield f"{name}.repo needs {name}.path, and takes no name, subset or split"
    elif re.match(r"https?://[^/]*@|\w+://[^/]*:[^/]*@", source.repo):
        yield f"{name}.repo holds a credential, which would be stored with the run. Use a Git credential helper."
