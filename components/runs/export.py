"""The files of an exported model besides its weights, which make stock libraries use it as it was trained."""

import json
import shutil
from pathlib import Path
from typing import Any

from pawl.components.chat.rendering import with_defaults
from pawl.components.config.schema import Recipe
from pawl.components.images.formats import copy_processor_files
from pawl.components.models.edited_folders import restore_stated_config
from pawl.components.models.files import ModelInfo, load_tokenizer, open_format, write_pad_token, write_stop_tokens
from pawl.components.models.weight_files import read_mapping

_DTYPE_KEYS = ("dtype", "torch_dtype")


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


def state_precision(folder: Path, precision: str) -> None:
    """Make every part of an export's config.json name the precision of its weights, and no folder of this machine."""

    def stated(part: dict[str, Any]) -> dict[str, Any]:
        return {
            name: stated(x) if isinstance(x, dict) else precision if name in _DTYPE_KEYS and x else x
            for name, x in part.items()
            if not (name == "_name_or_path" and str(x).startswith("/"))
        }

    config = read_mapping(folder / "config.json")
    changed = stated(config) | ({} if any(map(config.get, _DTYPE_KEYS)) else {"dtype": precision})
    if changed != config:
        (folder / "config.json").write_text(json.dumps(changed, indent=2) + "\n")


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
