"""`pawl score`, which tries a reward on existing completions."""

import json
from collections.abc import Iterator
from typing import Annotated, Any

from pawl.cli.app import TRAINING, command
from pawl.cli.commands.rollouts import HeldOut, StepList, parsed_steps
from pawl.cli.output import aligned, print_note, print_report, shortened
from pawl.cli.parameters import RECIPE_HELP, Overrides, argument, flag
from pawl.components.errors import InputError

_FILE_HELP = 'JSONL rows that each have a "completion", a run, or one of its files of rollouts.'


@command("pawl score runs/first environment.function=new.py:score", TRAINING)
def score(
    recipe: Annotated[str, argument("RECIPE", f"{RECIPE_HELP} A run here needs no FILE.")],
    file: Annotated[str | None, argument("FILE", _FILE_HELP)] = None,
    *,
    overrides: Overrides,
    steps: StepList = None,
    held_out: HeldOut = False,
    summary: Annotated[bool, flag("--summary", "Print only how a run's rewards would change.")] = False,
    as_json: Annotated[bool, flag("--json", "Print only that summary, as JSON.")] = False,
) -> None:
    """Grade existing completions, or a run's old samples, with a reward."""
    from pawl.pipelines.commands.score import scored_rows

    rows, comparison = scored_rows(recipe, file, overrides, parsed_steps(steps), held_out)
    is_summary = summary or as_json
    if is_summary and not comparison:
        raise InputError(f"--summary and --json compare with a run's stored rewards, and {file} is not a run")
    for row in rows:
        if not is_summary:
            print(json.dumps(row), flush=True)
    if comparison:
        result = comparison.summary()
        if is_summary:
            print_report(result, as_json, lambda: comparison_lines(result))
        else:
            print_note("\n".join(comparison_lines(result)))


def comparison_lines(result: dict[str, Any]) -> Iterator[str]:
    """Describe the `summary` of `pipelines.score`."""
    old, new, pairs = result["old"], result["new"], result["pairs"]
    yield f"The reward differs for {result['changed']} of {result['samples']} samples, in {result['groups']} groups."
    table = [("", "Old", "New"), ("Mean reward", _number(old["reward"]), _number(new["reward"]))]
    for name in old["components"] | new["components"]:
        before, after = (_number(side["components"].get(name)) for side in (old, new))
        table.append((f"  {shortened(name, 60)}", before, after))
    counts = {"groups_with_signal": "Groups with signal", "failed": "Failed", "declined": "Does not apply"}
    table += [(label, str(old[name]), str(new[name])) for name, label in counts.items() if old[name] or new[name]]
    yield from aligned(table, has_heading=True)
    yield f"Groups that gain signal: {result['groups_gaining_signal']}; that lose it: {result['groups_losing_signal']}."
    yield (
        f"Rank agreement within groups: {_number(result['rank_agreement'])}. Pairs in the same order: "
        f"{pairs['same_order']}; reversed: {pairs['reversed']}; newly tied: {pairs['newly_tied']}; "
        f"newly ordered: {pairs['newly_ordered']}."
    )
    if result["first_error"]:
        yield f"The first failure: {shortened(result['first_error'])}"
    if result["largest_changes"]:
        yield "The largest changes:"
    for line in result["largest_changes"]:
        change = f"{_number(line['old_reward'])} -> {_number(line['reward'])}"
        yield f"  step {line['step']}, sample {line['id']}: {change} for {shortened(line['completion'], 120)}"


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"
