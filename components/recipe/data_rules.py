"""Conflicts among the settings for rows and rewards."""

import re
from collections.abc import Iterator

from pawl.components.recipe.data import DataSource, PythonSettings
from pawl.components.recipe.schema import Recipe


def data_conflicts(recipe: Recipe) -> Iterator[str]:
    if recipe.data.prompt_template is not None and "{prompt}" not in recipe.data.prompt_template:
        yield "data.prompt_template must contain {prompt}"
    if isinstance(recipe.environment, PythonSettings):
        source, _, name = recipe.environment.function.rpartition(":")
        if not source or not name.isidentifier():
            yield "environment.function must look like my_rewards.py:score"
        if recipe.data.answer_key:
            yield "data.answer_key is for environment.type math; a reward function reads the row itself"
    yield from _source_conflicts("data.train", recipe.data.train)
    if recipe.data.validation:
        yield from _source_conflicts("data.validation", recipe.data.validation)


def _source_conflicts(name: str, source: DataSource) -> Iterator[str]:
    if source.repo is None:
        if source.name is None:
            yield f"{name}.name is required, or else {name}.repo and path"
        elif source.path or source.revision:
            yield f"{name}.path and revision need {name}.repo"
    elif source.path is None or source.name or source.subset or source.split:
        yield f"{name}.repo needs {name}.path, and takes no name, subset or split"
    elif re.match(r"https?://[^/]*@|\w+://[^/]*:[^/]*@", source.repo):
        yield f"{name}.repo holds a credential, which would be stored with the run. Use a Git credential helper."
