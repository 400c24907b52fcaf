"""`pawl check`, and the text of its result."""

import textwrap
from collections.abc import Iterator
from typing import Annotated, Any

from typer import Context

from pawl import pipelines
from pawl.cli.app import TRAINING, command
from pawl.cli.output import field_lines, print_report, printable
from pawl.cli.parameters import Json, Overrides, RecipeName, flag

_OPEN, _CLOSE = "[[", "]]"  # These enclose the example's trained tokens.


@command("pawl check recipe.yaml model.max_length=2048", TRAINING)
def check(
    context: Context,
    recipe: RecipeName,
    overrides: Overrides,
    recipe_only: Annotated[bool, flag("--recipe-only", "Open no model and no data.")] = False,
    layout_only: Annotated[bool, flag("--layout-only", "Estimate memory from the model's config alone.")] = False,
    as_json: Json = False,
) -> None:
    """Validate a recipe and its data, or all stages of a pipeline, without starting a run."""
    if recipe_only and layout_only:
        context.fail("--recipe-only and --layout-only cannot be used together.")
    result = pipelines.check(recipe, *overrides, recipe_only=recipe_only, layout_only=layout_only)
    checked = result.get("stages", {"": result}).values()
    is_doubtful = any(trial["error"] for each in checked for trial in each.get("rewards", ()))
    verdict = "has sound settings and rows, but its reward gave no grade: see above" if is_doubtful else "is valid"
    print_report(result, as_json, lambda: [*check_lines(result), f"{recipe} {verdict}."])


def check_lines(result: dict[str, Any]) -> Iterator[str]:
    """Describe the result of `pipelines.check`, which holds only the parts that were checked."""
    for name, stage in result.get("stages", {}).items():
        yield from _stage_lines(name, stage)
    if "nemo_rl" in result:
        yield from _translation_lines(result["nemo_rl"])
    if "layout" in result:
        fields = [("Model", result["recipe"]["model"]["name"]), *_layout_fields(result["layout"])]
        if "data" in result:
            fields += [*_data_fields(result["data"], result["steps"]), *_reward_fields(result["rewards"])]
        yield from field_lines(fields)
        yield from result["slow_paths"]
    if "data" in result:
        yield from _example_lines(result["data"])
        yield from map(printable, result["notes"])


def _stage_lines(name: str, stage: dict[str, Any]) -> Iterator[str]:
    if scored := stage["evaluate"]:
        rows = f" on {stage['rows']} rows" if "rows" in stage else ""
        yield f"Stage {name} evaluates {' against '.join(scored.values())}{rows}."
        yield from field_lines(_reward_fields(stage.get("rewards", [])))
        yield from map(printable, stage.get("notes", ()))
    else:
        yield f"Stage {name} runs {stage['recipe']['algorithm']['type']} from {stage['recipe']['model']['name']}."
        yield from check_lines(stage)
    if stage["needs"] and stage.keys() & {"layout", "rows"}:
        yield f"For this check, the base model stood in for the weights of {' and '.join(stage['needs'])}."
    yield ""


def _translation_lines(report: dict[str, Any]) -> Iterator[str]:
    yield f"This is a NeMo RL recipe, of which {len(report['mapped'])} keys are mapped. `pawl import` shows to what."
    for reason, keys in report["no_effect"].items():
        yield f"\nNo effect on the result ({reason}):"
        yield from (f"  {line}" for line in textwrap.wrap(" ".join(keys), 118, break_long_words=False))
    yield from (f"\nUnlike NeMo RL, {difference}." for difference in report["differences"])
    yield ""


def _layout_fields(pools: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for name, pool in pools.items():
        degrees = "".join(f", {key} {degree}" for key, degree in pool.get("degrees", {}).items() if degree > 1)
        yield name.title(), f"{pool['devices']} {'devices' if pool['devices'] > 1 else 'device'}{degrees}"
        parts = ", ".join(f"{part} {size / 1e9:.1f}" for part, size in pool["parts"].items())
        yield "", f"about {pool['bytes_per_device'] / 1e9:.1f} GB of memory a device: {parts}"
        if share := pool.get("share"):
            yield "", f"{share['option']} {share['fraction']} on a GPU of {share['gpu_bytes'] / 1e9:.0f} GB"


def _data_fields(data: dict[str, Any], steps: int) -> Iterator[tuple[str, str]]:
    measured, lengths = data["measured_rows"], ", ".join(f"{name} {x}" for name, x in data["lengths"].items())
    if measured == data["train_rows"]:
        kind = f"tokens ({data['trained_tokens']} trained)" if data["trained_tokens"] else "prompt tokens"
        tokens, scope = f"{data['train_tokens']} {kind}, ", ""
    else:  # Only a few episodes were played, so the total is unknown.
        tokens, scope = "", f", in the {measured} rows that were played"
    yield "Training", f"{data['train_rows']} rows, {tokens}{steps} steps"
    if len(data["sources"]) > 1:
        for source in data["sources"]:
            yield "", f"{source['share']:.1%} of the draws from {source['name']} ({source['rows']} rows)"
    yield "Validation", f"{data['validation_rows']} rows, {data['overlap_rows']} with a prompt that is also in training"
    yield "Lengths", f"{lengths} tokens{scope}" if measured else "unknown, since no episode was played"
    yield "Duplicates", f"{data['duplicate_rows']} training rows repeat an earlier one"
    yield "Over-long", f"{data['dropped_rows']} rows dropped, {data['shortened_rows']} shortened"
    if data["malformed_rows"]:
        yield "Malformed", f"{data['malformed_rows']} rows dropped"


def _reward_fields(trials: list[dict[str, Any]]) -> Iterator[tuple[str, str]]:
    for index, trial in enumerate(trials):
        if trial["completion"] is None:
            outcome = "not called, since a reward model is loaded only by a run"
        elif trial["reward"] is None:
            outcome = "not graded"
        else:
            parts = ", ".join(f"{name} {value:g}" for name, value in trial["components"].items())
            outcome = f"{trial['reward']:g}{parts and f' ({parts})'} for the made-up {trial['completion']!r:.100}"
        yield "" if index else "Reward", f"{trial['row']}: {outcome}"


def _example_lines(data: dict[str, Any]) -> Iterator[str]:
    titles = ["chosen answer", "rejected answer"] if len(data["example"]) == 2 else ["row"] * len(data["example"])
    legend = f", with {_OPEN}trained tokens{_CLOSE}" if data["trained_tokens"] else ""
    for title, spans in zip(titles, data["example"], strict=True):
        yield f"\nThe first {title}, as the model reads it{legend}:\n"
        texts = ((printable(span["text"]), span["trained"]) for span in spans)
        yield "".join(f"{_OPEN}{text}{_CLOSE}" if is_trained else text for text, is_trained in texts)
    yield ""
