"""From a NeMo RL file to a Pawl recipe, with an account of every key."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from pawl.components.errors import InputError, brief
from pawl.components.recipe.algorithm_rules import keys_without_effect
from pawl.components.recipe.load import apply_override, load_recipe, typed_recipe
from pawl.components.recipe.schema import Recipe
from pawl.pipelines.nemo import table
from pawl.pipelines.nemo.config import Config
from pawl.pipelines.nemo.data import translate_data
from pawl.pipelines.nemo.draft import Draft, Facts
from pawl.pipelines.nemo.maths import translate_algorithm
from pawl.pipelines.nemo.sampling import translate_sampling, translate_validation
from pawl.pipelines.nemo.training import translate_training

OWN_PREFIX = "pawl."


@dataclass(frozen=True)
class Translation:
    recipe: Recipe
    mapped: list[str]
    no_effect: dict[str, list[str]]  # By reason.
    differences: list[str]  # Where a key is mapped, and yet the result is not quite NeMo RL's.
    undecided: list[str]  # Keys that matter only for a mixture of experts, where the model was not looked at.

    def report(self) -> dict[str, Any]:
        return {"mapped": self.mapped, "no_effect": self.no_effect, "differences": self.differences}

    def notes(self) -> list[str]:
        unused = sum(map(len, self.no_effect.values()))
        counts = f"{len(self.mapped)} keys are mapped, and {unused} have no effect on the result (see `pawl check`)"
        return [f"This is a NeMo RL recipe: {counts}.", *(f"Unlike NeMo RL, {text}." for text in self.differences)]


def translate(
    path: Path, overrides: Sequence[str], look: Callable[[str], Facts] = lambda model: Facts()
) -> Translation:
    """Overrides that begin with `pawl.` set Pawl's own keys afterwards. `look` is given the model's name."""
    own = [override.removeprefix(OWN_PREFIX) for override in overrides if override.startswith(OWN_PREFIX)]
    config = Config(path, [override for override in overrides if not override.startswith(OWN_PREFIX)])
    has_own_reward = any(override.startswith(("environment=", "environment.type=")) for override in own)
    draft = Draft(config, _algorithm_of(config), look(str(config.peek("policy.model_name"))), has_own_reward)
    try:
        _fill(draft)
    except (TypeError, AttributeError, LookupError, ZeroDivisionError) as error:
        raise InputError(
            f"{path}: {config.last_read}, or a key beside it, has a value of the wrong kind ({brief(error)})"
        ) from None
    if left := _account(draft):
        raise InputError("\n".join(f"{path}: {refusal}" for refusal in left))
    recipe = _checked(draft, own)
    reasons = {key: _reason(draft, key) for key in config.leaves()}
    no_effect = defaultdict(list)
    for key, reason in reasons.items():
        no_effect[reason].append(key)
    return Translation(
        recipe,
        no_effect.pop(None, []),
        {str(x): keys for x, keys in no_effect.items()},
        draft.differences,
        draft.undecided,
    )


def _algorithm_of(config: Config) -> str:
    found = [name for name in table.BY_ALGORITHM if config.has(name)]
    if len(found) != 1:
        names = ", ".join(name for name in table.BY_ALGORITHM if name != "xtoken")
        raise InputError(f"{config.path}: a NeMo RL recipe has exactly one of the sections {names}")
    return "xtoken" if found == ["distillation"] and config.has("teachers") else found[0]


def _fill(draft: Draft) -> None:
    draft.copy(table.COMMON | table.BY_ALGORITHM[draft.algorithm])
    lacks = draft.facts.lacks
    if "gpu" in lacks and draft.values.get("resources.nodes", 1) == 1 and draft.values.get("resources.gpus_per_node"):
        draft.set("resources.gpus_per_node", 0)
        draft.differ("cluster.gpus_per_node", "this machine has no GPU, so the run uses its CPUs")
    for tracker in (name for name in ("wandb", "tensorboard") if name in lacks and draft.values.get(f"logging.{name}")):
        draft.set(f"logging.{tracker}", False)
        draft.differ(f"logger.{tracker}_enabled", f"it is off, as {tracker} is not installed")
    translate_algorithm(draft)
    translate_training(draft)
    translate_sampling(draft)
    translate_validation(draft, translate_data(draft))


def _matching(key: str, by_reason: Mapping[str, Mapping[str, tuple[Any, ...]]]) -> tuple[str, tuple[Any, ...]] | None:
    rows = ((reason, pattern, values) for reason, some in by_reason.items() for pattern, values in some.items())
    return next(((reason, values) for reason, pattern, values in rows if fnmatchcase(key, pattern)), None)


def _account(draft: Draft) -> list[str]:
    """Decides on each key that nothing has read, and returns all the refusals."""
    config = draft.config
    for key in config.leaves():
        if config.was_read(key) or _left_because(draft, key):
            continue
        with_experts = _matching(key, table.REFUSED_WITH_EXPERTS)
        if found := with_experts or _matching(key, table.REFUSED):
            if config.peek(key) in found[1]:
                draft.leave("they are at a value that changes nothing", key)
            elif not with_experts or draft.facts.has_experts:
                draft.refuse(key, f"{found[0]}: set it to {found[1][-1]}" if with_experts else found[0])
            else:
                draft.undecided += [key] * (draft.facts.has_experts is None)
                draft.leave("they concern only a mixture of experts, with which they are refused", key)
        elif reason := next(
            (x for x, row in table.NO_EFFECT.items() if any(fnmatchcase(key, p) for p in row.split())), None
        ):
            draft.leave(reason, key)
        elif not config.has(key):
            draft.leave("it is null", key)
        else:
            draft.refuse(key, f"Pawl does not know this key. If it cannot change the result, remove it: '~{key}'")
    return draft.refusals


def _left_because(draft: Draft, key: str) -> str | None:
    names = key.split(".")
    sections = (".".join(names[:depth]) for depth in range(len(names), 0, -1))
    return next((draft.unused[section] for section in sections if section in draft.unused), None)


def _reason(draft: Draft, key: str) -> str | None:
    """None for a key that is mapped."""
    return (
        draft.unused.get(key)
        if key in draft.idle
        else None
        if draft.config.was_read(key)
        else _left_because(draft, key)
    )


def _checked(draft: Draft, overrides: Sequence[str]) -> Recipe:
    """NeMo RL lets a setting be idle and Pawl does not, so those that Pawl finds idle are taken out."""
    mapping, name = draft.mapping(), str(draft.config.path)
    for override in overrides:
        apply_override(mapping, override)
    stated = tuple(f"{override.partition('=')[0]}." for override in overrides)
    try:
        while idle := [
            x
            for x in keys_without_effect(typed_recipe(mapping, name))
            if not f"{x[0]}.".startswith(stated) and _removed(mapping, x[0])
        ]:
            for key, reason in (item for item in idle if item[0] in draft.sources):
                draft.idle.add(draft.sources[key])
                draft.leave(f"Pawl's key for them does nothing {reason}", draft.sources[key])
        return load_recipe(mapping)
    except InputError as error:
        lines = (line.removeprefix("recipe: ").removeprefix(f"{name}: ") for line in str(error).splitlines())
        raise InputError("\n".join(f"{name}: {_with_sources(draft, line)}" for line in lines)) from None


def _removed(mapping: dict[str, Any], key: str) -> bool:
    *parents, last = key.split(".")
    for name in parents:
        mapping = mapping.get(name, {})
    return mapping.pop(last, mapping) is not mapping


def _with_sources(draft: Draft, problem: str) -> str:
    named = re.findall(r"[a-z_]+(?:\.\w+)+", problem)
    found = [
        theirs
        for ours, theirs in draft.sources.items()
        if any(f"{x}.".startswith(f"{ours}.") or ours.startswith(f"{x}.") for x in named) and draft.config.has(theirs)
    ]
    if not found and "but there are" in problem:
        found = ["cluster"]
    return f"{', '.join(dict.fromkeys(found[:4]))}: in Pawl's terms, {problem}" if found else problem
