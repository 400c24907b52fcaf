"""Recognition of secrets in text, and their masking before the text is stored or shown."""

import json
import os
import re
from collections.abc import Iterator
from urllib.parse import quote, quote_plus

MASK = "***"
# A variable with such a name is treated as a secret, even where that means refusing an input.
SECRET_NAME = re.compile(
    r"(TOKEN|SECRETS?|PASSWORD|PASSWD|PASSPHRASE|(^|_|API|ACCESS|SECRET|PRIVATE)KEY|API_?KEYS|AUTH_STRING|CREDENTIALS?)"
    r"(_?\d+)?$",
    re.IGNORECASE,
)
URL_WITH_PASSWORD = re.compile(r"://[^/\s:@]*:[^/\s@]+@")
# Token formats that their issuers made recognisable, and that other text does not match by chance.
KNOWN_TOKENS = {
    "a Hugging Face token": r"hf_[A-Za-z0-9]{34}\b",
    "an API key": r"sk-(?:proj|svcacct|admin|ant|or)-[\w-]{32,}|sk-[A-Za-z0-9]{32,}|nvapi-[\w-]{40,}|gsk_\w{40,}",
    "a GitHub or GitLab token": r"gh[pousr]_[A-Za-z0-9]{36,}|github_pat_\w{40,}|glpat-[\w-]{20,}",
    "a Google credential": r"AIza[\w-]{35}|ya29\.[\w-]{40,}|GOCSPX-[\w-]{20,}",
    "a Slack token": r"xox[abprs]-\d[\w-]{20,}",
    "a Prefect or W&B key": r"pn[ub]_[A-Za-z0-9]{36}|wandb_v1_\w{40,}",
}
LONG_ENOUGH = 12  # A shorter value may occur by chance.

# Masking by mistake costs little, so this matches more names than SECRET_NAME does.
_LIKELY_NAME = re.compile(
    r"SECRET|PASSW|API_?KEY|CREDENTIAL|(^|_)(TOKENS?|KEYS?|PASS|PWD|PAT|AUTH|AUTHORIZATION|COOKIE|DSN|WEBHOOK)(_|\d|$)",
    re.IGNORECASE,
)
_CERTAIN_NAME = re.compile(r"SECRET|PASS(W|PHRASE|$)|API_?(KEY|TOKEN)", re.IGNORECASE)
_PLACEHOLDERS = {"true", "false", "none", "null", "empty", "unused", "dummy", "test", "fake"}
_FIELD = r"(?:api[_-]?key|(?:access|auth|api|refresh|session)[_-]?token|client[_-]?secret|password|passwd)"
# In each pattern, the first group is kept and the rest of the match is masked.
_CONTEXTS = [
    re.compile(pattern)
    for pattern in (
        r"(://[^/\s:@]*:)[^/\s]+(?=@)",
        r"(://)[\w-]{20,}(?=@)",
        r"(?i)([?&][\w.-]{0,40}(?:key|token|secret|password|pwd|signature|sig|credential|auth|appid)=)[^&\s'\"<>)]+",
        r"(?i)(authorization['\"]?(?::|,|=) ?b?['\"]?(?:bearer|basic|token) +)[\w.~+/=-]+",
        r"(?i)(\bbearer +)(?![a-z]{1,15}\b(?![.~+/=-]\w))[\w.~+/=-]{6,}",
        rf"(?i)({_FIELD}['\"]? ?[:=] ?b?['\"])[^'\"\n]+",
        rf"(?i)({_FIELD}=|api[_-]?key: (?=[\w-]{{0,40}}\d))[^\s'\",;&)]+",
        r"(?s)(-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----).*?(?=-----END|\Z)",
        r"()(?<![0-9a-f])[0-9a-f]{48}(?![0-9a-f])",  # Pawl's own credentials, whichever machine made them.
        rf"()\b(?:{'|'.join(KNOWN_TOKENS.values())})",
        r"()\b(?:sk-[\w-]{16,}|hf_[A-Za-z0-9]{20,}|A[KS]IA[A-Z0-9]{16}\b|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*)",
    )
]


def masked(text: str) -> str:
    """Return the text with each secret replaced by `***`.

    Secrets are read from the environment, so call this in the process that had them, and before truncating the text.
    """
    for value in sorted(set(_known_values()), key=len, reverse=True):
        escaped = json.dumps(value)[1:-1], repr(value)[1:-1]
        encoded = (encode(os.fsencode(value), safe) for encode in (quote, quote_plus) for safe in ("", "/"))
        for form in filter(text.__contains__, dict.fromkeys([value, *escaped, *encoded])):
            is_long = len(value) >= LONG_ENOUGH
            text = text.replace(form, MASK) if is_long else re.sub(rf"(?<!\w){re.escape(form)}(?!\w)", MASK, text)
    for pattern in _CONTEXTS:
        text = pattern.sub(rf"\1{MASK}", text)
    return text


def is_path(value: str) -> bool:
    """Return whether a variable's value is the path of a file. A base64 secret may begin with a slash too."""
    return value.startswith("/") and (os.path.exists(value) or not re.fullmatch(r"[A-Za-z0-9/+=]{32,}", value))  # noqa: PTH110 (Path raises on a long one)


def _known_values() -> Iterator[str]:
    for name, whole in os.environ.items():
        yield from (x for x in re.findall(r"://[^/\s:@]*:([^/\s]+)@", whole) if len(x) >= LONG_ENOUGH)
        if (SECRET_NAME.search(name) or _LIKELY_NAME.search(name)) and not is_path(whole):
            if _may_be_secret(name, value := whole.strip()):
                yield value
            # One variable may hold several keys, a user with a password, or a header.
            yield from (part for part in re.split(r"[\s,;:]+", value) if len(part) >= LONG_ENOUGH)


def _may_be_secret(name: str, value: str) -> bool:
    """Distinguish a short password from a setting such as MAX_TOKENS=1024 or PROMPT_KEY=question."""
    if _CERTAIN_NAME.search(name):
        return len(value) >= 4 and value.lower() not in _PLACEHOLDERS
    return len(value) >= LONG_ENOUGH or (len(value) >= 6 and not value.isalpha() and not value.isdigit())
