"""Describing a run's inputs and reward as a `Lineage`, and finding how two lineages or two rewards differ."""

import platform
from collections.abc import Container, Sequence
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from pawl.components.config.data import EnvironmentSettings
from pawl.components.config.derived import environments, single_rewards
from pawl.components.config.schema import Recipe
from pawl.components.config.section import FREE, IF_ABSENT, NEXT_STEP, Resume, hashed_mapping
from pawl.components.core.files import digest_of
from pawl.components.core.shipped_versions import MATHS_VERSION
from pawl.components.data.dataset import Dataset
from pawl.components.models.adapter_files import adapter_digest, find_adapter
from pawl.components.models.files import model_digest
from pawl.components.recipe.keys import walk
from pawl.components.recipe.resume_rules import fixed_keys_of, fixed_settings, resume_rule
from pawl.components.rewards.identity import reward_name
from pawl.components.runs.inputs import Inputs
from pawl.components.runs.source_runs import source_runs
from pawl.components.storage.formats import encode_reward
from pawl.components.storage.run_records import Lineage, RewardVersion, TeacherOrigin

_PACKAGES = ("pawl-rl", "torch", "transformers", "peft", "math-verify", "numpy", "prefect", "ray", "mlflow", "dvc")
_REPLY_LIMITS = ("max_tokens", "max_completion_tokens")


def describe_lineage(inputs: Inputs) -> Lineage:
    """Return the lineage of a run that starts from these inputs. It has no id and no history."""
    recipe, datasets = inputs.recipe, {"train": inputs.train, "validation": inputs.validation}
    teachers = zip(recipe.teachers, inputs.algorithm.teachers, strict=True)
    return Lineage(
        hashes=_input_hashes(inputs),
        settings=fixed_settings(recipe) | {"environment.on_error": recipe.environment.on_error},
        model_commit=inputs.model.files.commit,
        teachers=tuple(TeacherOrigin(x.name, info.model.files.commit, x.projection) for x, info in teachers),
        source_runs=source_runs(recipe, inputs.pins),
        validation_data=_digest_with_images(inputs.validation) if inputs.validation else None,
        data_sources={role: dataset.origins() for role, dataset in datasets.items() if dataset},
        rewards=(describe_reward(inputs),),
        pins=inputs.pins,
        versions={"python": platform.python_version(), **{name: _version(name) for name in _PACKAGES}},
    )


def _input_hashes(inputs: Inputs) -> dict[str, str]:
    model, critic = inputs.model.files, inputs.algorithm.critic
    hashes: dict[str, str | None] = {"model": model_digest(model.folder)}
    lora = inputs.recipe.model.lora
    hashes["starting adapter"] = adapter_digest(find_adapter(lora.adapter)) if lora and lora.adapter else None
    hashes["critic model"] = model_digest(critic.folder) if critic and critic != model else None
    hashes |= inputs.algorithm.custom_code
    for index, x in enumerate(inputs.algorithm.teachers):
        hashes |= {f"teacher {index}": x.digest, f"tokenizer of teacher {index}": x.reading}
        hashes[f"projection matrix of teacher {index}"] = x.matrix_digest
    hashes |= {"tokenizer": inputs.model.tokenizer_digest, "training data": inputs.train.digest()}
    hashes["image processor"] = inputs.image_inputs.format.digest if inputs.image_inputs else None
    hashes["set of training images"] = inputs.train.images_digest()
    return {name: digest for name, digest in hashes.items() if digest}


def _digest_with_images(dataset: Dataset) -> str:
    images = dataset.images_digest()
    return digest_of(dataset.digest(), images) if images else dataset.digest()


def differences(stored: Lineage, current: Lineage, ignored: Container[Resume] = (FREE,)) -> list[str]:
    """Describe how the inputs and settings of two lineages differ, apart from the reward's code."""
    # A lineage leaves out the newer keys while they have their `if_absent` value.
    absent = {key: hashed_mapping(x.metadata[IF_ABSENT]) for key, x in walk() if IF_ABSENT in x.metadata}
    before, after = absent | stored.settings, absent | current.settings
    keys = [key for key in changed_keys(before, after) if resume_rule(key, after) not in ignored]
    found = [f"the {name} differs" for name in changed_keys(stored.hashes, current.hashes)]
    return found + [f"{key} was {before.get(key)!r} and is now {after.get(key)!r}" for key in keys]


