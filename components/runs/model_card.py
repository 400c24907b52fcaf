"""An export's README for the Hub, which says what the model was made from. It holds no local path and no secret."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from pawl.components.config.lora import LoraSettings
from pawl.components.config.schema import Recipe
from pawl.components.core.files import hash_file
from pawl.components.metrics.sample_scores import with_display_names
from pawl.components.models.files import model_digest
from pawl.components.recipe.keys import is_secret_option
from pawl.components.recipe.presets import stated_keys
from pawl.components.recipe.resume_rules import fixed_settings
from pawl.components.secrets import MASK, masked
from pawl.components.storage.run_records import Lineage

_SHOWN_METRICS = ("train/reward", "train/loss", "validation/accuracy", "validation/reward", "validation/loss")
# A lineage calls the inputs of training "the model" and "the tokenizer", which on a card would mean the export's.
_OF_THE_BASE = {"model": "base model", "tokenizer": "tokenizer in training"}
_FOLDERS = re.compile(r"(?:file://|(?<![\w:/.<})\]])~?)(?:/[\w.@+-]+)+/(?=[\w.*@+-])")


def model_card(
    recipe: Recipe, lineage: Lineage, metrics: list[dict[str, Any]], step: int, folder: Path, precision: str
) -> str:
    """Return the card of the model or the adapters in `folder`. `metrics` are the run's lines through `step`."""
    kind, commit, lora = recipe.algorithm.type, lineage.model_commit, recipe.model.lora
    adapter_only = not (folder / "config.json").exists()
    base = recipe.model.name if commit else Path(recipe.model.name).name
    task = "image-text-to-text" if "image processor" in lineage.hashes else "text-generation"
    header = {
        "library_name": "peft" if adapter_only else "transformers",
        "pipeline_tag": "text-classification" if recipe.algorithm.spec.model_head == "score" else task,
        "tags": ["pawl", kind, "lora"] if lora else ["pawl", kind],
        **({"base_model": base} if commit else {}),
    }
    stated = tuple(f"{key}." for key in (*stated_keys(recipe), "algorithm.type", "train.optimizer.lr"))
    shown = {key: _public(x, key) for key, x in fixed_settings(recipe).items() if f"{key}.".startswith(stated)}
    settings = yaml.safe_dump(shown)
    about = [f"Trained with Pawl, and stored in {precision}.", *(_on_adapters(lora, adapter_only) if lora else ())]
    sections = [
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---",
        f"# {base}, after {step} steps of {kind}",
        " ".join(about),
        _table("Weights", {name: f"`{value}`" for name, value in _own_hashes(folder, adapter_only).items()}),
        _table("Lineage", {name: f"`{value}`" for name, value in _sources(recipe, lineage, step).items() if value}),
        _table("Metrics", _latest_metrics(lineage, metrics, step)),
        f"## Settings\n\nThese settings affect training and differ from the defaults.\n\n````yaml\n{settings}````",
        _table("Versions", {name: version for name, version in lineage.versions.items() if version}),
    ]
    return "\n\n".join(sections) + "\n"


def _public(value: Any, key: str) -> Any:
    """Return a setting without its secrets, and with each local path cut down to its last part."""
    if isinstance(value, dict):
        return {name: _public(item, f"{key}.{name}") for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_public(item, key) for item in value]
    if not isinstance(value, str):
        return value
    if is_secret_option(key):
        return MASK
    is_path = value.startswith(("/", "~/", "../")) and "/" in value[1:] and "\n" not in value
    return masked(Path(value).name if is_path else _FOLDERS.sub("", value))


def _own_hashes(folder: Path, adapter_only: bool) -> dict[str, str]:
    """Return the hashes that `sha256sum` gives, and the one that the lineage of a run from this model would have."""
    files = sorted([*folder.glob("model*.safetensors"), *folder.glob("**/adapter_model.safetensors")])
    hashes = {f"SHA-256 of `{file.relative_to(folder)}`": hash_file(file) for file in files}
    return hashes if adapter_only else {"SHA-256 of this model, with its config.json": model_digest(folder)} | hashes


def _on_adapters(lora: LoraSettings, adapter_only: bool) -> Iterator[str]:
    yield "These are LoRA adapters." if adapter_only else "The adapters are merged in, and are also in `adapter/`."
    if lora.base == "nf4":
        yield "They belong on the base model in NF4, without double quantisation."
    if lora.new_tokens:
        yield "They need the base model's embeddings to be at least as large as this tokenizer."


def _sources(recipe: Recipe, lineage: Lineage, step: int) -> dict[str, str | None]:
    sources = {"run": lineage.run_id, "base model's commit": lineage.model_commit}
    for key, source in lineage.source_runs.items():
        sources[f"run in `{key}`"] = f"{source.run_id} at step {source.step}"
    for index, teacher in enumerate(lineage.teachers):
        sources[f"teacher {index}"] = teacher.name if teacher.commit else Path(teacher.name).name
    sources |= {f"SHA-256 of the {_OF_THE_BASE.get(name, name)}": value for name, value in lineage.hashes.items()}
    sources["SHA-256 of the validation data"] = lineage.validation_data
    if recipe.on_policy:
        sources |= {"reward": lineage.reward_at(step).function, "SHA-256 of the reward": lineage.reward_at(step).sha256}
    if parent := lineage.parent:
        sources["forked from"] = f"{parent.run_id} at step {parent.step}"
        sources |= {f"SHA-256 of the parent's {k}": x for k, x in parent.hashes.items() if x != lineage.hashes.get(k)}
        if step <= parent.step:
            sources["note"] = "these weights are the parent's, and the fork's own data and code had no part in them"
    return sources


def _latest_metrics(lineage: Lineage, metrics: list[dict[str, Any]], step: int) -> dict[str, str]:
    """Return the metrics of the last step, and of the last validation if that had the same reward as `step`."""
    validated = [line for line in metrics if "validation/samples" in line][-1:]
    lines = [line for line in validated if max(line["step"], 1) >= lineage.reward_at(step).from_step]
    lines += metrics[-1:]
    latest = {name: (line["step"], x) for line in lines for name, x in with_display_names(line).items()}
    shown = {name: latest[name] for name in _SHOWN_METRICS if name in latest and latest[name][1] is not None}
    return {f"`{name}`": f"{value:.4g} at step {at}" for name, (at, value) in sorted(shown.items())}


def _table(title: str, rows: dict[str, str]) -> str:
    return f"## {title}\n\n| | |\n|---|---|" + "".join(f"\n| {name} | {value} |" for name, value in rows.items())
