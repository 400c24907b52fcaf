"""`lineage.json`: what a run was made from, and so what may differ when it is continued."""

import platform
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from pawl.components.inputs import Inputs
from pawl.components.models.files import model_digest
from pawl.components.recipe.keys import as_mapping, flatten

_PACKAGES = ("pawl-rl", "torch", "transformers", "math-verify", "numpy", "prefect", "ray", "mlflow")
# Settings that leave the meaning of the trained steps as it is, and names whose content is hashed instead.
_MAY_CHANGE = (
    *("train.steps", "train.epochs", "train.microbatch_tokens", "train.logprob_tokens", "train.backend."),
    *("rollout.engine.", "environment.function", "environment.timeout", "environment.workers"),
    *("validation.", "checkpoint.", "resources.", "logging.", "data.train.", "data.validation.", "data.validation"),
    *("model.name", "model.revision", "model.tokenizer", "model.chat_template", "model.trust_remote_code"),
)


def describe_lineage(inputs: Inputs) -> dict[str, Any]:
    settings = flatten(as_mapping(inputs.recipe))
    sections = tuple(name for name in _MAY_CHANGE if name.endswith("."))
    return {
        "hashes": {
            "model": model_digest(inputs.model.files.folder),
            "tokenizer": inputs.model.tokenizer_digest,
            "training data": inputs.train.table.digest(),
        },
        "settings": {k: v for k, v in settings.items() if k not in _MAY_CHANGE and not k.startswith(sections)},
        "model_commit": inputs.model.files.commit,
        "validation_data": inputs.validation.table.digest() if inputs.validation else None,
        "reward_code": [{"from_step": 1, "sha256": inputs.reward_code}],
        "versions": {"python": platform.python_version(), **{name: _version(name) for name in _PACKAGES}},
    }


def differences(stored: dict[str, Any], current: dict[str, Any]) -> list[str]:
    """Why the current inputs cannot continue the stored run."""
    found = [f"the {name} differs" for name, value in stored["hashes"].items() if current["hashes"][name] != value]
    before, after = stored["settings"], current["settings"]
    changed = [key for key in before | after if before.get(key) != after.get(key)]
    return found + [f"{key} was {before.get(key)!r} and is now {after.get(key)!r}" for key in changed]


def continued(stored: dict[str, Any], current: dict[str, Any], first_untrained_step: int) -> dict[str, Any]:
    """The stored lineage, with a note of the step from which changed reward code applies."""
    history = [item for item in stored["reward_code"] if item["from_step"] < first_untrained_step]
    code = current["reward_code"][0]["sha256"]
    if history[-1]["sha256"] != code:
        history.append({"from_step": first_untrained_step, "sha256": code})
    return stored | {"reward_code": history, "validation_data": current["validation_data"]}


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None
