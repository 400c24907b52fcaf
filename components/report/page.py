"""The report's single file: the page's markup, style, scripts and data, under a policy that allows nothing else."""

import base64
import hashlib
import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from string import Template
from typing import Any

PAGE_NAME = "report.html"  # In a run's directory, and among its artifacts in MLflow.
_ASSETS = Path(__file__).with_name("assets")
# They become one script, so each may use what the earlier ones define.
_SCRIPTS = ("elements", "charts", "overview", "curves", "stages", "prompts", "lengths", "samples", "browser", "main")
_SIGNATURE = b'<meta name="generator" content="pawl report">'
# What could end the data's element or upset an editor, and the surrogates, which UTF-8 cannot hold.
_ESCAPED = re.compile("[<>&\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def render(data: Mapping[str, Any]) -> bytes:
    """Return the page. Nothing from a run is in its markup: the script builds every element and sets its text."""
    style, script = _asset("page.css"), "\n".join(_asset(f"{name}.js") for name in _SCRIPTS)
    policy = f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}; img-src data:"
    policy += "; base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
    page = Template(_asset("page.html")).substitute(policy=policy, style=style, script=script, data=script_json(data))
    return page.encode()


def is_report(path: Path) -> bool:
    """Return whether the file has the form that `pawl report` writes."""
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        return _SIGNATURE in stream.read(256)


def script_json(value: Any) -> str:
    """Return JSON that can stand inside a script element. A number that is not finite becomes null."""
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except ValueError:
        return script_json(_finite(value))
    return _ESCAPED.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def _finite(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _finite(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _asset(name: str) -> str:
    return (_ASSETS / name).read_text(encoding="utf-8")


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
