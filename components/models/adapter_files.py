"""The files of the peft adapter that a run starts from. Nothing here imports torch."""

from pathlib import Path
from typing import Any

from pawl.components.core.files import digest_of, hash_file
from pawl.components.core.pins import pin_commit, pinned_revision
from pawl.components.core.relocation import relocated
from pawl.components.errors import InputError, brief, is_disk_full
from pawl.components.models.weight_files import read_mapping

KEY = "model.lora.adapter"
CONFIG_FILE = "adapter_config.json"
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")  # In the order in which peft prefers them.
_TOKENIZER_FILE = "tokenizer.json"


def find_adapter(name: str) -> Path:
    """Return the adapter's folder on this machine. One from the Hub is fetched at the run's pinned commit."""
    folder = relocated(name) or Path(name).expanduser().absolute()
    if not folder.is_dir():
        if folder.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1:
            raise InputError(f"{name} is not a folder", key=KEY)
        folder = _download(name)
    if not all(map(Path.is_file, adapter_files(folder))):
        hint = f"Name its adapter: {name}/adapter" if (folder / "adapter" / CONFIG_FILE).is_file() else None
        raise InputError(f"{name} lacks {CONFIG_FILE} or {WEIGHT_FILES[0]}", key=KEY, hint=hint)
    return folder


def adapter_files(folder: Path) -> tuple[Path, Path]:
    """Return the paths of the adapter's configuration and weights, which need not exist."""
    weights = [folder / name for name in WEIGHT_FILES]
    return folder / CONFIG_FILE, next(filter(Path.is_file, weights), weights[0])


def adapter_digest(folder: Path) -> str:
    return digest_of(*map(hash_file, adapter_files(folder)))


def require_its_tokens(name: str, tokenizer: Any) -> None:
    """Refuse an adapter that was saved with tokens which the run's tokenizer lacks or numbers differently."""
    vocabulary, added = (
        tokenizer.get_vocab(),
        read_mapping(find_adapter(name) / _TOKENIZER_FILE).get("added_tokens", []),
    )
    if lacking := [
        x["content"] for x in sorted(added, key=lambda x: x["id"]) if vocabulary.get(x["content"]) != x["id"]
    ]:
        hint = f"Add them in this order: model.lora.new_tokens={lacking}"
        raise InputError(f"{name} was trained with tokens that the model's tokenizer lacks", key=KEY, hint=hint)


def _download(name: str) -> Path:
    from transformers.utils.hub import cached_file

    try:
        folder = Path(cached_file(name, CONFIG_FILE, revision=pinned_revision(name, None)) or "").parent
        options: dict[str, Any] = {"revision": folder.name, "_raise_exceptions_for_missing_entries": False}
        any(cached_file(name, file, **options) for file in WEIGHT_FILES)
        cached_file(name, _TOKENIZER_FILE, **options)
    except OSError as error:
        if is_disk_full(error):
            raise
        raise InputError(f"{name} is not a folder, nor an adapter on the Hub ({brief(error)})", key=KEY) from None
    pin_commit(name, None, folder.name)
    return folder
