"""Applying the defaults that depend on `algorithm.type` and on the way of sampling. A recipe's values override them."""

from collections.abc import Iterator, Mapping
from dataclasses import MISSING, Field, fields, is_dataclass
from typing import Any

from pawl.components.algorithms import ALGORITHMS
from pawl.components.config.schema import Recipe
from pawl.components.config.section import as_mapping

# The `type` that a recipe gets if it names none. A class's own default cannot say this, as it is that class's name.
_DEFAULT_TYPES = {"algorithm.type": "grpo", "environment.type": "math", "train.backend.type": "torch"}


def preset_of(name: str) -> Mapping[str, Any]:
    """Return the defaults of one `algorithm.type`, by dotted key."""
    return ALGORITHMS[name].spec.presets.get(name, {})


def _defaults_for(raw: dict[str, Any]) -> dict[str, Any]:
    """Return a raw recipe's preset, with the defaults that asynchronous or FP8 sampling implies."""

    def stated(dotted: str, default: Any = None) -> Any:
        value: Any = raw
        for name in dotted.split("."):
            value = value.get(name) if isinstance(value, dict) else None
        return default if value is None else value

    name = str(stated("algorithm.type", _DEFAULT_TYPES["algorithm.type"]))
    if name not in ALGORITHMS:  # The loader reports it.
        return {}
    spec, defaults = ALGORITHMS[name].spec, dict(preset_of(name))
    if stated("rollout.max_age"):
        defaults["resources.colocate"] = False
    has_advantages = spec.on_policy and (spec.teacher_output != "top_k" or stated("algorithm.reward_coef"))
    is_off_policy = stated("rollout.max_age") or stated("rollout.engine.fp8") is not None
    is_decided = stated("algorithm.loss.correction.type") or stated("rollout.allow_uncorrected")
    if is_off_policy and has_advantages and not is_decided:
        defaults |= {"algorithm.loss.correction.type": "tis", "algorithm.loss.correction.high": 2.0}
    return defaults


def apply_preset(raw: dict[str, Any]) -> None:
    """Add the default types and the algorithm's defaults to a raw recipe, in place, where it lacks them."""
    for dotted, value in (_DEFAULT_TYPES | _defaults_for(raw)).items():
        *parents, last = dotted.split(".")
        section: Any = raw
        for parent in parents:
            if section is raw and raw.get(parent) is None:  # A heading with nothing under it.
                raw[parent] = {}
            section = section.setdefault(parent, {}) if isinstance(section, dict) else None
        if isinstance(section, dict):
            section.setdefault(last, value)


def _default(field: Field[Any]) -> Any:
    return field.default if field.default_factory is MISSING else field.default_factory()


def stated_keys(recipe: Recipe) -> list[str]:
    """Return the dotted keys that differ from their defaults under the recipe's algorithm."""
    preset = preset_of(recipe.algorithm.type)

    def visit(section: Any, prefix: str) -> Iterator[str]:
        for field in fields(section):
            dotted, value, default = prefix + field.name, getattr(section, field.name), _default(field)
            if is_dataclass(value):
                if default is None and not any(key.startswith(f"{dotted}.") for key in preset):
                    yield dotted
                yield from visit(value, f"{dotted}.")
            elif value != preset.get(dotted, default):
                yield dotted

    return list(visit(recipe, ""))


def without_preset(stored: dict[str, Any], recipe: Recipe) -> dict[str, Any]:
    """Return `stored`, the recipe's mapping, without the algorithm's defaults, so another type can set its own."""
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
    """Return a mapping with only the keys that differ from their defaults. It loads as the same recipe."""
    datasets = ("train", "train.#", "validation", "validation.#")  # `#` stands for any index in a list.
    preset = _DEFAULT_TYPES | _defaults_for(as_mapping(recipe)) | {f"data.{x}.environment.type": None for x in datasets}
    preset |= {f"{x}environment.rewards.#.type": "python" for x in ("", *(f"data.{x}." for x in datasets))}

    def shorten(value: Any, prefix: str) -> Any:
        if isinstance(value, tuple):
            return [shorten(item, f"{prefix}#.") for item in value]
        if not is_dataclass(value):
            return value
        kept = {}
        for field in fields(value):
            dotted, given = prefix + field.name, getattr(value, field.name)
            default, short = preset.get(dotted, _default(field)), shorten(given, f"{dotted}.")
            if given is None and any(key.startswith(f"{dotted}.") for key in preset):
                default = MISSING  # The preset would switch the section on.
            if bool(short or default is None) if is_dataclass(given) else given != default:
                kept[field.name] = short
        return kept

    return shorten(recipe, "")
