"""The record from which a model is built, and built again without weights whenever its files are read."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from pawl.components.config.model import ModelSettings
from pawl.components.models.files import ModelFiles
from pawl.components.models.language_model import LanguageModel
from pawl.components.models.layerwise import stored_weights
from pawl.components.models.precision import is_stored_in_bfloat16, round_parameters


@dataclass(frozen=True)
class ModelSource:
    kind: type[LanguageModel]
    files: ModelFiles
    settings: ModelSettings
    dtype: torch.dtype  # The compute precision.

    def blank(self) -> LanguageModel:
        return self.kind.blank(self.files.local_folder(), self.settings.trust_remote_code)

    def stored_weights(self, precision: torch.dtype = torch.float32) -> Iterator[tuple[str, Tensor]]:
        """Yield every weight whole, on the host, one layer at a time. A new head is zeros.

        The values are those of a model that computes in `precision`. They come in bfloat16 if that loses nothing more.
        """
        blank, folder = self.blank(), self.files.local_folder()
        if precision == torch.bfloat16 or is_stored_in_bfloat16(folder):  # Most files then need no conversion.
            round_parameters(blank.module, torch.bfloat16)
        new = {name: slot.tensor.shape for name, slot in blank.slots.items()}
        for name, tensor in stored_weights(blank, blank.module, folder):
            del new[name]
            yield name, tensor.detach()
        yield from ((name, torch.zeros(shape)) for name, shape in new.items())
