"""Calls each dataset's reward on made-up completions, and tells broken code from a working reward that rejects them."""

import contextlib
import difflib
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import NoReturn

import numpy as np

from pawl.components.config.grading import GraderSettings
from pawl.components.data.dataset import Dataset, Part
from pawl.components.episodes import misuse
from pawl.components.errors import InputError
from pawl.components.preflight.watched_row import LACKED, watched
from pawl.components.records import Grade, Prompt, Row
from pawl.components.rewards.base import Attempt
from pawl.components.rewards.entries import SumSettings
from pawl.components.rewards.grader import AttemptReader
from pawl.components.rewards.identity import environment_name, graders
from pawl.components.rewards.isolation import IsolatedReward
from pawl.components.rewards.weighted_sum import summed
from pawl.components.rows.columns import COMPLETION, WORKING, Columns, optional
from pawl.components.rows.shapes import read_answer
from pawl.components.runs.inputs import Inputs

_KEY_ERROR = re.compile(r"KeyError: '(\w+)'")
# If every completion gives one of these, the code is broken. A `None` is most often a pattern that did not match.
_CODE_ERROR = re.compile(
    r"\b(NameError|ImportError|ModuleNotFoundError|FileNotFoundError|NotImplementedError)\b"
    r"|\b(TypeError|AttributeError)\b(?!.*None)"
)
_BAD_RESULT = re.compile(r"\bfunction returned\b")
_MISUSES = (misuse.NO_TOOLS, misuse.NO_PROMPT, misuse.NOT_A_STEP, misuse.BAD_OBSERVATION)
_ROWS_FOR_NONE = 64  # A reward may return None for the rows of another task, so many are tried before it is refused.
_TIMEOUT_SECONDS = 30.0  # For one call. Training waits much longer for a service to recover.


@dataclass(frozen=True)
class Trial:
    """The result of trying one dataset's reward or episode."""

    source: str
    where: str  # The row that was tried.
    completion: str | None = None
    grade: Grade | None = None  # None if nothing was called.
    components: frozenset[str] = frozenset()  # The names that any completion returned.
    logged: frozenset[str] = frozenset()
    notes: list[str] = field(default_factory=list)
    attempt: Attempt | None = None  # What a reward was given for the completion.


def certain_error(grades: Sequence[Grade], completions: Sequence[str], row: Row) -> str | None:
    """Return what is wrong if these grades of one row show an error that no completion could avoid."""
    errors = [grade.error if grade.error and not grade.transient else "" for grade in grades]
    columns = ", ".join(row)[:300]
    for error, completion in zip(errors, completions, strict=True):
        # A key that is in the completion may have been taken from it.
        if LACKED in error and (key := _KEY_ERROR.search(error)) and key[1].lower() not in completion.lower():
            return f"{error}. The row has: {columns}"
    if not errors or not all(errors):
        return None
    first = errors[0]
    if any(text in first for text in _MISUSES) or all(map(_BAD_RESULT.search, errors)):
        return first
    if len(set(errors)) > 1:
        return None
    if (key := _KEY_ERROR.search(first)) and key[1] not in row and difflib.get_close_matches(key[1], row, cutoff=0.8):
        return f"{first}. The row has: {columns}"
    return first if _CODE_ERROR.search(first) else None


def parts_of(inputs: Inputs) -> list[Part]:
    """Return each dataset that has rows to sample from, once."""
    both = [part for dataset in (inputs.validation, inputs.train) if dataset for part in dataset.parts]
    by_source = {part.source: part for part in both if inputs.recipe.on_policy and len(part.usable)}
    return [by_source[source] for source in inputs.recipe.data.sources() if source in by_source]


def spread_indices(part: Part, count: int) -> list[int]:
    """Return up to `count` indices into the dataset's usable rows, evenly spaced from the first to the last."""
    return np.unique(np.linspace(0, len(part.usable) - 1, count).round().astype(int)).tolist()


def prompts_of(part: Part, indices: Sequence[int]) -> list[Prompt]:
    """Return the prompts at these indices into the dataset's usable rows, with watched rows."""
    return [replace(prompt, row=watched(prompt.row)) for prompt in Dataset([part], str).draw(indices)]


def try_rewards(inputs: Inputs, parts: Sequence[Part]) -> Iterator[Trial]:
    """Yield a trial for each of these datasets that has a grader. Raises `InputError` for a broken reward."""
    used, reader = graders(inputs.recipe), AttemptReader(inputs.tokenizer)
    running: list[IsolatedReward] = []

    def started(reward: GraderSettings) -> IsolatedReward:
        settings = reward.for_trial(_TIMEOUT_SECONDS)
        if (found := next((x for x in running if x.settings == settings), None)) is None:
            running.append(found := stack.enter_context(IsolatedReward(inputs.recipe, settings)))
        return found

    with ExitStack() as stack:
        for part in (part for part in parts if part.source in used and used[part.source].spec.gives_reward):
            if isinstance(settings := used[part.source], SumSettings):
                yield _try_list(settings, started, reader, part)
            elif settings.spec.needs_gpu:  # It may need a GPU's memory, and its files have been checked.
                yield Trial(part.source, part.table.name)
            else:
                name = environment_name(settings)
                yield _try_dataset(started(settings), name, reader, part) or _refuse_unused(name, part)


