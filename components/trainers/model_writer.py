"""The writer of a Hugging Face folder from a stream of tensors, which holds at most one layer in memory."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from pawl.components.models.named_weights import in_buckets
from pawl.components.models.precision import rounded_for_export, stays_in_float32
from pawl.components.models.releases import Release

FILE_BYTES = 5 << 30


def write_model(
    folder: Path,
    module: Any,
    blanks: Mapping[str, Tensor],
    tensors: Iterable[tuple[str, Tensor]],
    writes: bool = True,
    dtype: torch.dtype = torch.float32,
) -> None:
    """Write `tensors` into `folder` as the weights of the stock `module`, which may be on the meta device.

    What the module's release holds besides them is written too.
    `blanks` have the names, shapes and types that `tensors` will have, under transformers' names in memory and with
    tied tensors once. A layer's tensors must come together. A rank that does not write only consumes the stream.
    A `dtype` of 16 bits rounds each tensor as it passes, but for buffers and the weights that must stay in float32.
    """
    if not writes:
        for _, tensor in tensors:
            if tensor.is_cuda:  # Gathers that were queued far ahead of the writer would time out.
                torch.cuda.synchronize()
        return
    module.save_pretrained(folder, state_dict={})
    release = Release.of(module, set(blanks))
    _with_dtype(release.config, dtype).save_pretrained(folder)
    rounded = partial(_rounded, module, dtype)
    planned = dict(_as_on_disk(module, release, rounded(_on_meta(blanks))))
    unloaded = {name: x for name, x in release.unloaded.items() if name not in planned}
    buckets = in_buckets(chain(planned.items(), rounded(_on_meta(unloaded))), FILE_BYTES)
    locations = _lay_out_files(folder, list(buckets))
    trained = _as_on_disk(module, release, rounded((name, x.cpu()) for name, x in tensors))
    for name, tensor in chain(trained, rounded((name, x[...]) for name, x in unloaded.items())):
        path, start = locations.pop(name)
        with path.open("r+b") as file:
            file.seek(start)
            file.write(tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    assert not locations, f"{min(locations)} was not written"


def _rounded(module: Any, dtype: torch.dtype, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    buffers = {name for name, _ in module.named_buffers()}
    for name, tensor in tensors:
        is_kept = dtype == torch.float32 or name in buffers or stays_in_float32(module, name, dtype)
        yield name, tensor if is_kept else rounded_for_export(name, tensor, dtype)


def _with_dtype(config: Any, dtype: torch.dtype) -> Any:
    """Set the configuration's dtype to that of the files, which does not depend on the compute precision."""
    config.dtype = dtype
    for part in filter(None, (getattr(config, name) for name in config.sub_configs)):
        _with_dtype(part, dtype)
    return config


def _on_meta(tensors: Mapping[str, Any]) -> Iterator[tuple[str, Tensor]]:
    return ((name, torch.empty(x.shape, dtype=x.dtype, device="meta")) for name, x in tensors.items())


def _as_on_disk(module: Any, release: Release, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Rename and split tensors as the files store them. For example, a layer's experts are fused only in memory."""
    for _, layer in groupby(tensors, lambda item: re.sub(r"(\.\d+)\..*", r"\1", item[0])):
        yield from ((release.name(name), x) for name, x in revert_weight_conversion(module, dict(layer)).items())


def _lay_out_files(folder: Path, buckets: list[dict[str, Tensor]]) -> dict[str, tuple[Path, int]]:
    """Write the headers, and return each tensor's file and offset. safetensors itself can write only from memory."""
    locations: dict[str, tuple[Path, int]] = {}
    for number, bucket in enumerate(buckets, 1):
        suffix = f"-{number:05d}-of-{len(buckets):05d}" if len(buckets) > 1 else ""
        path = folder / f"model{suffix}.safetensors"
        entries: dict[str, Any] = {}
        end = 0
        for name, x in sorted(bucket.items(), key=lambda item: -item[1].itemsize):  # Widest first, for alignment.
            entries[name] = {"dtype": _type_name(x.dtype), "shape": x.shape, "data_offsets": [end, end + x.nbytes]}
            end += x.nbytes
        header = json.dumps({"__metadata__": {"format": "pt"}} | entries).encode()
        header += b" " * (-len(header) % 8)
        path.write_bytes(len(header).to_bytes(8, "little") + header)
        locations |= {name: (path, 8 + len(header) + entry["data_offsets"][0]) for name, entry in entries.items()}
    if len(buckets) > 1:
        size = sum(x.nbytes for bucket in buckets for x in bucket.values())
        index = {"metadata": {"total_size": size}, "weight_map": {name: x[0].name for name, x in locations.items()}}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    return locations


def _type_name(dtype: torch.dtype) -> str:
    return json.loads(save({"x": torch.empty(0, dtype=dtype)})[8:])["x"]["dtype"]
