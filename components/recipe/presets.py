"""The defaults that differ by `algorithm.type` and by the way of sampling. Whatever a recipe states wins over them."""

from collections.abc import Iterator
from dataclasses import MISSING, fields, is_dataclass
from typing import Any

from pawl.components.recipe.keys import as_mapping
from pawl.components.recipe.schema import Recipe

_BY_LOSS = {"checkpoint.metric": "validation/loss", "checkpoint.higher_is_better": False}
_TAUGHT = {"environment.type": "none", "rollout.samples_per_prompt": 4}
_SUPERVISED = {"train.batch_size": 32, "train.optimizer.lr": 1e-5, **_BY_LOSS}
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
    "sft": _SUPERVISED,
    "dpo": {"train.batch_size": 32},
    "reward_model": {"train.batch_size": 32, "train.optimizer.lr": 1e-5},
    "distillation": _TAUGHT,
    "opd": _TAUGHT,
    "off_policy_distillation": _SUPERVISED | {"algorithm.divergence.direction": "forward"},
    "xtoken": _SUPERVISED | {"algorithm.ce_coef": 1.0},
}


def preset_of(raw: dict[str, Any]) -> dict[str, Any]:
    algorithm = raw.get("algorithm")
    return PRESETS.get(str(algorithm.get("type")), {}) if isinstance(algorithm, dict) else {}


def _implied_by_sampling(raw: dict[str, Any]) -> dict[str, Any]:
    def stated(dotted: str) -> Any:
        value: Any = raw
        for name in dotted.split("."):
            value = value.get(name) if isinstance(value, dict) else None
        return value

    is_asynchronous = bool(stated("rollout.max_age"))
    implied: dict[str, Any] = {"resources.colocate": False} if is_asynchronous else {}
    has_advantages = stated("algorithm.type") != "distillation" or stated("algorithm.reward_coef")
    is_off_policy = is_asynchronous or stated("rollout.engine.fp8") is not None
    if is_off_policy and has_advantages and not stated("algorithm.loss.correction.type"):
        implied |= {"algorithm.loss.correction.type": "tis", "algorithm.loss.correction.high": 2.0}
    return implied


def apply_preset(raw: dict[str, Any]) -> None:
    for dotted, value in (preset_of(raw) | _implied_by_sampling(raw)).items():
        *parents, last = dotted.split(".")
        section: Any = raw
        for parent in parents:
            if section is raw and raw.get(parent) is None:  # A heading with nothing under it.
                raw[parent] = {}
            section = section.setdefault(parent, {}) if isinstance(section, dict) else None
        if isinstance(section, dict):
            section.setdefault(last, value)


def stated_keys(recipe: Recipe) -> list[str]:
    """The dotted keys that are not at their defaults for the recipe's algorithm."""
    preset = PRESETS.get(recipe.algorithm.type, {})

    def visit(section: Any, prefix: str) -> Iterator[str]:
        for field in fields(section):
            dotted, value = prefix + field.name, getattr(section, field.name)
            default = field.default if field.default_factory is MISSING else field.default_factory()
            if is_dataclass(value):
                if default is None and not any(key.startswith(f"{dotted}.") for key in preset):
                    yield dotted
                yield from visit(value, f"{dotted}.")
            elif value != preset.get(dotted, default):
                yield dotted

    return list(visit(recipe, ""))


def without_preset(stored: dict[str, Any], recipe: Recipe) -> dict[str, Any]:
    """`stored` is `recipe` as a mapping. Its algorithm loses the defaults, so that another type can bring its own."""
    stated = stated_keys(recipe)

    def kept(section: dict[str, Any], prefix: str) -> dict[str, Any]:
        result = {}
        for name, value in section.items():
            dotted = prefix + name
            if any(key.startswith(f"{dotted}.") for key in stated):
                result[name] = kept(value, f"{dotted}.")
            elif dotted in stated:
                result[name] = value
        return result

    return stored | {"algorithm": kept(stored["algorithm"], "algorithm.")}


def short_mapping(recipe: Recipe) -> dict[str, Any]:
    """Only what is not a default. It loads as the same recipe."""
    preset = PRESETS.get(recipe.algorithm.type, {}) | _implied_by_sampling(as_mapping(recipe))
    # A class's own default is its tag, which is the recipe's default only for the first of a union.
    tags = {"algorithm.type": "grpo", "environment.type": "math", "train.backend.type": "torch"}
    preset = (
        tags | preset | {f"data.{x}.environment.type": None for x in ("train", "train.#", "validation", "validation.#")}
    )

    def shorten(value: Any, prefix: str) -> Any:
        if isinstance(value, tuple):
            return [shorten(item, f"{prefix}#.") for item in value]
        if not is_dataclass(value):
            return value
        kept = {}
        for field in fields(value):
            dotted, own = prefix + field.name, getattr(value, field.name)
            default = preset.get(dotted, field.default if field.default_factory is MISSING else field.default_factory())
            short = shorten(own, f"{dotted}.")
            if own is None and any(key.startswith(f"{dotted}.") for key in preset):
                default = MISSING  # The preset would switch the section on.
            if bool(short or default is None) if is_dataclass(own) else own != default:
                kept[field.name] = short
        return kept

    return shorten(recipe, "")
