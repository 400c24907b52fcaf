"""Suggestions for a user who has written an unknown recipe key."""

import difflib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from typing import Any, NamedTuple

from pawl.components.algorithms import ALGORITHMS
from pawl.components.config.schema import Recipe
from pawl.components.recipe.keys import walk
from pawl.components.recipe.trl_answers import (
    TRL_NAMES,
    as_question,
    counterpart,
    explain_config,
    is_trl_config,
    keys_with,
    without_counterpart,
)

# Most keys of these sections repeat more usual ones.
_PER_ITEM = ("data.train.", "data.validation.", "algorithm.teachers.", "environment.rewards.")
# The names that verl and others use. By spelling alone, several would lead to a valid but wrong key.
_OTHER_TOOLS = {
    "train.schedule.decay": "lr_scheduler",
    "train.schedule.warmup": "lr_warmup_steps",
    "train.steps": "total_training_steps",
    "train.epochs": "num_epochs total_epochs",
    "train.batch_size": "ppo_mini_batch_size",
    "train.passes": "ppo_epochs",
    "train.activation_checkpointing": "enable_gradient_checkpointing",
    "train.max_grad_norm": "grad_clip",
    "rollout.samples_per_prompt": "n num_generations_per_prompt",
    "rollout.max_new_tokens": "max_response_length response_length",
    "algorithm.kl_coef": "kl_loss_coef",
    "algorithm.loss.clip_low": "clip_ratio clip_ratio_low",
    "algorithm.loss.clip_high": "clip_ratio_high",
    "algorithm.loss.average": "loss_agg_mode",
    "model.lora.rank": "lora_rank",
    "model.lora.adapter": "lora_adapter_path",
    "checkpoint.every": "save_freq",
    "validation.every": "test_freq",
}
_KEY_OF_NAME = {name: key for key, names in _OTHER_TOOLS.items() for name in names.split()}
# The sections in which a setting of training has a twin, by the section of the setting itself.
_TWINS = {"validation.": "rollout.", "algorithm.critic.": "train."}
# Keys that take other values than their namesakes in TRL.
_VALUE_HINTS = {
    "train.packing": "Pawl always packs, and this key only chooses how",
    "train.steps": "For TRL's -1, leave it out",
    "train.schedule.warmup": "It counts updates, and is not a ratio",
    "rollout.top_k": "For TRL's 0, leave it out",
}


class UnknownKey(NamedTuple):
    """A key `name` with its raw `value`, found in the section `prefix`, which has only the keys `siblings`."""

    prefix: str
    name: str
    value: Any
    siblings: list[str]


Problem = str | UnknownKey


def explained(problems: Sequence[Problem], written: Mapping[str, Any]) -> list[str]:
    """Return a message for each problem of a raw recipe, or a single one if it is really a TRL config."""
    section = written.get("algorithm")
    stated = str(section.get("type")) if isinstance(section, Mapping) else None
    algorithm = stated if stated in ALGORITHMS else None
    if is_trl_config(written):
        own = {field.name for field in fields(Recipe)}
        return [explain_config({name: x for name, x in written.items() if name not in own}, algorithm)]
    return [message for problem in problems for message in _messages(problem, algorithm or next(iter(ALGORITHMS)))]


def _messages(problem: Problem, algorithm: str) -> Iterator[str]:
    if isinstance(problem, str):
        hint = _VALUE_HINTS.get(problem.partition(" ")[0].removesuffix(":"))
        yield f"{problem}. {hint}" if hint else problem
        return
    prefix, name, value, siblings = problem
    yield f"unknown key {prefix}{name}: {suggestion(name, prefix, siblings, algorithm)}"
    for inner in value if isinstance(value, Mapping) else ():  # As in `peft_config.r` or `training.learning_rate`.
        if inner in TRL_NAMES:
            yield f"unknown key {prefix}{name}.{inner}: {suggestion(inner, f'{prefix}{name}.', [], algorithm)}"


def suggestion(name: str, prefix: str, siblings: list[str], algorithm: str) -> str:
    """Return advice on the unknown key `name` in the section `prefix`, which has the keys `siblings`."""
    keys, section = keys_with(algorithm), "".join(f"{x}." for x in prefix.split(".") if x[:1].isalpha())
    elsewhere = [dotted for dotted in keys if dotted.rpartition(".")[2] == name]
    if name in TRL_NAMES and (answer := _for_trl_name(name, section, algorithm)):
        return answer
    if name == "dropout":
        return "only adapters have dropout, which is model.lora.dropout"
    if section + name in dict(walk()):
        return f"it belongs to another {'algorithm.' if section.startswith('algorithm.') else prefix}type"
    if _KEY_OF_NAME.get(name) in keys and not any(dotted.startswith(section) for dotted in elsewhere):
        return f"did you mean {_KEY_OF_NAME[name]}?"
    nearest = [prefix + match for match in difflib.get_close_matches(name, siblings, n=1)]
    elsewhere = [dotted for dotted in elsewhere if dotted.startswith(section)] or elsewhere
    elsewhere = [dotted for dotted in elsewhere if not dotted.startswith(_PER_ITEM)] or elsewhere
    matches = elsewhere or nearest or difflib.get_close_matches(prefix + name, keys, n=1, cutoff=0.7)
    if not matches and (misspelt := difflib.get_close_matches(name, sorted(TRL_NAMES), n=1, cutoff=0.9)):
        found = counterpart(misspelt[0], algorithm)
        matches = [found.key] if found else []
    return f"did you mean {' or '.join(matches)}?" if matches else f"expected one of {', '.join(siblings)}"


def _for_trl_name(name: str, section: str, algorithm: str) -> str | None:
    """Return the answer to one of TRL's names, or None if in this section it more likely means a key of Pawl's."""
    keys = keys_with(algorithm)
    if name == "epsilon" and f"{section}eps" in keys:
        return f"did you mean {section}eps?"
    if (name == "alpha" and not section.startswith("algorithm.")) or (name, section) == ("revision", "data."):
        return None
    if not (found := counterpart(name, algorithm)):
        return without_counterpart(name, algorithm)
    for twin, own in _TWINS.items():
        if section.startswith(twin) and (key := twin + found.key.removeprefix(own)) in keys:
            return as_question(found._replace(key=key))
    return as_question(found)
