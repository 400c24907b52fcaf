"""The files of an exported model besides its weights.

The tokenizer, the template and the stop tokens make stock libraries use the model as it was trained. The model card
is a README for the Hub that says what the model was made from.
"""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from pawl.components.chat.rendering import with_defaults
from pawl.components.config.lora import LoraSettings
from pawl.components.config.schema import Recipe
from pawl.components.images.formats import copy_processor_files
from pawl.components.metrics.sample_scores import with_display_names
from pawl.components.models.edited_folders import restore_stated_config
from pawl.components.models.files import ModelInfo, load_tokenizer, open_format, write_pad_token, write_stop_tokens
from pawl.components.recipe.presets import stated_keys
from pawl.components.recipe.resume_rules import fixed_settings
from pawl.components.storage.run_records import Lineage

_SHOWN_METRICS = ("train/reward", "train/loss", "validation/accuracy", "validation/reward", "validation/loss")


def complete_model_folder(folder: Path, recipe: Recipe, model: ModelInfo) -> None:
    """Add the tokenizer, the template and the stop tokens, or a reward model's pad token, to an exported model."""
    if recipe.algorithm.spec.model_head == "score":
        write_pad_token(folder, model.pad_token_id)
    restore_stated_config(folder, model.files.local_release(), recipe.model.config_overrides)
    _write_prompting(folder, recipe, model)


def complete_adapter_folder(folder: Path, recipe: Recipe, model: ModelInfo) -> None:
    """Add the tokenizer, the template and the stop tokens, any of which may differ from the base model's."""
    if recipe.algorithm.spec.model_head != "score":
        for file in model.files.local_folder().glob("generation_config.json"):
            shutil.copyfile(file, folder / file.name)
    _write_prompting(folder, recipe, model)


def _write_prompting(folder: Path, recipe: Recipe, model: ModelInfo) -> None:
    tokenizer = load_tokenizer(model.tokenizer_files, recipe.model)
    if recipe.algorithm.spec.model_head == "score":
        tokenizer.pad_token_id, tokenizer.padding_side = model.pad_token_id, "right"
    else:
        write_stop_tokens(folder, (*model.stop_token_ids, *recipe.rollout.stop_token_ids))
    tokenizer.chat_template = _with_defaults(tokenizer.chat_template, tokenizer, recipe.model.chat_template_kwargs)
    tokenizer.save_pretrained(folder)
    if image_format := open_format(recipe.model, source := model.files.local_folder()):
        image_format.save(source, folder)
    else:
        copy_processor_files(source, folder)


def _with_defaults(template: Any, tokenizer: Any, kwargs: dict[str, Any]) -> Any:
    """Make the template arguments of training the defaults of a template, or of each in a mapping of named ones."""
    if isinstance(template, dict):
        return {name: _with_defaults(each, tokenizer, kwargs) for name, each in template.items()}
    return template and with_defaults(template, kwargs, {*tokenizer.special_tokens_map, "documents"})


def model_card(
    recipe: Recipe, lineage: Lineage, metrics: list[dict[str, Any]], step: int, adapter_only: bool = False
) -> str:
    """Return the card's text, which names no local folder. `metrics` are the run's lines through `step`."""
    kind, commit, lora = recipe.algorithm.type, lineage.model_commit, recipe.model.lora
    base = recipe.model.name if commit else Path(recipe.model.name).name
    task = "image-text-to-text" if "image processor" in lineage.hashes else "text-generation"
    header = {
        "library_name": "peft" if adapter_only else "transformers",
        "pipeline_tag": "text-classification" if recipe.algorithm.spec.model_head == "score" else task,
        "tags": ["pawl", kind, "lora"] if lora else ["pawl", kind],
        **({"base_model": base} if commit else {}),
    }
    stated = tuple(f"{key}." for key in (*stated_keys(recipe), "algorithm.type", "train.optimizer.lr"))
    settings = yaml.safe_dump({key: x for key, x in fixed_settings(recipe).items() if f"{key}.".startswith(stated)})
    sections = [
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---",
        f"# {base}, after {step} steps of {kind}",
        " ".join(["Trained with Pawl.", *(_on_adapters(lora, adapter_only) if lora else ())]),
        _table("Lineage", {name: f"`{value}`" for name, value in _sources(recipe, lineage, step).items() if value}),
        _table("Metrics", _latest_metrics(lineage, metrics, step)),
        f"## Settings\n\nThese settings affect training and differ from the defaults.\n\n````yaml\n{settings}````",
        _table("Versions", {name: version for name, version in lineage.versions.items() if version}),
    ]
    return "\n\n".join(sections) + "\n"


def _on_adapters(lora: LoraSettings, adapter_only: bool) -> Iterator[str]:
    yield "These are LoRA adapters." if adapter_only else "The adapters are merged in, and are also in `adapter/`."
    if lora.base == "nf4":
        yield "They belong on the base model in NF4, without double quantisation."
    if lora.new_tokens:
        yield "They need the base model's embeddings to be at least as large as this tokenizer."


def _sources(recipe: Recipe, lineage: Lineage, step: int) -> dict[str, str | None]:
    sources = {"run": lineage.run_id, "base model's commit": lineage.model_commit}
    for index, teacher in enumerate(lineage.teachers):
        sources[f"teacher {index}"] = teacher.name if teacher.commit else Path(teacher.name).name
    sources |= {f"SHA-256 of the {name}": value for name, value in lineage.hashes.items()}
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
