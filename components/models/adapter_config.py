"""The layers that get adapters, as peft's configuration: from the recipe, or from a stored adapter."""

import warnings
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from peft import LoraConfig, get_peft_model
from torch import nn

from pawl.components.config.lora import ALL_LINEAR, LoraSettings
from pawl.components.errors import InputError, brief
from pawl.components.models.adapter_files import CONFIG_FILE, KEY
from pawl.components.models.offline_import import import_bitsandbytes
from pawl.components.models.weight_files import read_mapping

_LAYOUT = (
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "modules_to_save", "fan_in_fan_out"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
)
_VARIANTS = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "layer_replication", "alora_invocation_tokens"),
    *("arrow_config", "kasa_config"),
)
_KEEPS_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # The values of peft's `init_lora_weights`.
_READ_BY_MAMBA = ("out_proj", "x_proj", "dt_proj")  # Mamba's kernels take these weights, and would skip an adapter.


def embedding_layers(module: Any) -> dict[str, Any]:
    """Return the input embeddings and, unless the model is a classifier, the output layer, by name."""
    names = {part: name for name, part in module.named_modules()}
    return {names[x]: x for x in (module.get_input_embeddings(), module.get_output_embeddings()) if x is not None}


def layout_of_recipe(module: Any, settings: LoraSettings, frozen: Sequence[str]) -> dict[str, Any]:
    """Return the arguments of peft's configuration. The `frozen` modules get no adapters."""
    targets = () if settings.target_modules in (ALL_LINEAR, (ALL_LINEAR,)) else settings.target_modules
    layers, fused = dict(module.named_modules()), [name for name, x in module.named_parameters() if x.ndim == 3]
    experts = [ending for ending in targets if not _has(layers, ending) and _has(fused, ending)]
    for key, endings in (("target_modules", targets), ("exclude_modules", settings.exclude_modules)):
        for ending in endings:
            if not _has(layers, ending) and ending not in experts:
                raise InputError(f"the model has no layer whose name ends in {ending}", key=f"model.lora.{key}")
    return {
        "r": settings.rank,
        "lora_alpha": settings.alpha,
        "target_modules": _unwrapped(layers, [x for x in targets if x not in experts]) if targets else ALL_LINEAR,
        "target_parameters": experts or None,
        "exclude_modules": [*_unwrapped(layers, settings.exclude_modules), *frozen] or None,
        "modules_to_save": list(embedding_layers(module)) if settings.train_embeddings else None,
    }


def layout_of_adapter(folder: Path) -> dict[str, Any]:
    """Return the arguments of a stored adapter's configuration. Refuse any adapter but plain LoRA."""
    stored = read_mapping(folder / CONFIG_FILE)
    if stored.get("peft_type") != "LORA":
        raise InputError(f"it is an adapter of type {stored.get('peft_type')}, and not LoRA", key=KEY)
    refused = [name for name in _VARIANTS if stored.get(name)] + ["bias"] * (stored.get("bias", "none") != "none")
    refused += ["init_lora_weights"] * (stored.get("init_lora_weights", True) not in _KEEPS_THE_BASE)
    if refused:
        hint = "Merge it into its model with peft, and train the result."
        raise InputError(f"it has {refused[0]}={stored[refused[0]]}, and Pawl trains plain LoRA", key=KEY, hint=hint)
    return {name: stored[name] for name in _LAYOUT if name in stored}


def trained_tokens_of_adapter(module: Any, folder: Path) -> dict[str, list[int]]:
    """Return the ids whose rows a stored adapter replaces, by the name of the embeddings or the output layer."""
    stored, layers = read_mapping(folder / CONFIG_FILE).get("trainable_token_indices") or {}, embedding_layers(module)
    by_ending = stored if isinstance(stored, dict) else {next(iter(layers)): stored}
    return {name: ids for name in layers for ending, ids in by_ending.items() if _has([name], ending)}


def inject(module: Any, layout: dict[str, Any], key: str) -> Any:
    """Add peft's layers to the module in place, and return peft's model. An error names the recipe's `key`."""
    import_bitsandbytes()  # peft is about to import it.
    embeddings = embedding_layers(module)
    is_tied = len({id(layer.weight) for layer in embeddings.values()}) < len(embeddings)
    ties = is_tied and any(_has(embeddings, ending) for ending in layout.get("modules_to_save") or ())
    task = "SEQ_CLS" if hasattr(module, "score") else "CAUSAL_LM"
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft finds GPT-2's transposed layers by itself.
        try:
            return get_peft_model(module, LoraConfig(task_type=task, ensure_weight_tying=ties, **layout)).eval()
        except (ValueError, TypeError) as error:
            excluded = layout.get("exclude_modules") or []
            if "Mamba" in str(error) and layout["target_modules"] == ALL_LINEAR and _READ_BY_MAMBA[0] not in excluded:
                return inject(module, layout | {"exclude_modules": [*excluded, *_READ_BY_MAMBA]}, key)
            raise InputError(brief(error), key=key) from None


def in_fixed_order(config: Any) -> None:
    """Sort the configuration's sets, which peft would write in another order in each process."""
    for name in (field.name for field in fields(config)):
        if isinstance(value := getattr(config, name), set):
            setattr(config, name, sorted(value))


def _unwrapped(layers: dict[str, Any], endings: Sequence[str]) -> list[str]:
    """Replace an ending with full names if it matches a mere wrapper of a linear layer, as in Gemma 4's tower."""

    def inner(name: str) -> str:
        children = dict(layers[name].named_children())
        wraps = [type(x) for x in children.values()] == [nn.Linear] and not layers[name]._parameters
        return ".".join([name, *children]) if wraps else name

    matches = {ending: [name for name in layers if _has([name], ending)] for ending in endings}
    resolved = {ending: list(map(inner, names)) for ending, names in matches.items()}
    return [name for x in endings for name in ([x] if resolved[x] == matches[x] else resolved[x])]


def _has(names: Any, ending: str) -> bool:
    return any(f".{name}".endswith(f".{ending}") for name in names)
