"""The import of bitsandbytes, which on some processors would download code from the Hub for a kernel."""

import logging
import sys
from functools import cache
from importlib.util import find_spec
from typing import Any


@cache
def import_bitsandbytes() -> Any:
    """Return bitsandbytes without that kernel, or None if it is not installed. Call this before any other import."""
    if find_spec("bitsandbytes") is None:
        return None
    modules: dict[str, Any] = sys.modules
    logger, kernels = logging.getLogger("bitsandbytes.backends.cpu.ops"), modules.get("kernels")
    logger.disabled, modules["kernels"] = True, None
    try:
        import bitsandbytes
    finally:
        logger.disabled = False
        del modules["kernels"]
        if kernels:
            modules["kernels"] = kernels
    return bitsandbytes