def _try_list(
    settings: SumSettings, started: Callable[[GraderSettings], IsolatedReward], reader: AttemptReader, part: Part
) -> Trial:
    """Try each reward on its own, and return their sum for one completion. One with weight 0 is never refused."""
    trials, notes = dict[str, Trial](), list[str]()
    rewards = list(zip(settings.rewards, settings.single_rewards(), strict=True))
    for entry, reward in rewards:
        if reward.spec.needs_gpu:
            trials[entry.name] = Trial(part.source, part.table.name)
            notes.append(f"The reward {entry.name} was not called, since a reward model is loaded only by a run.")
            continue
        try:
            trial = _try_dataset(started(reward), entry.name, reader, part)
        except InputError as error:
            if entry.weight:
                raise
            notes.append(f"{error}. Its weight is 0, so a run would go on without logging it.")
            continue
        if trial:
            trials[entry.name] = trial
            notes += trial.notes
        else:
            notes.append(f"The reward {entry.name} returned None for each row of {part.table.name} that was tried.")
    weighted = [trials[entry.name] for entry in settings.rewards if entry.weight and entry.name in trials]
    if not weighted:
        _refuse_unused("+".join(entry.name for entry in settings.rewards if entry.weight), part)
    shown = next((trial for trial in weighted if trial.attempt), weighted[0])
    if (attempt := shown.attempt) is None:
        return shown

    def grade_of(name: str, reward: GraderSettings) -> Grade:
        own = trials.get(name)
        if own is None or own.grade is None:
            return Grade(applies=False)
        # A service is asked only once, so its grade counts only if that was for the same completion.
        if own.attempt == attempt or not own.grade.is_graded:
            return own.grade
        return Grade(applies=False) if reward.spec.calls_service else started(reward).grade([attempt])[0]

    grade = summed(settings.rewards, [grade_of(entry.name, reward) for entry, reward in rewards])
    parts = frozenset(f"{name}/{key}" for name, x in trials.items() for key in x.components | x.logged)
    return replace(
        shown, grade=grade, components=frozenset(x.name for x in settings.rewards), logged=parts, notes=notes
    )


def _try_dataset(environment: IsolatedReward, name: str, reader: AttemptReader, part: Part) -> Trial | None:
    """Return a trial on the first row that the reward applies to, or None if it applies to none of those tried."""
    for index in spread_indices(part, _ROWS_FOR_NONE):
        (prompt,) = prompts_of(part, [index])
        where, completions = part.table.where(prompt.row_index), _completions(prompt, part)
        attempts = [
            reader.of_text(Attempt(prompt.text, x, prompt.row, prompt.source), prompt.token_ids) for x in completions
        ]
        grades: list[Grade] = []
        # Pawl's own graders take any text, and a judge's calls cost money.
        for attempt in attempts if environment.settings.spec.runs_user_code else attempts[:1]:
            grades += environment.grade([attempt])
            if grades[-1].transient or grades[-1].timed_out:
                break
        if not any(grade.applies and "returned None" not in (grade.error or "") for grade in grades):
            continue
        if error := certain_error(grades, completions[: len(grades)], prompt.row):
            raise InputError(f"{where}: the reward {name} fails on this row: {error}")
        trial = _trial(part.source, where, name, completions, grades)
        return replace(trial, attempt=attempts[completions.index(trial.completion or "")])
    return None


def _refuse_unused(name: str, part: Part) -> NoReturn:
    count = len(spread_indices(part, _ROWS_FOR_NONE))
    raise InputError(
        f"{part.table.name}: the reward {name} returned None for every completion of the {count} rows that were "
        "tried, so nothing would be learnt. None means that it does not apply; a wrong answer needs a number."
    )


def _trial(source: str, where: str, name: str, completions: Sequence[str], grades: Sequence[Grade]) -> Trial:
    graded = [(text, grade) for text, grade in zip(completions, grades, strict=False) if grade.is_graded]
    if graded:
        components = frozenset(name for _, grade in graded for name in grade.components)
        logged = frozenset(name for _, grade in graded for name in grade.logged)
        return Trial(source, where, *max(graded, key=lambda pair: pair[1].reward), components, logged)
    text, grade = next(pair for pair in reversed(list(zip(completions, grades, strict=False))) if pair[1].error)
    if grade.transient or grade.timed_out:
        note = f"The reward {name} could not be reached or did not answer, and a run cannot go on without it"
    else:
        note = f"The reward {name} failed on every made-up completion. Try it on a real one with `pawl score`"
    return Trial(source, where, text, grade, notes=[f"{note}. {where}: {grade.error}"])


def _completions(prompt: Prompt, part: Part) -> list[str]:
    """Return the row's own answer, if it has one, in many forms, so that a reward gets past its own parsing."""
    answer = "42"
    with contextlib.suppress(ValueError):
        answer = read_answer(prompt.row, Columns.of(part.encoder.source))
    final, thought = answer.rpartition("####")[2].strip(), "Let me work it out."
    written = (optional(prompt.row, names) for names in (COMPLETION, WORKING))
    forms = [
        f"<think>\n{thought}\n</think>\n\nThe answer is \\boxed{{{final}}}",
        final,
        f"<think>{thought}</think>\n<answer>{final}</answer>",
        f"<reasoning>\n{thought}\n</reasoning>\n<answer>\n{final}\n</answer>\n",
        f"{thought}\n#### {final}",
        f"{thought}\nAnswer: {final}",
        json.dumps({"answer": final}),
        f"```python\nprint({final!r})\n```",
        *("42", "A", "yes"),
        *(text for text in (answer, *written) if isinstance(text, str)),
    ]
    return list(dict.fromkeys(forms))
