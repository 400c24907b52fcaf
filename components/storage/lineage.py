"""`lineage.json`: what a run was made from, and so what may differ when it is continued."""

import platform
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from pawl.components.data.dataset import Dataset
from pawl.components.inputs import Inputs
from pawl.components.models.files import model_digest
from pawl.components.recipe.keys import as_mapping, flatten
from pawl.components.recipe.schema import Recipe
from pawl.components.storage.files import digest_of

_PACKAGES = ("pawl-rl", "torch", "transformers", "peft", "math-verify", "numpy", "prefect", "ray", "mlflow", "dvc")
# Settings that leave the meaning of the trained steps as it is, and names whose content is hashed instead.
_MAY_CHANGE = (
    *("train.steps", "train.epochs", "train.microbatch_tokens", "train.logprob_tokens", "train.backend."),
    *("train.packing", "train.activation_checkpointing", "algorithm.critic.workers"),
    *("algorithm.critic.model", "algorithm.advantage.function", "algorithm.loss.function"),
    *("algorithm.teachers", "algorithm.teachers.", "algorithm.cache", "algorithm.cache_gb"),
    *("rollout.engine.", "environment.function", "environment.timeout", "environment.workers"),
    *("validation.", "checkpoint.", "resources.", "logging.", "health.", "data.train.", "data.validation."),
    *("data.train", "data.validation", "environment.model", "environment.revision"),
    *("environment.microbatch_tokens", "environment.trust_remote_code"),
    *("environment.episode", "environment.agents.", "environment.tools", "rollout.endpoint", "rollout.endpoint."),
    *("rollout.episodes.timeout", "rollout.episodes.retries", "rollout.episodes.concurrency"),
    *("model.name", "model.revision", "model.tokenizer", "model.chat_template", "model.trust_remote_code"),
)
_OF_A_TEACHER = ("precision", "datasets", "agents", "weight", "method")


def fixed_settings(recipe: Recipe) -> dict[str, Any]:
    """The settings that decide the maths, by dotted key."""
    sections = tuple(name for name in _MAY_CHANGE if name.endswith("."))
    settings = flatten(as_mapping(recipe))
    fixed = {key: value for key, value in settings.items() if key not in _MAY_CHANGE and not key.startswith(sections)}
    for index, teacher in enumerate(map(as_mapping, recipe.teachers)):
        fixed |= {f"algorithm.teachers.{index}.{name}": teacher[name] for name in _OF_A_TEACHER}
    return fixed


def describe_lineage(inputs: Inputs) -> dict[str, Any]:
    datasets = {"train": inputs.train, "validation": inputs.validation}
    model, critic = inputs.model.files, inputs.algorithm.critic
    return {
        "hashes": {
            "model": model_digest(model.folder),
            **({"critic model": model_digest(critic.folder)} if critic and critic != model else {}),
            **inputs.algorithm.own_code,
            **_teacher_hashes(inputs),
            "tokenizer": inputs.model.tokenizer_digest,
            "training data": inputs.train.digest(),
            **({"image processor": inputs.sight.format.digest} if inputs.sight else {}),
            **({"set of training images": images} if (images := inputs.train.images_digest()) else {}),
        },
        "settings": fixed_settings(inputs.recipe),
        "model_commit": inputs.model.files.commit,
        **({"teachers": teachers} if (teachers := _teacher_origins(inputs)) else {}),
        "validation_data": _with_images(inputs.validation) if inputs.validation else None,
        "data_sources": {role: dataset.origins() for role, dataset in datasets.items() if dataset},
        "reward_code": [{"from_step": 1, "function": inputs.reward_name, "sha256": _reward_code(inputs)}],
        "versions": {"python": platform.python_version(), **{name: _version(name) for name in _PACKAGES}},
    }


def _teacher_hashes(inputs: Inputs) -> dict[str, str]:
    hashes: dict[str, str | None] = {}
    for index, x in enumerate(inputs.algorithm.teachers):
        hashes |= {f"teacher {index}": x.digest, f"tokenizer of teacher {index}": x.reading}
        hashes[f"projection matrix of teacher {index}"] = x.matrix_digest
    return {name: digest for name, digest in hashes.items() if digest}


def _teacher_origins(inputs: Inputs) -> list[dict[str, str | None]]:
    both = zip(inputs.recipe.teachers, inputs.algorithm.teachers, strict=True)
    return [{"name": x.name, "commit": info.model.files.commit, "projection": x.projection} for x, info in both]


def _with_images(dataset: Dataset) -> str:
    images = dataset.images_digest()
    return digest_of(dataset.digest(), images) if images else dataset.digest()


def differences(stored: dict[str, Any], current: dict[str, Any]) -> list[str]:
    """Why the current inputs cannot continue the stored run."""
    before, after = stored["settings"], current["settings"]
    found = [f"the {name} differs" for name in changed(stored["hashes"], current["hashes"])]
    return found + [f"{key} was {before.get(key)!r} and is now {after.get(key)!r}" for key in changed(before, after)]


def changed(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    return [key for key in before | after if before.get(key) != after.get(key)]


def fingerprint(inputs: Inputs) -> str:
    """A short name for all that decides the final weights, wherever the files are."""
    lineage, settings = describe_lineage(inputs), as_mapping(inputs.recipe)
    layout = settings["train"], settings["resources"], settings["rollout"]["engine"]
    return digest_of(lineage["hashes"], lineage["settings"], lineage["reward_code"], layout)[:12]


def reward_at(lineage: dict[str, Any], step: int) -> tuple[str, str | None]:
    """The function that grades this step, and the hash of its code."""
    item = [item for item in lineage["reward_code"] if item["from_step"] <= step][-1]
    return item["function"], item["sha256"]


def reward_history(stored: dict[str, Any], current: dict[str, Any], first_untrained_step: int) -> list[dict[str, Any]]:
    """The stored history, with a note of the step from which changed reward code applies."""
    history = [item for item in stored["reward_code"] if item["from_step"] < first_untrained_step]
    if not history or reward_at(stored, first_untrained_step - 1) != reward_at(current, 1):
        history.append(current["reward_code"][0] | {"from_step": first_untrained_step})
    return history


def continued(stored: dict[str, Any], current: dict[str, Any], first_untrained_step: int) -> dict[str, Any]:
    renewed = {key: current[key] for key in ("validation_data", "data_sources")}
    return stored | renewed | {"reward_code": reward_history(stored, current, first_untrained_step)}


def _reward_code(inputs: Inputs) -> str | None:
    """An episode's code has a part in its reward, and may be mended in the same way."""
    return digest_of(inputs.reward_code, inputs.episode_code) if inputs.episode_code else inputs.reward_code


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None
