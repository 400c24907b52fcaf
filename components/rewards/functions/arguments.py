"""The arguments of a user's reward function, and the check before training that the rows can supply them.

What each parameter receives is chosen by its name, in Pawl's, TRL's or verl's style.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from inspect import Parameter
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

from pawl.components.config.schema import Recipe
from pawl.components.errors import InputError, RowError
from pawl.components.records import Row
from pawl.components.rewards.base import Attempt
from pawl.components.rows.columns import PROMPT, RESULT, WORKING, Columns, find, matches, optional
from pawl.components.rows.messages import Message, say
from pawl.components.rows.shapes import has_prompt, read_answer, read_prompt

Convention = Literal["pawl", "trl", "verl"]

# The values that Pawl supplies: each one's name in a function of one sample, and in a function of lists.
PLURALS = {
    "prompt": "prompts",
    "completion": "completions",
    "row": "rows",
    "answer_part": "answer_parts",
    "raw_completion": "raw_completions",
    "completion_ids": "completion_ids",
    "finish_reason": "finish_reasons",
    "data_source": "data_sources",
    "solution_str": "solution_strs",
    "ground_truth": "ground_truths",
    "extra_info": "extra_infos",
}
OF_THE_CALL = ("trainer_state", "log_metric", "log_extra")
_SINGULARS = {plural: name for name, plural in PLURALS.items()}
_OF_THE_COMPLETION = {"completion", "answer_part", "raw_completion", "completion_ids", "solution_str"}
_BY_POSITION = ("prompt", "completion", "row")
_IN_KWARGS: dict[Convention, tuple[str, ...]] = {
    "pawl": ("prompt", "completion", "row", "answer_part", "raw_completion", "completion_ids", "finish_reason"),
    "trl": ("prompt", "completion", "completion_ids", "raw_completion", "finish_reason", *OF_THE_CALL),
    "verl": ("data_source", "solution_str", "ground_truth", "extra_info"),
}
# A third parameter with one of these names is the whole row, or a column, whatever columns the rows have.
_ROW_WORDS = ("example", "sample", "item", "record", "entry", "data", "problem", "task", "info", "meta", "metadata")
_ANSWER_WORDS = (*RESULT, "solution", "target", "label", "gold", "expected", "reference")
_NO_COLUMNS = ("prompt", "completion", "completion_ids")  # TRL leaves these out too.


class Wanted(NamedTuple):
    """What one parameter is given: a value that Pawl has, a key of `environment.options`, or a column."""

    kind: Literal["given", "option", "column", "optional column", "column or row"]
    name: str


@dataclass(frozen=True)
class Binding:
    """How to call one function. It holds no code, so the process that checks the rows can read it."""

    convention: Convention
    takes_lists: bool
    positional: list[Wanted]
    keywords: dict[str, Wanted]
    takes_columns: bool  # Every other column, through `**kwargs`.
    reads_tokens: bool  # It spells out the parameter `completion_ids`.

    def names(self, kind: str) -> list[str]:
        return [wanted.name for wanted in (*self.positional, *self.keywords.values()) if wanted.kind == kind]


def bind(function: Callable[..., Any], options: Collection[str] = ()) -> Binding:
    """Work out how to call a function. Raise `InputError` if no parameter would receive the completion."""
    signature = inspect.signature(function)
    kinds = {x.kind for x in signature.parameters.values()}
    named = {name: x for name, x in signature.parameters.items() if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)}
    ordered, has_kwargs = [x for x in named.values() if x.kind != x.KEYWORD_ONLY], Parameter.VAR_KEYWORD in kinds
    takes_lists = _takes_lists(named, ordered)
    roles = _positional_roles(ordered, named, Parameter.VAR_POSITIONAL in kinds, takes_lists and has_kwargs, options)
    by_position = dict(zip((x.name for x in ordered), roles, strict=False))

    wanted = {name: by_position.get(name) or _by_name(x, takes_lists, options) for name, x in named.items()}
    starred = roles[len(ordered) :]  # These go to `*args`.
    given = {x.name for x in (*wanted.values(), *starred) if x.kind == "given"}
    has_row = "row" in given or any(x.kind == "column or row" for x in roles)
    convention: Convention = "verl" if "solution_str" in given else "trl" if takes_lists and not has_row else "pawl"
    if not given & _OF_THE_COMPLETION and not (has_kwargs and given & {"data_source", "prompt"}):
        raise InputError(
            "it must take (prompt, completion, row), or TRL's (completions, **kwargs), or verl's (data_source,"
            f" solution_str, ground_truth, extra_info). No parameter of {signature} is the completion."
        )
    if not given & _OF_THE_COMPLETION and "data_source" in given:
        convention = "verl"

    # A function in the form (prompt, completion, row), and one of verl, keep their parameters' defaults.
    reads_columns = convention == "trl" or (convention == "pawl" and not has_row)
    positional = [wanted.pop(x.name) for x in ordered if x.kind == x.POSITIONAL_ONLY or starred] + starred
    keywords = {name: x for name, x in wanted.items() if reads_columns or x.kind != "optional column"}
    if has_kwargs:
        names = [name for name in _IN_KWARGS[convention] if name not in given and (reads_columns or not has_row)]
        more = {PLURALS.get(name, name) if takes_lists else name: Wanted("given", name) for name in names}
        more |= {name: Wanted("option", name) for name in options}
        keywords |= {name: x for name, x in more.items() if name not in named}
    takes_columns = has_kwargs and reads_columns
    return Binding(convention, takes_lists, positional, keywords, takes_columns, "completion_ids" in named)


def _takes_lists(named: Mapping[str, Parameter], ordered: Sequence[Parameter]) -> bool:
    plurals = {PLURALS[name] for name in _OF_THE_COMPLETION} - {"completion_ids"}
    if named.keys() & plurals:
        return True
    is_renamed = len(ordered) >= 3 and not _meaning(ordered[1].name)  # (prompt, completion, row) under other names.
    if is_renamed or named.keys() & ({"prompt", "row", *_OF_THE_COMPLETION} - {"completion_ids"}):
        return False
    return bool(named.keys() & {"prompts", "rows", "data_sources", "completion_ids"})


def _positional_roles(
    ordered: Sequence[Parameter], named: Collection[str], has_args: bool, is_trl: bool, options: Collection[str]
) -> list[Wanted]:
    """Return the roles of the first parameters if the form is (prompt, completion, row), whatever their names."""
    first = list(zip(ordered, _BY_POSITION, strict=False))
    is_elsewhere = any(_meaning(name) in _BY_POSITION for name in set(named) - {x.name for x, _ in first})
    is_misplaced = any(_meaning(x.name) not in (None, role) for x, role in first[:2])
    is_setting = any(x.default is not x.empty and not _meaning(x.name) for x, _ in first[:2])
    if (len(ordered) < 3 and not has_args) or is_elsewhere or is_misplaced or is_setting:
        return []
    if len(ordered) == 3 and _meaning(ordered[2].name) in ("prompt", "completion", "solution_str"):
        return []
    prompt, completion, row = (Wanted("given", name) for name in _BY_POSITION)
    if len(ordered) < 3:
        return [prompt, completion, row]
    third = ordered[2]
    stem = third.name.removesuffix("s")
    if _meaning(third.name) or third.name in options or third.default not in (third.empty, None, {}):
        return [prompt, completion]
    if is_trl:
        return [prompt, completion, row] if stem != third.name and stem in _ROW_WORDS else [prompt, completion]
    if stem in _ROW_WORDS or len(stem) < 3 or any(x in str(third.annotation) for x in ("dict", "Dict", "Mapping")):
        return [prompt, completion, row]
    return [prompt, completion] if stem in _ANSWER_WORDS else [prompt, completion, Wanted("column or row", third.name)]


def _by_name(parameter: Parameter, takes_lists: bool, options: Collection[str]) -> Wanted:
    name = parameter.name
    if name in options:
        return Wanted("option", name)
    meaning = _meaning(name)
    # TRL passes a column such as `ground_truth` under its own name, which is in the singular.
    if meaning and (name in OF_THE_CALL or name == (PLURALS[meaning] if takes_lists else meaning)):
        return Wanted("given", meaning)
    is_required = parameter.default is parameter.empty or parameter.kind == parameter.POSITIONAL_ONLY
    return Wanted("column" if is_required else "optional column", name)


def _meaning(name: str) -> str | None:
    return name if name in PLURALS or name in OF_THE_CALL else _SINGULARS.get(name)


class Call:
    """The arguments of one call, and what the function logged during it."""

    def __init__(self, binding: Binding, attempts: Sequence[Attempt], recipe: Recipe, options: dict[str, Any]) -> None:
        self._binding, self._attempts, self._options = binding, attempts, options
        self._sources, self._steps = recipe.data.sources(), recipe.train.steps
        self._metrics: dict[str, list[float]] = defaultdict(list)
        self._extras: dict[str, list[Any]] = {}

    def run(self, function: Callable[..., Any]) -> Any:
        binding, present = self._binding, dict.fromkeys(name for x in self._attempts for name in x.row)
        taken = {*_NO_COLUMNS, *(x.name for x in binding.positional)}
        wanted = {name: Wanted("column", name) for name in present if binding.takes_columns and name not in taken}
        wanted |= {key: x for key, x in binding.keywords.items() if x.kind != "optional column" or x.name in present}
        keywords = {key: self._argument(x) for key, x in wanted.items()}
        return function(*map(self._argument, binding.positional), **keywords)

    def logged(self, index: int) -> dict[str, Any]:
        """Return what was logged for one of the call's attempts. Every attempt gets the mean of a `log_metric`."""
        means = {name: sum(values) / len(values) for name, values in self._metrics.items()}
        return means | {name: values[index] for name, values in self._extras.items() if index < len(values)}

    def _argument(self, wanted: Wanted) -> Any:
        if wanted.kind == "option":
            return self._options[wanted.name]
        if wanted.kind == "given" and wanted.name in OF_THE_CALL:
            step = max(attempt.policy_version for attempt in self._attempts)
            return {
                "trainer_state": SimpleNamespace(global_step=step, max_steps=self._steps),
                "log_metric": lambda name, value: self._metrics[name].append(float(value)),
                "log_extra": lambda column, values: self._extras.update({column: list(values)}),
            }[wanted.name]
        values = [self._value(wanted, attempt) for attempt in self._attempts]
        return values if self._binding.takes_lists else values[0]

    def _value(self, wanted: Wanted, attempt: Attempt) -> Any:
        row, source = attempt.row, self._sources[attempt.source]
        if wanted.kind != "given":
            return row.get(wanted.name, row if wanted.kind == "column or row" else None)
        if self._binding.convention == "trl" and wanted.name in ("prompt", "completion"):
            messages = _prompt_as_messages(row, Columns.of(source))
            if messages is not None:
                reply = list(attempt.turns) or [say("assistant", attempt.completion)]
                return messages if wanted.name == "prompt" else reply
        match wanted.name:
            case "solution_str":
                return attempt.completion
            case "raw_completion":
                return attempt.raw_completion or attempt.completion
            case "completion_ids":
                return list(attempt.completion_ids)
            case "data_source":
                return row.get("data_source") or source.name or source.path
            case "ground_truth":
                return ground_truth(row, Columns.of(source))
            case "extra_info":
                return row.get("extra_info") or {}
        return getattr(attempt, wanted.name)


