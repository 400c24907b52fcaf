"""The upload of an export to the Hugging Face Hub, in one commit."""

import json
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

from pawl.components.core.secret_checks import require_no_secret
from pawl.components.errors import InputError, PawlError, brief

_KEY = "--push-to-hub"
_WHOLE_MODEL = (
    *("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json", "consolidated.safetensors"),
    *("pytorch_model.bin", "pytorch_model-*-of-*.bin", "pytorch_model.bin.index.json"),
)
# The files of an earlier model that transformers or an engine would read in place of an export's, or on top of them.
_SHADOWING = (
    *_WHOLE_MODEL,
    *("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin", "hf_quant_config.json"),
    *("generation_config.json", "special_tokens_map.json", "added_tokens.json", "tokenizer.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)
_PATH_KEYS = ("_path", "_file", "_dir")  # The endings of the keys under which libraries record where a file was.


def check_destination(name: str, public: bool, adapter_only: bool) -> str:
    """Return the repository's full name, or raise `InputError` if the push could not work. The Hub is not changed."""
    from huggingface_hub import HfApi, get_token
    from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(name)
    except HFValidationError as error:
        raise InputError(str(error), key=_KEY) from None
    if not get_token():
        raise InputError("there is no token for the Hub", key=_KEY, hint="Set HF_TOKEN, or run `hf auth login`.")
    try:
        account = HfApi().whoami()
        name = name if "/" in name else f"{account['name']}/{name}"
        existing = HfApi().model_info(name)
    except RepositoryNotFoundError:
        existing = None
    except Exception as error:  # Offline mode, a refused token, or any of the HTTP client's errors of connection.
        raise InputError(f"cannot sign in to the Hub ({brief(error)})", key=_KEY) from None
    _require_rights(account, name)
    if existing:
        _require_visibility(existing, public)
        if adapter_only and _matching(_files_of(existing), _WHOLE_MODEL):
            problem = f"{name} holds a whole model, which transformers would take for the adapter's base"
            raise InputError(problem, key=_KEY, hint="Choose another repository.")
    return name


def upload(folder: Path, names: Sequence[str], repository: str, public: bool, title: str) -> tuple[str, list[str]]:
    """Commit these files of the folder. Return the repository's URL, and the earlier files that had to go."""
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

    api = HfApi()
    try:
        additions = [CommitOperationAdd(name, _for_upload(folder, name)) for name in names]
        url = api.create_repo(repository, private=not public, exist_ok=True)
        before = api.model_info(repository)
        _require_visibility(before, public)  # It may have been made while the export was written.
        stale = _matching(_files_of(before) - set(names), _SHADOWING)
        operations: list[Any] = [*map(CommitOperationDelete, stale), *additions]
        api.create_commit(repository, operations, commit_message=title, parent_commit=before.sha)
        if skipped := set(names) - _files_of(api.model_info(repository)):
            raise PawlError(f"the Hub left out {min(skipped)}, as it does for a file in the repository's .gitignore")
    except Exception as error:  # The HTTP client and the Xet library each have errors of their own.
        why = str(error).removesuffix(".") if isinstance(error, PawlError) else brief(error)
        raise PawlError(
            f"The push to {repository} failed: {why}. The export is complete, in {folder}. To push again, repeat the "
            "command with another OUTPUT."
        ) from None
    return str(url), stale


def _require_rights(account: dict[str, Any], name: str) -> None:
    """Refuse what the account's description rules out. Only the push itself shows what a fine-grained token may do."""
    role = account.get("auth", {}).get("accessToken", {}).get("role")
    if role == "read":
        raise InputError("the token for the Hub may only read", key=_KEY, hint="Use one that may write.")
    owner, owners = name.partition("/")[0], [account["name"], *(each["name"] for each in account.get("orgs", ()))]
    if role == "write" and owner.lower() not in map(str.lower, owners):
        raise InputError(f"the token can write to {' and '.join(owners)}, but not to {owner}", key=_KEY)


def _require_visibility(repository: Any, public: bool) -> None:
    """Refuse an existing repository of the other visibility, since changing that would affect all its files."""
    if public and repository.private:
        hint = "Leave out --public, or change that in its settings on the Hub."
        raise InputError(f"{repository.id} exists and is private", key=_KEY, hint=hint)
    if not public and not repository.private:
        raise InputError(f"{repository.id} exists and is public", key=_KEY, hint="To publish there, add --public.")


def _files_of(repository: Any) -> set[str]:
    return {file.rfilename for file in repository.siblings or ()}


def _matching(names: Collection[str], patterns: Sequence[str]) -> list[str]:
    return sorted(name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns))


def _for_upload(folder: Path, name: str) -> Path | bytes:
    """Return a file or, if it records a local path as an adapter's configuration does, its bytes without that path."""
    path = folder / name
    if path.suffix not in (".md", ".jinja") and not name.endswith("config.json"):
        return path
    require_no_secret(content := path.read_bytes(), name)
    if path.suffix == ".json" and (public := _without_folders(stored := json.loads(content))) != stored:
        return json.dumps(public, indent=2).encode()
    return path


def _without_folders(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _without_folders(item, name) for name, item in value.items()}
    is_local = isinstance(value, str) and key.endswith(_PATH_KEYS) and value.startswith(("/", "~", "."))
    return PurePosixPath(value).name if is_local else value
