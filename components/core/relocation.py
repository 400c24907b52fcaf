"""The local copies of the files and models that a recipe names, on nodes that cannot read the originals.

The table of copies is an environment variable, so that a worker's child processes inherit it.
"""

import json
import os
from collections.abc import Mapping
from pathlib import Path

_VARIABLE = "PAWL_RELOCATED"


def as_variables(copies: Mapping[str, Path]) -> dict[str, str]:
    return {_VARIABLE: json.dumps({name: str(path) for name, path in copies.items()})}


def relocated(name: str | Path) -> Path | None:
    path = json.loads(os.environ.get(_VARIABLE, "{}")).get(str(name))
    return Path(path) if path else None