def _prompt_as_messages(row: Row, columns: Columns) -> list[Message] | None:
    """Return the row's prompt as messages if it is a conversation, and otherwise None. TRL passes those as messages."""
    if not has_prompt(row, columns):
        return [] if isinstance(row.get("completion"), list) else None
    with suppress(ValueError):
        if isinstance(find(row, columns.prompt_key, PROMPT, "prompt")[1], list):
            return read_prompt(row, columns).messages
    return None


def ground_truth(row: Row, columns: Columns) -> Any:
    """Return verl's `reward_model.ground_truth`, or else the row's answer, of any type."""
    if isinstance(row.get("reward_model"), dict) and "ground_truth" in row["reward_model"]:
        return row["reward_model"]["ground_truth"]
    for names in (("ground_truth",), RESULT, WORKING):
        if len(found := matches(row, names)) > 1:
            choices = " or ".join(map(repr, found))
            raise RowError(f"the reward's ground_truth could be {choices}. Name one column ground_truth.")
        if (value := optional(row, names)) is not None:
            return value
    try:
        return read_answer(row, columns)
    except ValueError:
        lacking = "neither reward_model.ground_truth nor an answer"
        raise RowError(_missing_argument("ground_truth", lacking, row)) from None


def require_arguments(
    bindings: Sequence[Binding], rows: Iterable[tuple[int, Row]], columns: Columns, where: Callable[[int], str]
) -> None:
    """Refuse rows that lack what a function needs. For a TRL function, one row with the column is enough."""
    in_all = [name for x in bindings if x.convention != "trl" for name in x.names("column")]
    in_some = {name for x in bindings if x.convention == "trl" for name in x.names("column")}
    needs_truth, first = any("ground_truth" in x.names("given") for x in bindings), None
    for index, row in rows:
        first, in_some = first or (index, row), in_some - row.keys()
        if not (in_all or in_some or needs_truth):
            return
        try:
            if missing := [name for name in in_all if name not in row]:
                raise RowError(_missing_argument(missing[0], "no such column", row))
            if needs_truth:
                ground_truth(row, columns)
        except ValueError as error:
            raise InputError(f"{where(index)}: {error}") from None
    if first and in_some:
        raise InputError(f"{where(first[0])}: {_missing_argument(min(in_some), 'no such column', first[1])}")


def _missing_argument(parameter: str, what: str, row: Row) -> str:
    return (
        f"the reward function takes {parameter!r}, but the row has {what}. The row has: {', '.join(row)[:300]}."
        " A parameter named row gets all of it, and environment.options gives constants."
    )
