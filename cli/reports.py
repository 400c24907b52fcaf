"""The text in which commands report their results.

Functions import what is heavy themselves, since `pawl --help` loads this module.
"""

import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pawl.cli.output import aligned, field_lines
from pawl.components.core.handles import Metrics

_OPEN, _CLOSE = "[[", "]]"  # These enclose the example's trained tokens.
_SHOWN_CHARACTERS = 2000  # A longer span of the example is shown without its middle.
_ROW_KINDS = {"one_to_one": "lead to one token", "to_several": "lead to several", "to_none": "lead nowhere"}
_SECTIONS = ("validation", "against")
_LEADING = ("samples", "graded_rows", "accuracy", "reward", "loss", "pass@", "majority@")
_HIDDEN = ("accuracy_low", "accuracy_high", "reward_low", "reward_high", "pass_k", "correct_samples")


def check_lines(result: dict[str, Any]) -> Iterator[str]:
    """Describe the result of `pipelines.check`, which holds only the parts that were checked."""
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
        yield from map(_printable, result["notes"])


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
        texts = ((_printable(span["text"]), span["trained"]) for span in spans)
        yield "".join(f"{_OPEN}{text}{_CLOSE}" if is_trained else text for text, is_trained in texts)
    yield ""


def _printable(text: str) -> str:
    """Shorten text and escape its control characters. A dataset may hold anything, including terminal escapes."""
    if len(text) > _SHOWN_CHARACTERS:
        text = f"{text[: _SHOWN_CHARACTERS // 2]} (...) {text[-_SHOWN_CHARACTERS // 2 :]}"
    return "".join(char if char.isprintable() or char in "\n\t" else ascii(char)[1:-1] for char in text)


def projection_lines(result: dict[str, Any]) -> list[str]:
    """Describe the result of `pipelines.build_projection` or `pipelines.show_projection`."""
    return [*field_lines(_projection_fields(result)), "", *aligned(map(_projection_cells, result["rows"]), gap=2)]


def _projection_fields(result: dict[str, Any]) -> Iterator[tuple[str, str]]:
    student, teacher, coverage = result["student"], result["teacher"], result["coverage"]
    yield "Matrix", f"{result['file']}, [{student['tokens']}, {result['top_k']}], SHA-256 {result['sha256'][:16]}"
    if result["format"] != "pawl":
        yield "", "The file is in NeMo RL's format, which has no hashes of the tokenizers."
    yield "Student", f"{student['name']}, {student['tokens']} tokens"
    for kind, words in _ROW_KINDS.items():
        yield "", f"{coverage[kind]} ({coverage[kind] / student['tokens']:.1%}) {words}"
    yield "Teacher", f"{teacher['name']}, {teacher['tokens']} tokens"
    reached = coverage["teacher_tokens_reached"]
    yield "", f"{reached} ({reached / teacher['tokens']:.1%}) are reached"


def _projection_cells(row: dict[str, Any]) -> list[str]:
    targets = ", ".join(f"{target['text']!r} {target['weight']:.3g}" for target in row["to"])
    return [str(row["id"]), repr(row["text"]), f"-> {targets or 'nothing'}"]


def print_result(run: dict[str, Any]) -> None:
    """Print a held-out sample from before and after training, the run's status, and where the UIs are."""
    from pawl.pipelines.commands.status import before_and_after
    from pawl.pipelines.commands.ui import where_to_look

    print()
    if pair := before_and_after(run):
        gained = pair[1]["reward"] > pair[0]["reward"]
        heading = "The held-out prompt that gained most" if gained else "No held-out prompt gained. One of them"
        print(f"{heading}: {_shortened(pair[0]['prompt'])}")
        for label, row in zip(("before", "after"), pair, strict=True):
            print(f"  {label:6} (reward {row['reward']:g}): {_shortened(row['completion'])}")
        print()
    print(*field_lines([*_status_fields(run), *where_to_look(Path(run["run_dir"])).items()]), sep="\n")


def status_lines(run: dict[str, Any]) -> list[str]:
    """Describe the result of `pipelines.status`."""
    return field_lines(_status_fields(run))


def verify_lines(result: dict[str, Any]) -> Iterator[str]:
    """Describe the result of `pipelines.verify`. A run that does not verify is reported as an error instead."""
    if result["faults"]:
        return
    yield "Every file matches its hash."
    step, compared = result["replayed_step"], ", ".join(result["compared"])
    if result["check"] == "exact":
        yield f"Step {step} reproduces bit for bit: {compared}."
    elif result["check"] == "tolerance":
        yield f"Step {step} agrees within a tolerance, from its stored samples: {compared}."
        yield f"It was not compared bit for bit, because {result['reason']}."
    elif "reason" in result:
        yield f"No step was done again, because {result['reason']}."


def _status_fields(run: dict[str, Any]) -> Iterator[tuple[str, str]]:
    from pawl.components.runs.forks import as_ranges
    from pawl.pipelines.commands.status import trend

    yield "Run", run["run_dir"]
    yield "State", f"{run['state']} at step {run['step']} of {run['total_steps']}"
    if run["error"]:
        yield "Error", run["error"]
    if (reward := run["metrics"].get("train/reward")) is not None:
        yield "Reward", f"{reward:.3f}"
    if found := trend(run):
        rows = ", on the {} of {} rows that were graded".format(*found.rows) if found.rows else ""
        for name, values in found.metrics.items():
            points = (f"{value:.3f} (step {step})" for value, step in zip(values, found.steps, strict=True))
            yield "Validation", f"{name} {' -> '.join(points)}{rows if name in ('accuracy', 'reward') else ''}"
        if found.changes:
            yield "", f"Other validations are not comparable: the {' and the '.join(found.changes)} changed."
    yield "Checkpoints", ", ".join(f"step {step}" for step in run["checkpoints"]) or "none"
    yield "Can fork at", as_ranges(run["fork_steps"])
    if run["parent"]:
        yield "Forked from", f"{run['parent']['run_dir']} at step {run['parent']['step']}"
    yield from ((key.title(), run[key]) for key in ("model", "adapter") if run[key])


def _shortened(text: str, limit: int = 400) -> str:
    """Return text as one short printable line. A model may write anything, including terminal escapes."""
    line = "".join(char if char.isprintable() else " " for char in text)
    return line if len(line) <= limit else f"{line[: limit // 2]} [...] {line[-limit // 2 :]}"


def evaluation_report(metrics: Metrics, models: Sequence[str]) -> str:
    """Describe the result of `pipelines.evaluate`. `models` names the one or two models that were scored."""
    from pawl.components.metrics.sample_scores import with_display_names

    metrics, sections = with_display_names(metrics), _SECTIONS[: len(models)]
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
    return "\n".join(lines)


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
