"""Where services and caches keep their state."""

import os
from pathlib import Path


def pawl_home() -> Path:
    return Path(os.environ.get("PAWL_HOME") or "~/.pawl").expanduser().absolute()
