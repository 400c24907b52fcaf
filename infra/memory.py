"""A worker's memory: how high it peaks, and what to tell the user when it runs out."""

import contextlib
import resource
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


def if_out_of_memory(activity: str, advice: str) -> Callable[[Function], Function]:
    """Marks a worker's method. The mark is read on both sides, since running out may kill the worker."""

    def mark(function: Function) -> Function:
        function.memory_message = f"while {activity}. {advice}"  # type: ignore[attr-defined]
        return function

    return mark


def memory_message(function: Callable[..., Any]) -> str:
    return "Out of memory " + getattr(function, "memory_message", f"in {function.__qualname__}.")


def is_allocation_failure(error: Exception) -> bool:
    # torch's CPU allocator raises a bare RuntimeError, so the text is all there is to go by.
    signs = ("out of memory", "can't allocate memory", "cannot allocate memory", "bad_alloc")
    return isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in signs)


def reset_peak() -> None:
    if cuda := _cuda():
        cuda.reset_peak_memory_stats()
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def peak_bytes() -> int:
    """Since `reset_peak`: on the GPU if this process uses one, otherwise resident in main memory."""
    if cuda := _cuda():
        return cuda.max_memory_allocated()
    with contextlib.suppress(OSError, IndexError):
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _cuda() -> Any:
    torch = sys.modules.get("torch")  # Graders never import it.
    return torch.cuda if torch is not None and torch.cuda.is_initialized() else None
