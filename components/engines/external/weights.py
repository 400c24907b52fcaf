"""How weights reach an external engine: converted to a checkpoint's tensors, then written to a shared buffer."""

import mmap
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from pawl.components.config.engine import Fp8Settings
from pawl.components.engines.external.fp8 import Fp8Layout
from pawl.components.errors import InputError, PawlError
from pawl.components.models.language_model import LanguageModel
from pawl.components.models.precision import float32_parameters
from pawl.components.models.releases import Release
from pawl.components.models.vision_model import VisionLanguageModel

_ALIGNMENT = 256


class CheckpointFormat:
    """Renames, casts and quantises tensors on `device` for the engines' loaders. `model` may be on the meta device.

    An engine builds the architecture that the folder names, so a language half is sent under its release's names.
    """

    def __init__(self, model: LanguageModel, dtype: torch.dtype, device: torch.device, fp8: Fp8Settings | None) -> None:
        self._module, self._dtype, self._device = model.module, dtype, device
        blanks = {name: tensor.to("meta") for name, tensor in model.weights().items()}
        self.shapes = {name: tensor.shape for name, tensor in blanks.items()}
        self._release = replace(Release.of(model.module, set(blanks)), unloaded={})
        if isinstance(model, VisionLanguageModel):  # The tower stays in Pawl's process.
            blanks = {name: tensor for name, tensor in blanks.items() if model.part_of(name) == "language"}
        # The engines, too, keep a router's weight or bias in float32, and rounding it would change their choices.
        wide = float32_parameters(model.module)
        self._cast = {name for name, parameter in model.module.named_parameters() if parameter not in wide}
        stored = revert_weight_conversion(self._module, dict(blanks))
        self._renamed = {name for name in blanks if name not in stored or stored[name].shape != blanks[name].shape}
        sent = {part: x.shape for name, whole in blanks.items() for part, x in self._as_stored(name, whole).items()}
        if sent.keys() != set(map(self._release.name, stored)):
            raise InputError(
                "this model's checkpoints fuse tensors that Pawl sends separately", key="rollout.engine.type"
            )
        self.fp8 = Fp8Layout(sent, fp8) if fp8 else None
        self.fp8_count = sum(sent[f"{name}.weight"].numel() for name in self.fp8.quantised) if self.fp8 else 0

    def require_known(self, bucket: Mapping[str, Tensor]) -> None:
        """Refuse a wrong name or shape, since the engines skip unknown names and truncate oversized tensors."""
        for name, tensor in bucket.items():
            if self.shapes.get(name) != tensor.shape:
                raise PawlError(f"The engine's model has no weight {name} of shape {tuple(tensor.shape)}.")

    def convert(self, bucket: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        for name, whole in bucket.items():
            for part, tensor in self._as_stored(name, whole.detach()).items():
                if self.fp8 and (layer := part.removesuffix(".weight")) in self.fp8.quantised:
                    yield from self.fp8.quantise(layer, tensor.to(self._device))
                else:
                    yield part, tensor.to(self._dtype) if name in self._cast else tensor

    def _as_stored(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        """Rename and split a tensor as a checkpoint does. A layer's experts, for example, are stored separately."""
        parts = revert_weight_conversion(self._module, {name: tensor}) if name in self._renamed else {name: tensor}
        return {self._release.name(part): x for part, x in parts.items()}


class Staging:
    """One growing buffer for all buckets, which Pawl writes and the engine's ranks read with `child/buckets.py`.

    On a GPU it is shared by CUDA IPC. On the host it is an unnamed file, so nothing outlives a kill. `device` is where
    the tensors come from. If that is a GPU and the buffer is `on_host`, the buffer is pinned.
    """

    def __init__(self, device: torch.device, on_host: bool = False) -> None:
        self._device, self._on_host = device, on_host or device.type != "cuda"
        self._memory: Tensor | None = None
        self._file: Any = None

    def write(self, bucket: Mapping[str, Tensor]) -> dict[str, Any]:
        """Copy a bucket to the buffer, and return a description of where its tensors are until the next call."""
        layout, end, is_cuda = [], 0, self._device.type == "cuda"
        for name, tensor in bucket.items():
            layout.append((name, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), end))
            end += tensor.nbytes + -tensor.nbytes % _ALIGNMENT
        size = max(end, _ALIGNMENT)
        memory = self._reserve(size)
        for tensor, (*_, start) in zip(bucket.values(), layout, strict=True):
            target = memory[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            target.copy_(tensor, non_blocking=is_cuda)
        if is_cuda:
            torch.cuda.synchronize(self._device)
        if self._on_host:
            return {"tensors": layout, "size": size, "path": f"/proc/{os.getpid()}/fd/{self._file.fileno()}"}
        return {"tensors": layout, "size": size, "cuda": tuple(memory.untyped_storage()._share_cuda_())}

    def leave_device(self) -> None:
        """Free what this process holds on the GPU. A buffer on the host stays for the next update."""
        if not self._on_host:
            self._memory = None
        if self._device.type == "cuda":
            torch.cuda.ipc_collect()
            torch.cuda.empty_cache()

    def release(self) -> None:
        if self._on_host and self._memory is not None:
            if self._device.type == "cuda":
                torch.cuda.check_error(torch.cuda.cudart().cudaHostUnregister(self._memory.data_ptr()))
            self._memory = None
            self._file.close()
        self.leave_device()

    def _reserve(self, size: int) -> Tensor:
        if self._memory is None or len(self._memory) < size:
            self.release()
            if self._on_host:
                self._memory = self._map_file(size)
            else:
                self._memory = torch.empty(size, dtype=torch.uint8, device=self._device)
        return self._memory

    def _map_file(self, size: int) -> Tensor:
        self._file = os.fdopen(os.memfd_create("pawl-weights"), "r+b", buffering=0)
        self._file.truncate(size)
        memory = torch.frombuffer(mmap.mmap(self._file.fileno(), size), dtype=torch.uint8)
        if self._device.type == "cuda":  # torch's own pinned memory could not be opened by another process.
            torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), size, 0))
        return memory
