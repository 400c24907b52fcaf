"""Reading the tensors that Pawl sends: a bucket of weights, or an image's features."""

import math
import mmap
from pathlib import Path
from typing import Any

import torch


def read_bucket(bucket: dict[str, Any]) -> list[tuple[str, torch.Tensor]]:
    """Copies, since a loader may hold one tensor back until the others of its layer have come."""
    if "cuda" in bucket:
        _, *handle = bucket["cuda"]  # Pawl's number for the device need not be this process's.
        storage = torch.UntypedStorage._new_shared_cuda(torch.cuda.current_device(), *handle)
        memory = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    else:
        with Path(bucket["path"]).open("r+b") as file:
            memory = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)
    tensors = []
    for name, type_name, shape, start in bucket["tensors"]:
        dtype = getattr(torch, type_name)
        tensors.append(
            (name, memory[start : start + math.prod(shape) * dtype.itemsize].view(dtype).view(shape).clone())
        )
    if memory.is_cuda:
        torch.cuda.synchronize()
    return tensors


def read_features(image: dict[str, Any]) -> torch.Tensor:
    """[run, token, feature]"""
    features = torch.frombuffer(bytearray(image["features"]), dtype=torch.float32)
    return features.view(len(image["starts"]), image["length"], -1)
