"""Finding a model's files, and reading all about it except its weights."""

import hashlib
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from pawl.components.data.rendering import apply_template_setting
from pawl.components.errors import InputError, brief
from pawl.components.images.formats import FORMATS, reads_images
from pawl.components.recipe.schema import ModelSettings
from pawl.components.relocation import relocated
from pawl.components.storage.files import digest_of, hash_file

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py"]
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".h5", ".msgpack")
_GENERATION_FILE = "generation_config.json"
_UNSTATED_CONTEXT = 4096


@dataclass(frozen=True)
class ModelFiles:
    """A folder, and for a Hub model the commit from which a worker on another machine gets the same files."""

    name: str
    folder: Path
    commit: str | None
    with_weights: bool

    def local_folder(self) -> Path:
        """What workers must read in place of `folder`."""
        if copy := relocated(self.folder):
            return copy
        if self.folder.is_dir():
            return self.folder
        return find_files(self.name, self.commit, "model", self.with_weights).folder


@dataclass(frozen=True)
class ModelInfo:
    files: ModelFiles
    tokenizer_files: ModelFiles
    max_length: int
    vocab_size: int
    stop_token_ids: tuple[int, ...]
    tokenizer_digest: str  # Of the vocabulary and the chat template.
    pad_token_id: int | None
    tokenizer_size: int  # The model's vocabulary may be padded beyond it.


def find_files(name: str, revision: str | None, key: str, with_weights: bool) -> ModelFiles:
    """The cache comes first, so that a model that is already there opens no connection."""
    if copy := relocated(hub_name(name, revision)):
        return ModelFiles(name, copy, revision, with_weights)
    path = Path(name).expanduser()
    if path.is_dir():
        return ModelFiles(name, path.absolute(), None, with_weights)
    if path.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise InputError(f"{key}: {name} is not a folder")
    from huggingface_hub import snapshot_download

    patterns = _SMALL_FILES + (["model*.safetensors"] if with_weights else [])
    for cached_only in (True, False):
        try:
            folder = Path(
                snapshot_download(
                    name,
                    revision=revision,
                    allow_patterns=patterns,
                    ignore_patterns="*/*",
                    local_files_only=cached_only,
                )
            )
        except Exception as error:  # The Hub client raises many types for one fault: it could not get the files.
            if not cached_only:
                raise InputError(f"{key}: {name} is not a folder, nor found on the Hub ({brief(error)})") from None
        else:
            has_weights = not with_weights or all(file.exists() for file in weight_files(folder))
            if has_weights and any(folder.glob("tokenizer*")):
                break
    return ModelFiles(name, folder, folder.name, with_weights)


def hub_name(name: str, revision: str | None) -> str:
    return f"{name}@{revision or ''}"


def needed_files(folder: Path, with_weights: bool) -> list[Path]:
    """All that loading may read, which leaves out other formats of the weights and a trainer's leftovers."""
    small = (x for x in (*folder.glob("[!.]*"), *folder.glob("*/*.jinja")) if x.suffix not in _WEIGHT_SUFFIXES)
    return sorted(filter(Path.is_file, small)) + (weight_files(folder) if with_weights else [])


def weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    names = set(_read_mapping(index).get("weight_map", {}).values()) or {"model.safetensors"}
    return [folder / name for name in sorted(names)]


def model_digest(folder: Path) -> str:
    digest = hashlib.sha256((folder / "config.json").read_bytes())
    for file in weight_files(folder):
        blob = file.resolve()
        if blob.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", blob.name):
            digest.update(blob.name.encode())  # The Hub's cache names a large file by its SHA-256.
        else:
            digest.update(hash_file(file).encode())
    return digest.hexdigest()


def load_tokenizer(files: ModelFiles, settings: ModelSettings) -> Any:
    from transformers import AutoTokenizer

    advice = f"{files.name} has no usable tokenizer; name one with model.tokenizer"
    try:
        tokenizer = AutoTokenizer.from_pretrained(files.local_folder(), trust_remote_code=settings.trust_remote_code)
    except Exception as error:
        raise InputError(f"{advice} ({brief(error)})") from None
    if set(tokenizer.encode("a 1", add_special_tokens=False)) <= set(tokenizer.all_special_ids):
        raise InputError(advice)  # Without its files, transformers builds an empty tokenizer and does not complain.
    if reads_images(folder := files.local_folder()):  # As its processor does, it prefers this file's template.
        own = _read_mapping(folder / "chat_template.json")
        tokenizer.chat_template = own.get("chat_template") or tokenizer.chat_template
    apply_template_setting(tokenizer, settings)
    return tokenizer


