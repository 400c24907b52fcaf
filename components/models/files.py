"""Functions that find a model's files, and read everything about the model except its weights."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pawl.components.chat.rendering import apply_template_setting
from pawl.components.chat.stop_tokens import with_turn_ends
from pawl.components.config.image_rules import image_keys, vision_model_conflicts
from pawl.components.config.images import ImageSettings, VisionSettings
from pawl.components.config.model import ModelSettings
from pawl.components.config.schema import Recipe
from pawl.components.core.files import digest_of, hash_file
from pawl.components.core.relocation import relocated
from pawl.components.errors import InputError, brief, is_disk_full
from pawl.components.images.formats import ImageFormat
from pawl.components.images.inputs import ImageInputs
from pawl.components.images.store import ImageStore
from pawl.components.models.adapter_files import require_its_tokens
from pawl.components.models.edited_folders import with_overrides, with_vocabulary
from pawl.components.models.families import family_of, model_types_with
from pawl.components.models.hub import download
from pawl.components.models.snapshots import find_snapshot
from pawl.components.models.towers import reads_images
from pawl.components.models.weight_files import read_mapping, require_readable_weights, weight_files

if TYPE_CHECKING:
    from pawl.components.models.language_model import LanguageModel

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".h5", ".msgpack")
_GENERATION_FILE = "generation_config.json"
_UNSTATED_CONTEXT = 4096


@dataclass(frozen=True)
class ModelFiles:
    """A model's folder and, for a Hub model, the commit from which another machine can fetch the same files."""

    name: str
    folder: Path
    commit: str | None
    with_weights: bool
    config_overrides: dict[str, Any] = field(default_factory=dict, hash=False)
    with_images: bool = False  # Whether the run asks for a vision tower that the model could do without.
    new_token_ids: tuple[int, ...] = ()  # Those of `model.lora.new_tokens`.

    def local_folder(self) -> Path:
        """Return the folder to load from: on this machine, and with the overrides. `folder` is the release itself."""
        return with_overrides(self.local_release(), self.config_overrides)

    def local_release(self) -> Path:
        if copy := relocated(self.folder):
            return copy
        if self.folder.is_dir():
            return self.folder
        return find_files(self.name, self.commit, "model", self.with_weights).folder


@dataclass(frozen=True)
class ModelInfo:
    """The facts about a model and its tokenizer that a run needs."""

    files: ModelFiles
    tokenizer_files: ModelFiles
    max_length: int
    vocab_size: int
    stop_token_ids: tuple[int, ...]
    tokenizer_digest: str  # A hash of the vocabulary and the chat template.
    pad_token_id: int | None
    tokenizer_size: int  # The model's vocabulary may be padded beyond it.


def find_files(name: str, revision: str | None, key: str, with_weights: bool) -> ModelFiles:
    """Find a folder or the weights of a run, or fetch a Hub model. `key` is the recipe key that names it."""
    if copy := relocated(hub_name(name, revision)):
        return ModelFiles(name, copy, revision, with_weights)
    path = find_snapshot(name, key) or Path(name).expanduser()
    if path.is_dir():
        return ModelFiles(name, path.absolute(), None, with_weights)
    if path.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise InputError(f"{name} is not a folder", key=key)
    try:
        folder = download(name, revision, with_weights)
    except OSError as error:
        if is_disk_full(error):
            raise
        raise InputError(f"{name} is not a folder, nor found on the Hub ({brief(error)})", key=key) from None
    return ModelFiles(name, folder, folder.name, with_weights)


def find_model(settings: ModelSettings, with_weights: bool, section: str = "model") -> ModelFiles:
    """Find the model that a recipe's section names, as that section changes it."""
    files = find_files(settings.name, settings.revision, f"{section}.name", with_weights)
    files = replace(files, config_overrides=settings.config_overrides, with_images=settings.vision is not None)
    if not (settings.lora and settings.lora.new_tokens):
        return files
    named = settings.tokenizer and find_files(settings.tokenizer, None, f"{section}.tokenizer", with_weights=False)
    token_ids = load_tokenizer(named or files, settings, section).convert_tokens_to_ids(settings.lora.new_tokens)
    overrides = with_vocabulary(files.folder, files.config_overrides, max(token_ids) + 1)
    return replace(files, config_overrides=overrides, new_token_ids=tuple(token_ids))


def hub_name(name: str, revision: str | None) -> str:
    return f"{name}@{revision or ''}"


def needed_files(folder: Path, with_weights: bool) -> list[Path]:
    """Return the files that loading may read. Other formats of the weights and a trainer's leftovers are left out."""
    small = (x for x in (*folder.glob("[!.]*"), *folder.glob("*/*.jinja")) if x.suffix not in _WEIGHT_SUFFIXES)
    return sorted(filter(Path.is_file, small)) + (weight_files(folder) if with_weights else [])


