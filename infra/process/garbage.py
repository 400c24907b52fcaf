"""Keeps Python's garbage collector away from the million objects that importing torch, Prefect and MLflow creates.

By default it walks them again and again, which takes a quarter of the import time and later stalls a step.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_USUAL_THRESHOLDS = gc.get_threshold()


def begin_starting() -> None:
    gc.disable()


def end_starting() -> None:
    """Resume collecting, but never the objects that are alive now. Use it only in a process that ends with its run."""
    gc.collect()
    gc.freeze()
    gc.enable()


@contextmanager
def collecting_seldom() -> Iterator[None]:
    """Collect less often. Use it only in a process where no tensors wait in reference cycles to be freed."""
    usual = gc.get_threshold()
    gc.set_threshold(50_000)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def collect_as_usual() -> None:
    gc.set_threshold(*_USUAL_THRESHOLDS)