def inspect_model(settings: ModelSettings) -> tuple[ModelInfo, Any]:
    """Check that the model can be loaded, and return what a run must know of it, and its tokenizer."""
    files = find_files(settings.name, settings.revision, "model.name", with_weights=True)
    if settings.revision and not files.commit:
        raise InputError(f"model.revision is for Hub models, and {settings.name} is a folder")
    config = load_config(files, settings)
    for file in weight_files(files.folder):
        try:
            safe_open(file, "np")
        except (OSError, SafetensorError) as error:
            raise InputError(f"model.name: cannot read the weights in {file} ({brief(error)})") from None
    tokenizer_files = find_files(settings.tokenizer, None, "model.tokenizer", False) if settings.tokenizer else files
    tokenizer = load_tokenizer(tokenizer_files, settings)
    max_length = longest_sample(config, settings)

    generation = _read_mapping(files.folder / _GENERATION_FILE)
    stops: set[int] = set()
    for ids in (tokenizer.eos_token_id, generation.get("eos_token_id", getattr(config, "eos_token_id", None))):
        stops.update([ids] if isinstance(ids, int) else ids or ())
    tokenizer_digest = digest_of(tokenizer.get_vocab(), tokenizer.chat_template)
    pads = getattr(config, "pad_token_id", None), tokenizer.pad_token_id, tokenizer.eos_token_id
    pad = next((id for id in pads if id is not None), None)
    sizes = max_length, config.vocab_size
    known = max(tokenizer.get_vocab().values()) + 1
    return ModelInfo(files, tokenizer_files, *sizes, tuple(sorted(stops)), tokenizer_digest, pad, known), tokenizer


def longest_sample(config: Any, settings: ModelSettings) -> int:
    context = getattr(config, "max_position_embeddings", None)
    if context and (settings.max_length or 0) > context:
        raise InputError(f"model.max_length ({settings.max_length}) is beyond the model's context of {context} tokens")
    return settings.max_length or context or _UNSTATED_CONTEXT


def write_stop_tokens(folder: Path, token_ids: Iterable[int]) -> None:
    """Make a saved model's `generate` stop where it was trained to."""
    generation = _read_mapping(folder / _GENERATION_FILE) | {"eos_token_id": sorted(set(token_ids)) or None}
    generation.pop("_from_model_config", None)
    (folder / _GENERATION_FILE).write_text(json.dumps(generation, indent=2))


def write_pad_token(folder: Path, token_id: int | None) -> None:
    """A saved classifier finds the end of each padded row by it."""
    path = folder / "config.json"
    path.write_text(json.dumps(_read_mapping(path) | {"pad_token_id": token_id}, indent=2))


def _read_mapping(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        return dict(json.loads(path.read_text())) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise InputError(f"model.name: {path} is damaged ({brief(error)})") from None


def load_config(files: ModelFiles, settings: ModelSettings) -> Any:
    from transformers import AutoConfig
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    if not (files.folder / "config.json").exists():
        raise InputError(f"model.name: {files.name} has no config.json")
    try:
        config = AutoConfig.from_pretrained(files.folder, trust_remote_code=settings.trust_remote_code)
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise InputError(
                f"model.name: {files.name} comes with code of its own. To run it, set model.trust_remote_code=true."
            ) from None
        raise InputError(f"model.name: cannot read {files.name} ({brief(error)})") from None
    is_custom = "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {})
    if config.model_type not in (*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *FORMATS) and not is_custom:
        others = f". Images are read by {', '.join(FORMATS)}" * hasattr(config, "vision_config")
        raise InputError(
            f"model.name: {files.name} is a {config.model_type} model, not a causal language model{others}"
        )
    if getattr(config, "quantization_config", None):
        raise InputError(f"model.name: {files.name} is quantised. Name the model that it was made from.")
    return config.get_text_config()