def obstacles(stored: Lineage, current: Lineage) -> list[str]:
    """Describe the differences that keep the current inputs from continuing the stored run."""
    return differences(stored, current, (FREE, NEXT_STEP))


def changed_keys(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    return [key for key in before | after if before.get(key) != after.get(key)]


def fingerprint(inputs: Inputs) -> str:
    """Return the `{hash}` of a run directory's name: a hash of all that decides the final weights, but no path."""
    recipe, reward = inputs.recipe, replace(describe_reward(inputs), maths_version=None)
    if not any(source.environment for source in recipe.data.sources().values()):
        reward = replace(reward, settings=None)  # The fixed settings already hold the recipe's only environment.
    layout: tuple[object, ...] = recipe.train, recipe.resources, recipe.rollout.engine
    if recipe.train.early_stopping:  # The validations then decide at which step the run ends.
        layout += (held_out_digest(inputs),)
    return digest_of(_input_hashes(inputs), fixed_settings(recipe), [encode_reward(reward)], layout)[:12]


def held_out_digest(inputs: Inputs) -> str:
    """Return a hash of the held-out rows and of the settings with which they are scored."""
    return digest_of(inputs.validation and _digest_with_images(inputs.validation), inputs.recipe.validation)


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def describe_reward(inputs: Inputs) -> RewardVersion:
    """Describe the recipe's reward. An episode's code counts as reward code, and so can be fixed in mid-run too."""
    code = digest_of(inputs.reward_code, inputs.episode_code) if inputs.episode_code else inputs.reward_code
    settings = reward_settings(inputs.recipe)
    is_maths = inputs.recipe.on_policy and any(x.type == "math" for x in single_rewards(inputs.recipe))
    maths_version = MATHS_VERSION if is_maths else None
    name = reward_name(inputs.recipe) if inputs.recipe.on_policy else None
    return RewardVersion(1, name, code, settings, maths_version)


def reward_settings(recipe: Recipe) -> list[dict[str, Any]]:
    """Return the settings that decide the grades, once for each distinct way of grading, without any file's path."""
    ways = [_grading_settings(settings) for settings in environments(recipe).values()] if recipe.on_policy else []
    return [way for index, way in enumerate(ways) if way not in ways[:index]]


def _grading_settings(settings: EnvironmentSettings) -> dict[str, Any]:
    way = fixed_keys_of(settings)
    del way["on_error"]
    if "request" in way:  # The length limit decides whether a judge gives a verdict, but not which verdict.
        way["request"] = {name: value for name, value in way["request"].items() if name not in _REPLY_LIMITS}
    return way | {"tools": [tool.rpartition(":")[2] for tool in getattr(settings, "tools", ())]}


def reward_changes(before: RewardVersion, after: RewardVersion) -> list[str]:
    """Describe how two rewards differ. The list is empty if they are the same."""
    if before.function != after.function:
        return [f"it was {before.function} and is now {after.function}"]
    changes = ["its code or model has changed"] if before.sha256 != after.sha256 else []
    if before.settings is None or after.settings is None:
        return changes
    if len(before.settings) != len(after.settings):
        return [*changes, "the datasets are graded in other ways"]
    for old, new in zip(before.settings, after.settings, strict=True):
        changes += [f"environment.{x} was {old.get(x)!r} and is now {new.get(x)!r}" for x in changed_keys(old, new)]
    return changes


def grading_changes(before: RewardVersion, after: RewardVersion) -> list[str]:
    """Return `reward_changes`, or else report an upgrade of Pawl's maths reward, which is never a reason to refuse."""
    upgrade = ["Pawl's maths reward has been corrected"] if before.maths_version != after.maths_version else []
    return reward_changes(before, after) or upgrade


def extend_history(history: Sequence[RewardVersion], new: RewardVersion, next_step: int) -> tuple[RewardVersion, ...]:
    """Return the rewards of the steps before `next_step`, followed by `new` if it differs from the last of them."""
    trained = tuple(reward for reward in history if reward.from_step < next_step)
    is_unchanged = trained and not grading_changes(trained[-1], new)
    return trained if is_unchanged else (*trained, replace(new, from_step=next_step))
