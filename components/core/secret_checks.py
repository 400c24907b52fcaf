"""Checks that refuse a recipe, a job or an uploaded file that holds a secret."""

import os
import re
from pathlib import Path

from pawl.components.core.home import credential_file
from pawl.components.errors import InputError
from pawl.components.secrets import KNOWN_TOKENS, LONG_ENOUGH, SECRET_NAME, is_path

_KEY_FILES = {
    "a Secret": r"^kind: *['\"]?Secret['\"]?\s*$|\"kind\": *\"Secret\"",
    # Within JSON or code, as in Google's key files, the header is followed by an escaped line break.
    "a private key": (
        r"^-----BEGIN [A-Z ]*PRIVATE KEY|-----BEGIN [A-Z ]*PRIVATE KEY-----(\\+[rn]|\s)*[A-Za-z0-9+/]{3}"
        r"|^PuTTY-User-Key-File-|^ *client-key-data: *\S{40}"
    ),
    "a credential": (
        r"\"(private_key|refresh_token|client_?[sS]ecret|SecretAccessKey)\": *\"[^\"\s]{20,}\""
        r"|^aws_secret_access_key *= *[A-Za-z0-9/+]{40}|AccountKey=[A-Za-z0-9/+]{80}"
    ),
}
_LARGEST_KEY_FILE = 1 << 16


def is_key_file(path: Path) -> bool:
    """Return whether a file holds a private key, a cloud account's credential or a Kubernetes Secret."""
    try:
        text = os.fsdecode(path.read_bytes()) if path.stat().st_size <= _LARGEST_KEY_FILE else ""
    except OSError:  # A project has files that come and go.
        return False
    return any(re.search(pattern, text, re.MULTILINE) for pattern in _KEY_FILES.values())


def require_no_secret(content: str | bytes, where: str) -> None:
    """Raise `InputError`, without showing the secret, if content holds a secret variable, a known token or a key."""
    text = os.fsdecode(content)
    for name, value in os.environ.items():
        if SECRET_NAME.search(name) and len(value) >= LONG_ENOUGH and not is_path(value) and value in text:
            raise InputError(f"{where} holds the value of {name}, which would be stored. Take it out.")
    for file in credential_file("any").parent.glob("[!.]*"):
        if len(value := file.read_text().strip().rpartition(":")[2]) >= LONG_ENOUGH and value in text:
            raise InputError(f"{where} holds the credential in {file}, which would be stored. Take it out.")
    for kind, pattern in KNOWN_TOKENS.items():
        if re.search(rf"\b(?:{pattern})", text):
            variable = "HF_TOKEN" if "Hugging Face" in kind else "a variable"
            raise InputError(f"{where} holds {kind}, which would be stored. Set {variable} instead.")
    for kind, pattern in _KEY_FILES.items():
        if re.search(pattern, text, re.MULTILINE):
            raise InputError(f"{where} holds {kind}, which would be stored. Move it elsewhere, or have git ignore it.")