def model_digest(folder: Path) -> str:
    digest = hashlib.sha256((folder / "config.json").read_bytes())
    for file in weight_files(folder):
        blob = file.resolve()
        if blob.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", blob.name):
            digest.update(blob.name.encode())  # The Hub's cache names a large file by its SHA-256.
        else:
            digest.update(hash_file(file).encode())
    return digest.hexdigest()


def load_tokenizer(files: ModelFiles, settings: ModelSettings, section: str = "model") -> Any:
    from transformers import AddedToken, AutoTokenizer

    problem, hint = f"{files.name} has no usable tokenizer", f"Name one with {section}.tokenizer."
    try:
        tokenizer = AutoTokenizer.from_pretrained(files.local_folder(), trust_remote_code=settings.trust_remote_code)
    except Exception as error:
        raise InputError(f"{problem} ({brief(error)})", hint=hint) from None
    if set(tokenizer.encode("a 1", add_special_tokens=False)) <= set(tokenizer.all_special_ids):
        raise InputError(problem, hint=hint)  # Without the files, transformers silently builds an empty tokenizer.
    if reads_images(folder := files.local_folder(), settings.vision is not None):
        stored = read_mapping(folder / "chat_template.json")  # transformers' processor prefers this template too.
        tokenizer.chat_template = stored.get("chat_template") or tokenizer.chat_template
    if settings.lora:  # They are not special tokens, so rewards see them.
        tokenizer.add_tokens([AddedToken(text, normalized=False) for text in settings.lora.new_tokens])
    apply_template_setting(tokenizer, settings)
    return tokenizer


def inspect_model(settings: ModelSettings, section: str = "model") -> tuple[ModelInfo, Any]:
    """Check that the model can be loaded, and return its facts and tokenizer. Errors name keys under `section`."""
    files = tokenizer_files = find_model(settings, with_weights=True, section=section)
    if settings.revision and not files.commit:
        raise InputError(f"a revision is for Hub models, and {settings.name} is a folder", key=f"{section}.revision")
    config = load_config(files, settings, section)
    require_readable_weights(files.folder, f"{section}.name")
    if settings.tokenizer:
        tokenizer_files = find_files(settings.tokenizer, None, f"{section}.tokenizer", with_weights=False)
    tokenizer = load_tokenizer(tokenizer_files, settings, section)
    if settings.lora and settings.lora.adapter:
        require_its_tokens(settings.lora.adapter, tokenizer)
    max_length = longest_sample(config, settings)

    generation = read_mapping(files.folder / _GENERATION_FILE)
    stops: set[int] = set()
    for ids in (tokenizer.eos_token_id, generation.get("eos_token_id", getattr(config, "eos_token_id", None))):
        stops.update([ids] if isinstance(ids, int) else ids or ())
    tokenizer_digest = digest_of(tokenizer.get_vocab(), tokenizer.chat_template)
    pads = getattr(config, "pad_token_id", None), tokenizer.pad_token_id, tokenizer.eos_token_id
    pad = next((id for id in pads if id is not None), None)
    size = max(tokenizer.get_vocab().values()) + 1
    ends = with_turn_ends(tokenizer, settings.chat_template_kwargs, stops)
    info = ModelInfo(files, tokenizer_files, max_length, config.vocab_size, ends, tokenizer_digest, pad, size)
    return info, tokenizer


def longest_sample(config: Any, settings: ModelSettings) -> int:
    """Return the most tokens that a sample may have: `model.max_length`, or else the model's context length."""
    context = getattr(config, "max_position_embeddings", None)
    if context and (settings.max_length or 0) > context:
        raise InputError(f"model.max_length ({settings.max_length}) is beyond the model's context of {context} tokens")
    return settings.max_length or context or _UNSTATED_CONTEXT


def write_stop_tokens(folder: Path, token_ids: Iterable[int]) -> None:
    """Make a saved model's `generate` stop where it was trained to."""
    generation = read_mapping(folder / _GENERATION_FILE) | {"eos_token_id": sorted(set(token_ids)) or None}
    generation.pop("_from_model_config", None)
    (folder / _GENERATION_FILE).write_text(json.dumps(generation, indent=2))


def write_pad_token(folder: Path, token_id: int | None) -> None:
    """Record the pad token in config.json, since a saved classifier uses it to find the end of each padded row."""
    path = folder / "config.json"
    path.write_text(json.dumps(read_mapping(path) | {"pad_token_id": token_id}, indent=2))


