"""Measures a worker's peak memory, and words the message for when memory runs out."""

import contextlib
import resource
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import psutil

Function = TypeVar("Function", bound=Callable[..., Any])

_children: dict[int, Callable[[], int]] = {}  # For each child's pid, the function that reads its GPU peak.


def if_out_of_memory(activity: str, advice: str) -> Callable[[Function], Function]:
    """Attach an out-of-memory message to a worker's method. The driver reads it too, since the worker may be killed."""

    def mark(function: Function) -> Function:
        function.memory_message = f"while {activity}. {advice}"  # type: ignore[attr-defined]
        return function

    return mark


def memory_message(function: Callable[..., Any]) -> str:
    return "Out of memory " + getattr(function, "memory_message", f"in {function.__qualname__}.")


def include_child(pid: int, take_gpu_peak: Callable[[], int]) -> None:
    """Count a child process and its descendants as part of this worker. Only the child knows its own GPU memory."""
    _children[pid] = take_gpu_peak


def take_peak() -> int:
    """Return the peak bytes since the previous call: on the GPU if this process uses one, otherwise in main memory."""
    torch = sys.modules.get("torch")  # Graders never import it.
    if torch is not None and torch.cuda.is_initialized():
        peak = torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        return peak + sum(take_gpu_peak() for take_gpu_peak in _children.values())
    peak = _take_resident_peak("self")
    peak = peak or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    for pid in _children:
        with contextlib.suppress(psutil.NoSuchProcess):
            family = [child := psutil.Process(pid), *child.children(recursive=True)]
            peak += sum(_take_resident_peak(str(process.pid)) for process in family)
    return peak


def _take_resident_peak(process: str) -> int:
    """Return and reset a process's peak resident bytes. Return 0 if it has ended or the system is not Linux."""
    peak, folder = 0, Path("/proc", process)
    with contextlib.suppress(OSError, IndexError):
        peak = int((folder / "status").read_text().split("VmHWM:")[1].split()[0]) * 1024
        (folder / "clear_refs").write_text("5")
    return peak
