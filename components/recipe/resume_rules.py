"""Which of a recipe's settings may change when a run is continued or forked, read from each key's `resume=`."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from pawl.components.config.schema import Recipe
from pawl.components.config.section import CONTENT, FIXED, FREE, Resume, flatten, hashed_mapping
from pawl.components.recipe.keys import sections, tags
from pawl.components.rewards.entries import SumSettings


def resume_rule(key: str, settings: Mapping[str, Any]) -> Resume:
    """Return the rule of a dotted key, which may go into a list or a mapping, as `environment.options.a` does.

    `settings` are a recipe's values by dotted key. Only their `type` keys are read, because one name can have
    different rules in different types of section. A key that the schema lacks has the rule of its section.
    """
    rule, variants, prefix = FIXED, [Recipe], ""
    for name in (name for name in key.split(".") if not name.isdecimal()):
        found = [(variant, field) for variant in variants for field in fields(variant) if field.name == name]
        if not found or rule in (FREE, CONTENT):
            break
        if len(found) > 1 and (tag := settings.get(f"{prefix}type")):
            found = [(variant, field) for variant, field in found if tag in tags(variant)] or found
        rule, prefix = found[-1][1].metadata["resume"] or rule, f"{prefix}{name}."
        variants = list(dict.fromkeys(variant for _, field in found for variant in sections(field)))
    return rule


def fixed_settings(recipe: Recipe) -> dict[str, Any]:
    """Return the settings that decide the maths, by dotted key: all that are neither FREE nor CONTENT."""
    mapping = hashed_mapping(recipe)
    mapping["algorithm"].pop("teachers", None)  # A lone teacher is numbered as if it were in a list.
    teachers = {str(index): hashed_mapping(teacher) for index, teacher in enumerate(recipe.teachers)}
    settings = flatten(mapping) | flatten(teachers, "algorithm.teachers.")
    for index, entry in enumerate(settings.pop("environment.rewards", ())):
        settings |= flatten(entry, f"environment.rewards.{index}.")
    if settings["environment.on_error"] == "lowest":  # Directories named by a hash were named under the former default.
        settings["environment.on_error"] = "exclude"
    return {key: value for key, value in settings.items() if resume_rule(key, settings) not in (FREE, CONTENT)}


def fixed_keys_of(section: Any) -> dict[str, Any]:
    """Return one section's values by name, as `hashed_mapping` does, without its FREE and CONTENT keys."""
    left_out = {field.name for field in fields(section) if field.metadata["resume"] in (FREE, CONTENT)}
    kept = {name: value for name, value in hashed_mapping(section).items() if name not in left_out}
    if isinstance(section, SumSettings):  # Its keys are spelt as in an override.
        del kept["rewards"]
        kept |= {f"rewards.{x.name}.{name}": value for x in section.rewards for name, value in fixed_keys_of(x).items()}
    return kept
