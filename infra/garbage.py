"""Keeping Python's garbage collector away from the million objects that importing torch, Prefect and MLflow makes.

Left alone it walks them again and again, which is a quarter of the time of those imports, and later stalls a step.
`python -m pawl.infra.garbage MODULE ...` runs another program that way.
"""

import gc
import runpy
import sys
from collections.abc import Iterator
from contextlib import contextmanager


def begin_starting() -> None:
    gc.disable()


def end_starting() -> None:
    """What is alive now is never looked at again, so this is only for a process that lasts no longer than its run."""
    gc.collect()
    gc.freeze()
    gc.enable()


@contextmanager
def collecting_seldom() -> Iterator[None]:
    """For a process in whose cycles no tensor waits to be freed."""
    usual = gc.get_threshold()
    gc.set_threshold(50_000)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


if __name__ == "__main__":
    del sys.argv[0]
    with collecting_seldom():
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
