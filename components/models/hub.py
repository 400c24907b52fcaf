"""The download of a model from the Hugging Face Hub or a mirror, at the current commit or a run's pinned one."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath

from pawl.components.core.pins import pin_commit, pinned_revision
from pawl.components.models.weight_files import entry_names, read_mapping, weight_files

_DOWNLOADS_AT_ONCE = 8
_SMALL_SUFFIXES = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".py")
# What to ask for when the repository cannot be listed, as on some mirrors.
_USUAL_FILES = (
    *("config.json", "generation_config.json", "tokenizer_config.json", "tokenizer.json", "tokenizer.model"),
    *("vocab.json", "vocab.txt", "merges.txt", "spiece.model", "sentencepiece.bpe.model", "tekken.json"),
    *("tiktoken.model", "added_tokens.json", "special_tokens_map.json", "chat_template.jinja", "chat_template.json"),
    *("additional_chat_templates/tool_use.jinja", "preprocessor_config.json", "processor_config.json"),
    "video_preprocessor_config.json",
)

Fetch = Callable[[Iterable[str]], list[Path]]


def download(name: str, revision: str | None, with_weights: bool) -> Path:
    """Return the model's folder in the Hub's cache, whose name is the commit. Raise `OSError` if it cannot be had."""
    from transformers.utils.hub import cached_file, resolve_revision

    wanted = pinned_revision(name, revision)
    listed, is_reachable = _listing(name, wanted)
    if listed is not None:  # A server that lists nothing resolves nothing, and the cache's commit would be taken.
        wanted = resolve_revision(name, wanted)
    misses: dict[str, OSError] = {}

    def fetch_one(file: str) -> str | None:
        if listed is not None and file not in listed:
            return None
        try:
            return cached_file(name, file, revision=wanted, local_files_only=not is_reachable)
        except OSError as error:
            if listed is not None or error.errno:
                raise
            misses[file] = error  # Without a listing, most of the files that are asked for do not exist.
            return None

    def fetch(files: Iterable[str]) -> list[Path]:
        with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as threads:
            return [Path(path) for path in threads.map(fetch_one, files) if path]

    if not (found := fetch(_USUAL_FILES if listed is None else filter(_is_small, listed))):
        raise misses.get("config.json") or OSError("it holds no model")
    folder = min(found, key=lambda path: len(path.parts)).parent
    if listed is None:
        found += _fetch_remote_code(folder, fetch)
    if with_weights and any(fetch([entry]) for entry in entry_names(folder)):
        found += fetch(file.relative_to(folder).as_posix() for file in weight_files(folder))
    if not all(path.is_relative_to(folder) for path in found):
        raise OSError("it changed while it was being fetched, so try again")
    pin_commit(name, revision, folder.name)
    return folder


def _listing(name: str, revision: str | None) -> tuple[list[str] | None, bool]:
    """Return the repository's files if the server lists them, and whether the server answers at all."""
    from huggingface_hub import model_info
    from huggingface_hub.errors import HfHubHTTPError

    try:  # Unlike `list_repo_files`, this does not retry for half a minute on a machine that is offline.
        siblings = model_info(name, revision=revision).siblings
        return [file.rfilename for file in siblings] if siblings else None, True
    except HfHubHTTPError:
        return None, True
    except Exception:  # Offline mode, or any of the HTTP client's many errors of connection.
        return None, False


def _is_small(file: str) -> bool:
    path = PurePosixPath(file)
    return path.suffix in _SMALL_SUFFIXES and path.parent.name in ("", "additional_chat_templates")


def _fetch_remote_code(folder: Path, fetch: Fetch) -> list[Path]:
    """Fetch the modules that the model's settings name, and those that they import. None of them is run."""
    from transformers.dynamic_module_utils import get_relative_imports

    maps = [read_mapping(folder / file).get("auto_map") or {} for file in ("config.json", "tokenizer_config.json")]
    entries = [entry for each in maps for entry in (each.values() if isinstance(each, dict) else each)]
    classes = [name for entry in entries for name in (entry if isinstance(entry, list) else [entry]) if name]
    modules, seen, found = {name.rpartition(".")[0] for name in classes if "--" not in name}, set[str](), list[Path]()
    while modules := modules - seen:
        seen |= modules
        found += (files := fetch(f"{module.replace('.', '/')}.py" for module in modules))
        modules = {module for file in files for module in get_relative_imports(file)}
    return found