def load_config(files: ModelFiles, settings: ModelSettings, section: str = "model") -> Any:
    """Return the transformers configuration of the language model. Refuse a model that Pawl cannot train."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    name, key = files.name, f"{section}.name"
    if not (files.folder / "config.json").exists():
        is_adapter = (files.folder / "adapter_config.json").exists()
        hint = "It holds an adapter: name its run, or name its base and set model.lora.adapter." if is_adapter else None
        raise InputError(f"{name} has no config.json", key=key, hint=hint)
    config = _read_config(name, with_overrides(files.folder, {}), settings, key)
    if files.config_overrides:
        key = f"{section}.config_overrides"
        _require_known_keys(files.config_overrides, config, read_mapping(files.folder / "config.json"), key)
        config = _read_config(name, files.local_folder(), settings, key)
    is_custom = "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {})
    vision_types = model_types_with(lambda family: family.image_format)
    if config.model_type not in (*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *vision_types) and not is_custom:
        others = f"Images are read by {', '.join(vision_types)}" if hasattr(config, "vision_config") else None
        raise InputError(f"{name} is a {config.model_type} model, not a causal language model", key=key, hint=others)
    if (quantisation := getattr(config, "quantization_config", None)) and not _can_dequantise(quantisation):
        problem = f"{name} is quantised with {quantisation.get('quant_method')}, and not to FP8 or MXFP4"
        raise InputError(problem, key=key, hint="Name the model that it was made from.")
    return config.get_text_config()


def _read_config(name: str, folder: Path, settings: ModelSettings, key: str) -> Any:
    from transformers import AutoConfig

    try:
        return AutoConfig.from_pretrained(folder, trust_remote_code=settings.trust_remote_code)
    except Exception as error:
        if "trust_remote_code" in str(error):
            hint = f"To run it, set {key.rpartition('.')[0]}.trust_remote_code=true."
            raise InputError(f"{name} comes with code of its own", key=key, hint=hint) from None
        raise InputError(f"cannot read {name} ({brief(error)})", key=key) from None


def _require_known_keys(overrides: Mapping[str, Any], config: Any, stored: Mapping[str, Any], key: str) -> None:
    """Refuse an override that neither config.json nor its class has, since transformers would keep and ignore it."""
    for name, value in overrides.items():
        if name in config.sub_configs and isinstance(value, Mapping) and getattr(config, name):
            _require_known_keys(value, getattr(config, name), stored.get(name) or {}, f"{key}.{name}")
        elif name not in stored and not hasattr(config, name):
            parts = (part for part in config.sub_configs if hasattr(getattr(config, part), name))
            hint = next((f"Write {key}.{part}.{name}." for part in parts), None)
            raise InputError("the model's configuration has no such key", key=f"{key}.{name}", hint=hint)


def _can_dequantise(quantisation: Mapping[str, Any]) -> bool:
    """Return whether a `quantization_config` describes one of the formats in `dequantising.py`."""
    match quantisation.get("quant_method"):
        case "compressed-tensors":  # With a transform, the stored weights are rotated.
            weights = [group.get("weights") or {} for group in (quantisation.get("config_groups") or {}).values()]
            is_fp8 = all((x.get("type"), x.get("num_bits")) == ("float", 8) for x in weights)
            return is_fp8 and not quantisation.get("transform_config")
        case "modelopt":
            return quantisation.get("quant_algo") == "FP8"
        case method:
            return method in ("fp8", "fbgemm_fp8", "mxfp8", "mxfp4")


def open_format(settings: ModelSettings, folder: Path) -> ImageFormat | None:
    """Return the image format of the model in `folder`, or None if the model reads only text."""
    if not reads_images(folder, settings.vision is not None):
        return None
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(folder, trust_remote_code=settings.trust_remote_code)
    image_format, vision = family_of(config.model_type).image_format, settings.vision or VisionSettings()
    return image_format(folder, config, vision.processor) if image_format else None


def open_image_inputs(recipe: Recipe, folder: Path, store: ImageStore | None = None) -> ImageInputs | None:
    """Return the run's image inputs, or None for a text model. Without `store`, images go to a temporary one."""
    if image_format := open_format(recipe.model, folder):
        for conflict in vision_model_conflicts(recipe):
            raise InputError(f"{recipe.model.name} reads images, and {conflict}")
        return ImageInputs(image_format, recipe.data.images or ImageSettings(), store or ImageStore())
    if keys := image_keys(recipe):
        known = ", ".join(model_types_with(lambda family: family.image_format))
        raise InputError(f"{keys[0]} has no effect: {recipe.model.name} is none of {known} with a vision tower")
    return None


def policy_class(files: ModelFiles) -> type["LanguageModel"]:
    """Return the class that wraps the model. torch is imported only when this is called."""
    from pawl.components.models.language_model import LanguageModel
    from pawl.components.models.vision_model import VisionLanguageModel

    return VisionLanguageModel if reads_images(files.local_folder(), files.with_images) else LanguageModel
