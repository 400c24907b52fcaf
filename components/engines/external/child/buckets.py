"""Readers of the tensors that Pawl sends: a bucket of weights, or an image's features."""

import math
import mmap
from pathlib import Path
from typing import Any

import torch


def read_bucket(bucket: dict[str, Any], group: Any = None) -> list[tuple[str, torch.Tensor]]:
    """Return copies of a bucket's tensors, since a loader may hold one until the rest of its layer has arrived.

    `group` is the engine's tensor-parallel group, whose ranks all make this call together.
    """
    if "path" in bucket:
        with Path(bucket["path"]).open("r+b") as file:
            memory = torch.frombuffer(mmap.mmap(file.fileno(), bucket["size"]), dtype=torch.uint8)
    elif group is None or group.world_size == 1:
        memory = _open_on_device(bucket)
    else:  # Only the first rank is on Pawl's GPU. Any other would need a CUDA context there to open the memory.
        memory = torch.empty(bucket["size"], dtype=torch.uint8, device=group.device)
        if group.rank_in_group == 0:
            opened = _open_on_device(bucket)  # This reference keeps the memory open until the copy has ended.
            memory.copy_(opened)
        group.broadcast(memory, 0)
    tensors = []
    for name, type_name, shape, start in bucket["tensors"]:
        dtype = getattr(torch, type_name)
        end = start + math.prod(shape) * dtype.itemsize
        tensors.append((name, memory[start:end].view(dtype).view(shape).clone()))
    if memory.is_cuda:
        torch.cuda.synchronize()
    return tensors


def _open_on_device(bucket: dict[str, Any]) -> torch.Tensor:
    _, *handle = bucket["cuda"]  # Pawl's number for the device need not be this process's.
    storage = torch.UntypedStorage._new_shared_cuda(torch.cuda.current_device(), *handle)
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)[: bucket["size"]]


def read_features(image: dict[str, Any]) -> torch.Tensor:
    """Return an image's features as [run of image tokens, token, feature]."""
    features = torch.frombuffer(bytearray(image["features"]), dtype=torch.float32)
    return features.view(len(image["starts"]), image["length"], -1)
