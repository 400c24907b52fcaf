"""Tries all of a recipe's rewards and episodes for `pawl check`, and the doubtful ones before a run begins."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass

from pawl.components.config.data import EnvironmentSettings
from pawl.components.config.derived import environments
from pawl.components.config.episodes import AgentSettings, ClassSettings
from pawl.components.config.schema import Recipe
from pawl.components.data.dataset import Part
from pawl.components.episodes.tool_calls import CallFormat
from pawl.components.errors import InputError
from pawl.components.preflight.episodes import FirstPrompt, try_episodes
from pawl.components.preflight.rewards import Trial, parts_of, prompts_of, try_rewards
from pawl.components.preflight.source_checks import Source
from pawl.components.rewards.entries import SumSettings
from pawl.components.rewards.identity import environment_name
from pawl.components.runs.inputs import Inputs


@dataclass(frozen=True)
class Trials:
    rewards: list[Trial]
    first_prompts: dict[str, list[FirstPrompt]]  # By dataset, for those with episodes.
    notes: list[str]


def try_everything(inputs: Inputs) -> Trials:
    """Try every reward and episode, and raise `InputError` for an error that no completion could avoid."""
    return _try(inputs, parts_of(inputs), sys.maxsize)


def refuse_broken_code(inputs: Inputs) -> None:
    """Try only the code whose source shows signs of an error, and raise `InputError` if the trial confirms it.

    Other code is not called: it may be slow, cost money or keep count, and a run grades each sample once.
    """
    parts = [part for part in parts_of(inputs) if _is_user_code(part)]
    if _unknown_weights(inputs.recipe, set()) or _unknown_stopping_name(inputs.recipe):
        _try(inputs, parts, 1)
    elif doubtful := [part for part in parts if _is_doubtful(inputs, part)]:
        _try(inputs, doubtful, 1)


def _is_user_code(part: Part) -> bool:
    settings = part.encoder.environment
    return settings.spec.runs_user_code or isinstance(settings, ClassSettings | AgentSettings)


def _is_doubtful(inputs: Inputs, part: Part) -> bool:
    settings = part.encoder.environment
    source = Source.of(settings)
    if source.may_return_nothing() or source.may_lack_column(prompts_of(part, [0])[0].row):
        return True
    if settings.correct and not _may_return(settings, settings.correct):
        return True
    if settings.spec.runs_user_code or not {"tools", "bind_tools"} & source.words():
        return False
    try:
        CallFormat.of(inputs.train.renderer)
    except ValueError:
        return True
    return False


def _try(inputs: Inputs, parts: Sequence[Part], max_rows: int) -> Trials:
    graded, played = list(try_rewards(inputs, parts)), list(try_episodes(inputs, parts, max_rows))
    trials = graded + [trial for trial, _ in played if trial.grade]
    for trial in trials:
        _require_correct(inputs.recipe, trial)
    _require_weights(inputs.recipe, {trial.source: trial for trial in trials})
    _require_stopping_name(inputs.recipe, trials)
    notes = [note for trial in (*graded, *(trial for trial, _ in played)) for note in trial.notes]
    return Trials(trials, {trial.source: prompts for trial, prompts in played}, notes)


def _require_correct(recipe: Recipe, trial: Trial) -> None:
    """Check `environment.correct`. A name in the reward's source is accepted, as it may be returned only sometimes."""
    settings, returned = environments(recipe)[trial.source], trial.components | trial.logged
    if not (settings.correct and _shows_components(recipe, trial)):
        return
    if settings.correct not in returned and not _may_return(settings, settings.correct):
        names = ", ".join(sorted(returned)) or "one number"
        raise InputError(f"environment.correct names {settings.correct}. On {trial.where} the reward returned {names}.")


def _may_return(settings: EnvironmentSettings, name: str) -> bool:
    """Return whether a component or logged metric of this name is in the recipe or in the reward's source."""
    if not isinstance(settings, SumSettings):
        return name in Source.of(settings).component_names()
    entry, _, key = name.partition("/")
    rewards = dict(zip((x.name for x in settings.rewards), settings.single_rewards(), strict=True))
    return entry in rewards and (not key or _may_return(rewards[entry], key))


def _shows_components(recipe: Recipe, trial: Trial) -> bool:
    """Return whether the trial shows the reward's components. An episode that is cut off after one turn may not."""
    is_whole = not isinstance(environments(recipe)[trial.source], ClassSettings | AgentSettings)
    return bool(trial.grade and trial.grade.is_graded and (is_whole or trial.components))


def _require_weights(recipe: Recipe, trials: dict[str, Trial]) -> None:
    used, returned = environments(recipe), set[str]()
    for source in recipe.data.sources("train"):
        if isinstance(settings := used[source], SumSettings):
            returned |= {entry.name for entry in settings.rewards}
        elif used[source].type in ("math", "python", "episode", "agent", "nemo_gym"):
            if source not in trials or not _shows_components(recipe, trials[source]):
                return
            returned |= trials[source].components
    if unknown := _unknown_weights(recipe, returned):
        names = ", ".join(sorted(returned)) or "one number"
        raise InputError(f"algorithm.advantage.weights names {min(unknown)}. The reward returned {names}.")


def _require_stopping_name(recipe: Recipe, trials: Sequence[Trial]) -> None:
    """Check the reward that `train.early_stopping.metric` names, unless a trial could not show its components."""
    returned = {name for trial in trials for name in trial.components | trial.logged}
    shown = {trial.source for trial in trials if _shows_components(recipe, trial)}
    is_hidden = any(_names_own_components(x) and source not in shown for source, x in environments(recipe).items())
    if (name := _unknown_stopping_name(recipe)) and name not in returned and not is_hidden:
        lists = (x for x in environments(recipe).values() if isinstance(x, SumSettings))
        names = ", ".join(sorted(returned | {entry.name for x in lists for entry in x.rewards})) or "one number"
        raise InputError(f"train.early_stopping.metric names rewards/{name}. The reward returned {names}.")


def _names_own_components(settings: EnvironmentSettings) -> bool:
    rewards = settings.single_rewards()
    return not rewards or any(x.spec.runs_user_code or getattr(x, "verifier", "pawl") != "pawl" for x in rewards)


def _unknown_stopping_name(recipe: Recipe) -> str | None:
    """Return the reward that early stopping follows, if neither the recipe nor the source code has its name."""
    stopping, used = recipe.train.early_stopping, list(environments(recipe).values())
    name = (stopping.metric or "").partition("/rewards/")[2] if stopping and recipe.on_policy else ""
    is_of_mixture = any(x != used[0] for x in used) and name in map(environment_name, used)
    return None if not name or is_of_mixture or any(_may_return(x, name) for x in used) else name


def _unknown_weights(recipe: Recipe, returned: set[str]) -> set[str]:
    """Return the weighted names that were not returned, and that neither the source code nor a reward's name has."""
    if not (advantage := recipe.group_advantage) or not advantage.weights:
        return set()
    known = set[str]()
    for settings in environments(recipe).values():
        if isinstance(settings, SumSettings):
            known |= {entry.name for entry in settings.rewards}
        else:
            known |= {environment_name(settings), *Source.of(settings).component_names()}
    return set(advantage.weights) - returned - known
