"""The README of an exported model: what it was made from, in a form that the Hub shows."""

from pathlib import Path
from typing import Any

import yaml

from pawl.components.recipe.presets import stated_keys
from pawl.components.recipe.schema import Recipe
from pawl.components.storage.lineage import fixed_settings, reward_at

_SHOWN_METRICS = ("train/reward", "train/loss", "validation/accuracy", "validation/loss")


def model_card(recipe: Recipe, lineage: dict[str, Any], metrics: list[dict[str, Any]], step: int) -> str:
    """`metrics` are the run's lines through `step`. It names no folder of the machine that trained it."""
    kind, commit = recipe.algorithm.type, lineage["model_commit"]
    base = recipe.model.name if commit else Path(recipe.model.name).name
    reads_images = "image processor" in lineage["hashes"]
    task = "image-text-to-text" if reads_images else "text-generation"
    header = {
        "library_name": "transformers",
        "pipeline_tag": "text-classification" if kind == "reward_model" else task,
        "tags": ["pawl", kind, *["lora"] * bool(recipe.model.lora)],
        **({"base_model": base} if commit else {}),
    }
    sources = {"run": lineage["run_id"], **({"base model's commit": commit} if commit else {})}
    for index, teacher in enumerate(lineage.get("teachers", [])):
        sources[f"teacher {index}"] = teacher["name"] if teacher["commit"] else Path(teacher["name"]).name
    sources |= {f"SHA-256 of the {name}": value for name, value in lineage["hashes"].items()}
    sources["SHA-256 of the validation data"] = lineage["validation_data"]
    if recipe.on_policy:
        sources["reward"], sources["SHA-256 of the reward"] = reward_at(lineage, step)
    if parent := lineage.get("parent"):
        sources["forked from"] = f"{parent['run_id']} at step {parent['step']}"
        hashes = parent["hashes"].items()
        sources |= {f"SHA-256 of the parent's {name}": x for name, x in hashes if x != lineage["hashes"].get(name)}
    if parent and step <= parent["step"]:
        sources["note"] = "these weights are the parent's, and the fork's own data and code had no part in them"
    stated = tuple(f"{key}." for key in (*stated_keys(recipe), "algorithm.type", "train.optimizer.lr"))
    settings = {key: value for key, value in fixed_settings(recipe).items() if f"{key}.".startswith(stated)}
    latest = {
        name: (line["step"], line[name]) for line in metrics for name in _SHOWN_METRICS if line.get(name) is not None
    }
    sections = [
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---",
        f"# {base}, after {step} steps of {kind}",
        "Trained with Pawl." + " The adapters are merged in, and are also in `adapter/`." * bool(recipe.model.lora),
        _table("Lineage", {name: f"`{value}`" for name, value in sources.items() if value}),
        _table("Metrics", {f"`{name}`": f"{value:.4g} at step {at}" for name, (at, value) in sorted(latest.items())}),
        f"## Settings\n\nThose that decide the maths and are not defaults.\n\n````yaml\n{yaml.safe_dump(settings)}````",
        _table("Versions", {name: version for name, version in lineage["versions"].items() if version}),
    ]
    return "\n\n".join(sections) + "\n"


def _table(title: str, rows: dict[str, str]) -> str:
    return "\n".join(
        [f"## {title}\n", "| | |", "|---|---|", *(f"| {name} | {value} |" for name, value in rows.items())]
    )
