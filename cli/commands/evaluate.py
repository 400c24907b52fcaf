"""`pawl eval`, and the table of its result."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any

from typer import Option

from pawl import pipelines
from pawl.cli.app import RESULTS, command
from pawl.cli.output import aligned, field_lines, print_report, printable
from pawl.cli.parameters import Json, Overrides, argument, option
from pawl.components.core.handles import Metrics

_SECTIONS = ("validation", "against")
_LEADING = ("samples", "graded_rows", "accuracy", "reward", "loss", "pass@", "majority@")
_HIDDEN = ("accuracy_low", "accuracy_high", "reward_low", "reward_high", "pass_k", "correct_samples")


@command("pawl eval runs/first --against base -k 8", RESULTS, name="eval")
def evaluate(
    source: Annotated[str, argument("SOURCE", "A recipe, run directory, checkpoint or model.")],
    overrides: Overrides,
    model: Annotated[str | None, option("MODEL", "A folder, Hub id, run or checkpoint.", "SOURCE's model")] = None,
    against: Annotated[str | None, option("MODEL", "A model to compare with. `base` is the recipe's.")] = None,
    data: Annotated[str | None, option("ROWS", "A file or Hub id.", "the recipe's held-out rows")] = None,
    k: Annotated[int | None, Option("-k", metavar="N", help="Samples per row, for pass@k and majority vote.")] = None,
    output: Annotated[str | None, option("FILE", "Also write the metrics here, as JSON.")] = None,
    samples: Annotated[str | None, option("FILE", "Write a JSON line for each sample here.")] = None,
    show: Annotated[int | None, option("N", "Show the answers to this many rows.", "4 after offline training")] = None,
    as_json: Json = False,
) -> None:
    """Score a model, a run or a checkpoint on held-out rows."""
    metrics = pipelines.evaluate(
        source, *overrides, model=model, against=against, data=data, k=k, output=output, samples=samples, show=show
    )
    print_report(metrics, as_json, lambda: [evaluation_report(metrics, [model or source, *filter(None, [against])])])


def evaluation_report(result: Mapping[str, Any], models: Sequence[str]) -> str:
    """Describe the result of `pipelines.evaluate`. `models` names the one or two models that were scored."""
    from pawl.components.metrics.sample_scores import with_display_names

    metrics = with_display_names({name: value for name, value in result.items() if name != "generations"})
    sections = _SECTIONS[: len(models)]
    has_accuracy, hidden = "validation/accuracy" in metrics, set(_HIDDEN)
    for name, twin in (("reward", "accuracy"), ("graded_rows", "samples")):
        if all(metrics.get(f"{x}/{name}") == metrics.get(f"{x}/{twin}") for x in sections):
            hidden.add(name)
    names = [key.removeprefix("validation/") for key in metrics if key.startswith("validation/")]
    ordered = dict.fromkeys(name for start in (*_LEADING, "") for name in names if name.startswith(start))
    table = [["", *models]]
    for name in (name for name in ordered if name not in hidden):
        label = _label(name, has_accuracy, len(models))
        table.append([label, *(_cell(metrics, f"{section}/{name}") for section in sections)])
    lines = aligned(table, has_heading=True)
    for measure in (x for x in ("accuracy", "reward", "loss", "teacher_gap") if x in ordered and x not in hidden):
        lines += _difference_lines(metrics, measure)
    if not has_accuracy and any(name.startswith(("rewards/", "logged/")) for name in names):
        lines.append("\nFor an accuracy, set environment.correct to the reward component that means correct.")
    texts = [line for each in result.get("generations", ()) for line in (*_generation_lines(each, models), "")]
    return "\n".join([*texts, *lines])


def _generation_lines(generation: Mapping[str, Any], models: Sequence[str]) -> list[str]:
    """Return a prompt with the answers to it, each as a block of text beside its label."""
    texts = [(name, generation[name]) for name in ("prompt", "expected", "rejected") if name in generation]
    for model, answer in zip(models, (generation, generation.get("against")), strict=False):
        if answer:
            texts.append((model, answer["completion"] + (" [cut off]" if answer["finish_reason"] == "length" else "")))
    blocks = ((label, printable(text).expandtabs().split("\n")) for label, text in texts)
    return field_lines(
        (("" if number else label), line) for label, lines in blocks for number, line in enumerate(lines)
    )


def _label(name: str, has_accuracy: bool, models: int) -> str:
    if name in ("accuracy", "reward"):
        return f"{name} (95% interval)"
    if name.startswith("pass@") and not has_accuracy:
        return f"a reward above 0 in {name.removeprefix('pass@')}"
    if name.startswith("majority@") and not has_accuracy:
        return f"reward of {name}"
    return {"samples": "rows", "graded_rows": "rows graded for both" if models > 1 else "rows graded"}.get(name, name)


def _difference_lines(metrics: Metrics, measure: str) -> Iterator[str]:
    from pawl.components.metrics.evaluation import SIGNIFICANCE

    prefix = f"difference/{measure}/"
    found = {key.removeprefix(prefix): x for key, x in metrics.items() if key.startswith(prefix) and x is not None}
    if "mean" in found:
        noise = "beyond" if found["permutation_p_value"] < SIGNIFICANCE else "within"
        yield (
            f"\nDifference in a row's {measure}: {found['mean']:+.3f} ({found['low']:+.3f} to {found['high']:+.3f}), "
            f"which is {noise} the noise (paired permutation test, p = {found['permutation_p_value']:.2g})."
        )
        yield (
            f"The first is higher on {found['rows_higher']} of {found['samples']} rows and lower on "
            f"{found['rows_lower']} (sign test, p = {found['p_value']:.2g})."
        )


def _cell(metrics: Metrics, key: str) -> str:
    value = metrics.get(key)
    text = "" if value is None else str(value) if isinstance(value, int) else f"{value:.3f}"
    return f"{text} ({metrics[f'{key}_low']:.3f} to {metrics[f'{key}_high']:.3f})" if f"{key}_low" in metrics else text
