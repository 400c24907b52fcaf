"""A prediction, before a run starts, of whether a model will take the fast path."""

from contextlib import suppress
from pathlib import Path

import torch

from pawl.components.kernels.attention_hook import IMPLEMENTATION, UnshareableError
from pawl.components.models.language_model import LanguageModel
from pawl.components.models.weight_files import weight_files

_MOST_PROBED_BYTES = 2 << 30


def forecast_slow_reason(
    kind: type[LanguageModel], folder: Path, dtype: torch.dtype, trust_remote_code: bool
) -> str | None:
    """Return why the model will take the slow path, or None. Only a small model is loaded and probed in full."""
    files = weight_files(folder)
    if all(map(Path.exists, files)) and sum(file.stat().st_size for file in files) <= _MOST_PROBED_BYTES:
        return kind.load(folder, dtype, torch.device("cpu"), trust_remote_code).slow_reason
    model = kind.blank(folder, trust_remote_code)
    if model.slow_reason or kind is not LanguageModel:
        return model.slow_reason
    model.to("meta").use_attention(IMPLEMENTATION)
    row = torch.zeros(2, dtype=torch.int64, device="meta")
    with suppress(RuntimeError, ValueError, TypeError):  # Layers that read values fail on the meta device.
        try:
            model.forward_row(
                row,
                row,
                lambda query, key, value, rule: value.new_empty(2, len(query), value.shape[-1]),
                lambda layer, inputs: layer.shape.split(inputs.channels)[2],
            )
        except UnshareableError as error:
            return str(error)
    return None
