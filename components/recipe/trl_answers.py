"""Answers to TRL's names in a recipe, one at a time or as a whole config, under the recipe's algorithm."""

import textwrap
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from functools import cache
from typing import Any

from pawl.components.algorithms import ALGORITHMS
from pawl.components.recipe import trl_names
from pawl.components.recipe.keys import walk
from pawl.components.recipe.trl_names import Counterpart

_TRL_TYPES = ("grpo", "sft", "dpo", "kto", "orpo", "simpo", "reward_model")
_ELSEWHERE = {name: advice for names, advice in trl_names.ELSEWHERE.items() for name in names.split()}
_NEEDLESS = {name: reason for reason, names in trl_names.NEEDLESS.items() for name in names.split()}
_MISSING = frozenset(trl_names.MISSING.split())
_MAPPED = {name for x in (*trl_names.SAMPLING, *trl_names.OFFLINE, *trl_names.ANY) for name in x.names.split()}
TRL_NAMES = frozenset([*_MAPPED, *_ELSEWHERE, *_NEEDLESS, *_MISSING])


@cache
def keys_with(algorithm: str) -> tuple[str, ...]:
    """Return the dotted keys of a recipe with this `algorithm.type`."""
    shared = (dotted for dotted, _ in walk() if not dotted.startswith("algorithm."))
    return tuple(dict.fromkeys([*shared, *(dotted for dotted, _ in walk(ALGORITHMS[algorithm], "algorithm."))]))


def counterpart(name: str, algorithm: str) -> Counterpart | None:
    """Return the key that stands for one of TRL's names under this `algorithm.type`, if there is one."""
    own = trl_names.SAMPLING if ALGORITHMS[algorithm].spec.on_policy else trl_names.OFFLINE
    for row in (*own, *trl_names.ANY):
        is_meant = name in row.names.split() and algorithm in (row.types or algorithm).split()
        if is_meant and row.key in keys_with(algorithm):
            return row
    return None


def as_question(found: Counterpart) -> str:
    return found.note if _names_its_key(found) else f"did you mean {found.key}? {found.note}".rstrip()


def without_counterpart(name: str, algorithm: str) -> str:
    """Return why one of TRL's names has no key under this `algorithm.type`."""
    if name in _ELSEWHERE:
        return _ELSEWHERE[name]
    if name in _NEEDLESS:
        return f"Pawl has no need of it: {_NEEDLESS[name]}"
    if name in _MISSING:
        return "Pawl has no such setting"
    others = ", ".join(other for other in _TRL_TYPES if counterpart(name, other))
    return f"algorithm.type {algorithm} has no such setting. It belongs to another algorithm.type ({others})"


def is_trl_config(raw: Mapping[str, Any]) -> bool:
    """Return whether a mapping is a flat list of TRL's settings, and not a recipe with a few of them."""
    has_sections = isinstance(raw.get("model"), Mapping) and isinstance(raw.get("data"), Mapping)
    return not has_sections and len((raw.keys() & TRL_NAMES) - {"seed"}) >= 3


def explain_config(config: Mapping[str, Any], algorithm: str | None) -> str:
    """Return one message on all the keys of a TRL config. It shows no value, since a config may hold a token."""
    names = [str(name) for name in config]
    types = [algorithm] if algorithm else _likely_types(names, config.get("loss_type"))
    by_answer, others = defaultdict[str, list[str]](list), defaultdict[str, list[str]](list)
    for name in names:
        answers = [f": {_ELSEWHERE[name]}"] if name in _ELSEWHERE else list(_answers(name, types))
        for answer in answers:
            by_answer[answer].append(name)
        if not answers:
            lacking = "Pawl has no such setting" if name in TRL_NAMES else "Not recognised"
            others["Pawl has no need of" if name in _NEEDLESS else lacking].append(name)
    lines = [] if algorithm else [f"The script's trainer: algorithm.type, which seems to be {' or '.join(types)}"]
    lines += [", ".join(listed) + answer for answer, listed in by_answer.items()]
    lines += [f"{heading}: {', '.join(listed)}" for heading, listed in others.items()]
    listing = (textwrap.fill(line, 118, initial_indent="  ", subsequent_indent="      ") for line in lines)
    opening = "this is a TRL config. A Pawl recipe has sections, such as model and data, with these keys instead:"
    return "\n".join([opening, *listing, "docs/migrating.md has an example, and lists the defaults that differ."])


def _likely_types(names: Collection[str], loss_type: object) -> list[str]:
    """Return the algorithm that has this loss, or else those that have a key for the most of these names."""
    first_loss = loss_type[0] if isinstance(loss_type, list) and loss_type else loss_type
    if known := [each for each, losses in trl_names.LOSS_TYPES.items() if first_loss in losses.split()]:
        return known
    counts = {each: sum(counterpart(name, each) is not None for name in names) for each in _TRL_TYPES}
    return [each for each, count in counts.items() if count == max(counts.values())]


def _answers(name: str, types: list[str]) -> Iterator[str]:
    """Yield the text that follows a name, for each counterpart that it has among these algorithms."""
    users = defaultdict[Counterpart, list[str]](list)
    for each in types:
        if found := counterpart(name, each):
            users[found].append(each)
    for found, some in users.items():
        answer = found.note if _names_its_key(found) else f"{found.key}. {found.note}".removesuffix(". ")
        yield f": {answer}" if some == types else f", with {' or '.join(some)}: {answer}"


def _names_its_key(found: Counterpart) -> bool:
    return "." in found.key and found.key in found.note.split()
