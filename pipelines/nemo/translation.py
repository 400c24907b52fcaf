"""The translation of a NeMo RL file into a Pawl recipe, with a record of what became of every key.

The meaning of a few keys depends on the model or on this machine, which `inspection.py` looks at.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pawl.components.config.schema import Recipe
from pawl.components.errors import InputError, brief
from pawl.components.recipe.algorithm_rules import keys_without_effect
from pawl.components.recipe.load import RecipeError, apply_override, load_recipe, typed_recipe
from pawl.pipelines.nemo import table
from pawl.pipelines.nemo.config import Config
from pawl.pipelines.nemo.data import translate_data
from pawl.pipelines.nemo.draft import Facts, RecipeDraft
from pawl.pipelines.nemo.maths import translate_algorithm
from pawl.pipelines.nemo.sampling import translate_sampling, translate_validation
from pawl.pipelines.nemo.training import translate_trackers, translate_training
from pawl.pipelines.nemo.unmapped import account, reason_of

PAWL_PREFIX = "pawl."


@dataclass(frozen=True)
class RecipeTranslation:
    """A translated recipe, and what became of each NeMo RL key."""

    recipe: Recipe
    mapped: list[str]
    no_effect: dict[str, list[str]]  # The keys that have no effect, grouped by the reason.
    differences: list[str]  # A line for each key whose effect is not quite what it is in NeMo RL.
    undecided: list[str]  # Keys that matter only for a mixture of experts, if the model was not inspected.

    def report(self) -> dict[str, Any]:
        return {"mapped": self.mapped, "no_effect": self.no_effect, "differences": self.differences}

    def notes(self) -> list[str]:
        unused = sum(map(len, self.no_effect.values()))
        counts = f"{len(self.mapped)} keys are mapped, and {unused} have no effect on the result (see `pawl check`)"
        return [f"This is a NeMo RL recipe: {counts}.", *(f"Unlike NeMo RL, {text}." for text in self.differences)]


def translate(path: Path, overrides: Sequence[str], inspect: Callable[[str], Facts] | None = None) -> RecipeTranslation:
    """Translate a NeMo RL file. `inspect` is given the model's name, and returns what is known about the model.

    Overrides that begin with `pawl.` set Pawl's keys after the translation. The others change NeMo RL's keys before it.
    """
    pawl_overrides = [text.removeprefix(PAWL_PREFIX) for text in overrides if text.startswith(PAWL_PREFIX)]
    nemo_overrides = [text for text in overrides if not text.startswith(PAWL_PREFIX)]
    config = Config(path, nemo_overrides)
    algorithm, model = _algorithm_of(config), str(config.peek("policy.model_name"))
    has_custom_reward = any(text.startswith(("environment=", "environment.type=")) for text in pawl_overrides)
    facts = inspect(model) if inspect else Facts()
    draft = RecipeDraft(config, algorithm, facts, has_custom_reward)
    recipe = _translated(draft, pawl_overrides)
    is_chosen = any(text.startswith("train.backend") for text in pawl_overrides)
    if not is_chosen and (problem := facts.megatron_problem(recipe)):
        draft = RecipeDraft(config := Config(path, nemo_overrides), algorithm, facts, has_custom_reward, problem)
        recipe = _translated(draft, pawl_overrides)
    mapped, no_effect = list[str](), dict[str, list[str]]()
    for key in config.leaves():
        reason = reason_of(draft, key)
        (no_effect.setdefault(reason, []) if reason else mapped).append(key)
    return RecipeTranslation(recipe, mapped, no_effect, draft.differences, draft.undecided)


def _translated(draft: RecipeDraft, pawl_overrides: Sequence[str]) -> Recipe:
    config = draft.config
    try:
        _fill(draft)
    except (TypeError, AttributeError, LookupError, ZeroDivisionError) as error:
        raise InputError(
            f"{config.path}: {config.last_read}, or a key beside it, has a value of the wrong kind ({brief(error)})"
        ) from None
    if refusals := account(draft):
        raise InputError("\n".join(f"{config.path}: {refusal}" for refusal in refusals))
    return _load_draft(draft, pawl_overrides)


def _algorithm_of(config: Config) -> str:
    found = [name for name in table.BY_ALGORITHM if config.has(name)]
    if len(found) != 1:
        names = ", ".join(name for name in table.BY_ALGORITHM if name != "xtoken")
        raise InputError(f"{config.path}: a NeMo RL recipe has exactly one of the sections {names}")
    return "xtoken" if found == ["distillation"] and config.has("teachers") else found[0]


def _fill(draft: RecipeDraft) -> None:
    draft.copy(table.COMMON | table.BY_ALGORITHM[draft.algorithm])
    lacks = draft.facts.lacks
    if "gpu" in lacks and draft.values.get("resources.nodes", 1) == 1 and draft.values.get("resources.gpus_per_node"):
        draft.set("resources.gpus_per_node", 0)
        draft.differ("cluster.gpus_per_node", "this machine has no GPU, so the run uses its CPUs")
    translate_trackers(draft)
    translate_algorithm(draft)
    translate_training(draft)
    translate_sampling(draft)
    translate_validation(draft, translate_data(draft))


def _load_draft(draft: RecipeDraft, overrides: Sequence[str]) -> Recipe:
    """Load the draft as a recipe. Settings without effect are removed, since NeMo RL allows them and Pawl does not."""
    mapping = draft.mapping()
    for override in overrides:
        apply_override(mapping, override)
    stated = tuple(f"{override.partition('=')[0]}." for override in overrides)
    try:
        has_removed = True
        while has_removed:  # Removing one setting can leave another without effect.
            has_removed = False
            for key, reason in list(keys_without_effect(typed_recipe(mapping, "recipe"))):
                if not f"{key}.".startswith(stated) and _remove(mapping, key):
                    has_removed = True
                    if source := draft.sources.get(key):
                        draft.idle.add(source)
                        draft.leave(f"Pawl's key for them does nothing {reason}", source)
        return load_recipe(mapping)
    except RecipeError as error:
        problems = (f"{draft.config.path}: {_with_sources(draft, problem)}" for problem in error.problems)
        raise InputError("\n".join(problems)) from None


def _remove(mapping: dict[str, Any], key: str) -> bool:
    """Remove a dotted key from a nested mapping, and return whether it was there."""
    *parents, last = key.split(".")
    for name in parents:
        mapping = mapping.get(name, {})
    return mapping.pop(last, mapping) is not mapping


def _with_sources(draft: RecipeDraft, problem: str) -> str:
    """Prefix a problem with the NeMo RL keys behind the Pawl keys that it mentions, of which there may be several."""
    mentioned = re.findall(r"[a-z_]+(?:\.\w+)+", problem)
    found = [
        source
        for key, source in draft.sources.items()
        if any(f"{x}.".startswith(f"{key}.") or key.startswith(f"{x}.") for x in mentioned) and draft.config.has(source)
    ]
    return f"{', '.join(dict.fromkeys(found[:4]))}: in Pawl's terms, {problem}" if found else problem
