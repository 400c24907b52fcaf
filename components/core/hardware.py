"""Dtypes, memory management and process settings that depend on the device."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch
from numpy.typing import ArrayLike
from torch import Tensor

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # From glibc's malloc.h.


def choose_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision == "auto":
        precision = "bfloat16" if has_native_bfloat16(device) else "float32"
    return torch.bfloat16 if precision == "bfloat16" else torch.float32


def local_device(gpus_per_node: int | str) -> torch.device:
    """Return the device for a command that runs a model in its own process."""
    return torch.device("cuda" if gpus_per_node and torch.cuda.is_available() else "cpu")


@cache
def has_native_bfloat16(device: torch.device) -> bool:
    """Return whether the device has bfloat16 instructions. Emulation on AVX2 is several times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    cpuinfo = Path("/proc/cpuinfo")
    return cpuinfo.exists() and not {"amx_bf16", "avx512_bf16"}.isdisjoint(cpuinfo.read_text().split())


def to_device(values: ArrayLike, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Copy host values to a device through pinned memory. A pageable copy would wait for all queued GPU work."""
    tensor = torch.as_tensor(values, dtype=dtype)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


@contextmanager
def on_one_thread() -> Iterator[None]:
    """Limit torch to one thread, for small work on shared cores, where threads would mostly wait for each other."""
    usual = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(usual)


def release_cached_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.empty_cache()


def return_freed_memory() -> None:
    """Return freed memory to the system after loading or sampling. After each step it would cost seconds of paging."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def prepare_device(device: torch.device) -> None:
    """Apply the process-wide settings for running models on this device."""
    if device.type == "cuda":
        # cuDNN builds a graph for each new shape, and nearly every microbatch has one.
        torch.backends.cuda.enable_cudnn_sdp(False)
        return
    keep_freed_memory()
    # A resumed run must match an uninterrupted one, and by default some CPU kernels add in thread order.
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def keep_freed_memory() -> None:
    """Make glibc reuse the memory of freed tensors. By default it unmaps each large one, and pages it in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
