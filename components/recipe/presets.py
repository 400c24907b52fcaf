"""The defaults that differ by `algorithm.type`. Whatever a recipe states wins over them."""

from typing import Any

from pawl.components.recipe.keys import flatten

_BY_LOSS = {"checkpoint.metric": "validation/loss", "checkpoint.higher_is_better": False}
PRESETS: dict[str, dict[str, Any]] = {
    "gspo": {
        "algorithm.loss.ratio": "sequence",
        "algorithm.loss.average": "sequence",
        "algorithm.loss.clip_low": 3e-4,
        "algorithm.loss.clip_high": 4e-4,
    },
    "dapo": {
        "algorithm.advantage.baseline": "mean",
        "algorithm.loss.clip_high": 0.28,
        "algorithm.loss.dual_clip": 10.0,
        "algorithm.dynamic_sampling.max_rounds": 10,
    },
    "cispo": {"algorithm.loss.objective": "cispo", "algorithm.loss.clip_low": 1.0, "algorithm.loss.clip_high": 4.0},
    "gdpo": {"algorithm.advantage.baseline": "mean", "algorithm.advantage.per_component": True},
    "reinforce_plus_plus": {
        "algorithm.advantage.baseline": "mean",
        "algorithm.advantage.scale": "none",
        "algorithm.advantage.whiten": True,
    },
    "rloo": {
        "algorithm.advantage.scale": "none",
        "algorithm.loss.average": "fixed",
        "algorithm.kl.applied_to": "reward",
        "algorithm.kl.estimator": "k1",
    },
    "dr_grpo": {
        "algorithm.advantage.baseline": "mean",
        "algorithm.advantage.scale": "none",
        "algorithm.loss.average": "fixed",
    },
    "ppo": {"algorithm.critic.optimizer.lr": 1e-5, "algorithm.kl.applied_to": "reward", "algorithm.kl.estimator": "k1"},
    "sft": {"train.batch_size": 32, "train.optimizer.lr": 1e-5, **_BY_LOSS},
    "dpo": {"train.batch_size": 32},
    "reward_model": {"train.batch_size": 32, "train.optimizer.lr": 1e-5},
}


def preset_of(raw: dict[str, Any]) -> dict[str, Any]:
    algorithm = raw.get("algorithm")
    return PRESETS.get(str(algorithm.get("type")), {}) if isinstance(algorithm, dict) else {}


def apply_preset(raw: dict[str, Any]) -> None:
    for dotted, value in preset_of(raw).items():
        *parents, last = dotted.split(".")
        section: Any = raw
        for parent in parents:
            if section is raw and raw.get(parent) is None:  # A heading with nothing under it.
                raw[parent] = {}
            section = section.setdefault(parent, {}) if isinstance(section, dict) else None
        if isinstance(section, dict):
            section.setdefault(last, value)


def changed_keys(settings: dict[str, Any], usual: dict[str, Any]) -> list[str]:
    """The dotted keys of one resolved mapping that differ in another."""
    flat = flatten(usual)
    return [dotted for dotted, value in flatten(settings).items() if dotted not in flat or flat[dotted] != value]
