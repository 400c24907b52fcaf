"""Keeping tokens out of whatever is stored, submitted or shown."""

import os
import re

from pawl.components.errors import InputError

SECRET_NAME = re.compile(r"(TOKEN|SECRET|PASSWORD|PASSWD|_KEY|AUTH_STRING|CREDENTIALS?)$", re.IGNORECASE)
URL_WITH_PASSWORD = re.compile(r"://[^/\s:@]*:[^/\s@]+@")
_KEY_FILE = re.compile(rb"^kind: *Secret *$|^-----BEGIN [A-Z ]*PRIVATE KEY-----", re.MULTILINE)
_SHORTEST = 12  # A shorter value may occur by chance.
_HUB_TOKEN = re.compile(rb"\bhf_[A-Za-z0-9]{34}\b")


def require_no_secret(content: str | bytes, where: str) -> None:
    """It knows the secrets in this process's environment, and the form of the Hub's tokens. It never shows one."""
    content = content.encode(errors="replace") if isinstance(content, str) else content
    for name, value in os.environ.items():
        if SECRET_NAME.search(name) and len(value) >= _SHORTEST and value[0] != "/" and os.fsencode(value) in content:
            raise InputError(f"{where} holds the value of {name}, which would be stored. Take it out.")
    if _HUB_TOKEN.search(content):
        raise InputError(f"{where} holds a Hugging Face token, which would be stored. Set HF_TOKEN instead.")
    if _KEY_FILE.search(content):
        raise InputError(f"{where} holds a Secret or a private key, which would be stored. Move it elsewhere.")
