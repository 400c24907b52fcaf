"""The export of a model with its adapters merged, by one process that reads the base from its files."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from pawl.components.models.adapter import Adapter
from pawl.components.models.merging import merged_weights
from pawl.components.trainers.model_writer import write_model


def export_merged(
    adapter: Adapter,
    trained: Mapping[str, Tensor],
    folder: Path,
    device: torch.device,
    dtype: torch.dtype = torch.float32,
) -> None:
    """Write the policy, given the adapter's whole `trained` tensors. `device` merges in float32, before rounding."""
    stock = adapter.source.blank()
    blanks = stock.weights()
    weights = ((name, x.to(blanks[name].dtype)) for name, x in merged_weights(adapter, trained, device))
    write_model(folder, stock.module, blanks, weights, dtype=dtype)
