"""What `pawl check` prints."""

import textwrap
from collections.abc import Iterator
from typing import Any

_OPEN, _CLOSE = "[[", "]]"
_SHOWN_CHARACTERS = 2000  # Of each run of the example.


def report_lines(result: dict[str, Any]) -> Iterator[str]:
    """`result` is what `pipelines.check` returns, which has only the parts that were checked."""
    if "nemo_rl" in result:
        yield from _translation_lines(result["nemo_rl"])
    if "layout" in result:
        yield f"Model:       {result['recipe']['model']['name']}"
        yield from _layout_lines(result["layout"])
    if "data" in result:
        yield from _data_lines(result, result["data"])


def _translation_lines(report: dict[str, Any]) -> Iterator[str]:
    yield f"This is a NeMo RL recipe, of which {len(report['mapped'])} keys are mapped. `pawl import` shows to what."
    for reason, keys in report["no_effect"].items():
        yield f"\nNo effect on the result ({reason}):"
        yield from textwrap.wrap(
            " ".join(keys), 120, initial_indent="  ", subsequent_indent="  ", break_long_words=False
        )
    yield from (f"\nUnlike NeMo RL, {difference}." for difference in report["differences"])
    yield ""


def _layout_lines(pools: dict[str, Any]) -> Iterator[str]:
    for name, pool in pools.items():
        degrees = "".join(f", {key} {degree}" for key, degree in pool.get("degrees", {}).items() if degree > 1)
        yield f"{name.title() + ':':13}{pool['devices']} device{'s' * (pool['devices'] > 1)}{degrees}"
        parts = ", ".join(f"{part} {size / 1e9:.1f}" for part, size in pool["parts"].items())
        yield f"             about {pool['bytes_per_device'] / 1e9:.1f} GB of memory a device: {parts}"


def _data_lines(result: dict[str, Any], data: dict[str, Any]) -> Iterator[str]:
    trained = data["trained_tokens"]
    tokens = (
        f"{data['train_tokens']} tokens ({trained} trained)" if trained else f"{data['train_tokens']} prompt tokens"
    )
    yield f"Training:    {data['train_rows']} rows, {tokens}, {result['steps']} steps"
    if len(data["sources"]) > 1:
        for source in data["sources"]:
            yield f"             {source['share']:.1%} of the draws from {source['name']} ({source['rows']} rows)"
    yield f"Validation:  {data['validation_rows']} rows, {data['overlap_rows']} with a prompt that is also in training"
    yield f"Lengths:     {', '.join(f'{name} {value}' for name, value in data['lengths'].items())} tokens"
    yield f"Duplicates:  {data['duplicate_rows']} training rows repeat an earlier one"
    yield f"Over-long:   {data['dropped_rows']} rows dropped, {data['shortened_rows']} shortened"
    if data["malformed_rows"]:
        yield f"Malformed:   {data['malformed_rows']} rows dropped"

    titles = ["row"] if len(data["example"]) == 1 else ["chosen answer", "rejected answer"]
    legend = f", with {_OPEN}trained tokens{_CLOSE}" if trained else ""
    for title, runs in zip(titles, data["example"], strict=True):
        yield f"\nThe first {title}, as the model reads it{legend}:\n"
        yield "".join(f"{_OPEN}{_shown(x['text'])}{_CLOSE}" if x["trained"] else _shown(x["text"]) for x in runs)
    yield ""
    yield from result["notes"]


def _shown(text: str) -> str:
    """A dataset may hold anything, terminal escapes included."""
    if len(text) > _SHOWN_CHARACTERS:
        text = f"{text[: _SHOWN_CHARACTERS // 2]} (...) {text[-_SHOWN_CHARACTERS // 2 :]}"
    return "".join(char if char.isprintable() or char in "\n\t" else ascii(char)[1:-1] for char in text)
