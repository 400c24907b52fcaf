"""Writing a Hugging Face folder from a stream of tensors, with no more than one layer in memory."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from pawl.components.trainers.snapshot import in_buckets

FILE_BYTES = 5 << 30


def write_model(
    folder: Path, module: Any, blanks: Mapping[str, Tensor], tensors: Iterable[tuple[str, Tensor]], writes: bool = True
) -> None:
    """`module` is the stock model in float32, which may be on the meta device.

    `blanks` have the names, shapes and types that `tensors` will have, under transformers' names in memory and with
    tied tensors once. The tensors of a layer must come together. A rank that does not write only takes them.
    """
    if not writes:
        for _, tensor in tensors:
            if tensor.is_cuda:  # Gathers that were queued far ahead of the writer would time out.
                torch.cuda.synchronize()
        return
    module.save_pretrained(folder, state_dict={})
    on_meta = ((name, torch.empty(x.shape, dtype=x.dtype, device="meta")) for name, x in blanks.items())
    places = _lay_out_files(folder, list(in_buckets(_as_on_disk(module, on_meta), FILE_BYTES)))
    for name, tensor in _as_on_disk(module, ((name, x.cpu()) for name, x in tensors)):
        path, start = places.pop(name)
        with path.open("r+b") as file:
            file.seek(start)
            file.write(tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    assert not places, f"{min(places)} was not written"


def _as_on_disk(module: Any, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Files name and divide some tensors otherwise than memory does, such as a layer's experts."""
    for _, layer in groupby(tensors, lambda item: re.sub(r"(\.\d+)\..*", r"\1", item[0])):
        yield from revert_weight_conversion(module, dict(layer)).items()


def _lay_out_files(folder: Path, buckets: list[dict[str, Tensor]]) -> dict[str, tuple[Path, int]]:
    """Write the headers, as safetensors itself writes only from memory. Returns where each tensor's bytes go."""
    places: dict[str, tuple[Path, int]] = {}
    for number, bucket in enumerate(buckets, 1):
        path = folder / f"model{f'-{number:05d}-of-{len(buckets):05d}' if len(buckets) > 1 else ''}.safetensors"
        entries: dict[str, Any] = {}
        end = 0
        for name, x in sorted(bucket.items(), key=lambda item: -item[1].itemsize):  # So that each is aligned.
            entries[name] = {"dtype": _type_name(x.dtype), "shape": x.shape, "data_offsets": [end, end + x.nbytes]}
            end += x.nbytes
        header = json.dumps({"__metadata__": {"format": "pt"}} | entries).encode()
        header += b" " * (-len(header) % 8)
        path.write_bytes(len(header).to_bytes(8, "little") + header)
        places |= {name: (path, 8 + len(header) + entry["data_offsets"][0]) for name, entry in entries.items()}
    if len(buckets) > 1:
        size = sum(x.nbytes for bucket in buckets for x in bucket.values())
        index = {"metadata": {"total_size": size}, "weight_map": {name: x[0].name for name, x in places.items()}}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    return places


def _type_name(dtype: torch.dtype) -> str:
    return json.loads(save({"x": torch.empty(0, dtype=dtype)})[8:])["x"]["dtype"]
