"""Loading a stock transformers model from a folder, with its weights or without."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig
from transformers.utils import logging

from pawl.components.errors import InputError
from pawl.components.models.layerwise import read_slots
from pawl.components.models.named_weights import weight_slots
from pawl.components.models.precision import Unrounded, float32_parameters, is_stored_in_bfloat16
from pawl.components.models.towers import drop_unused_towers
from pawl.components.models.weight_files import mapped_tensors, stored_tensors, weight_files


@dataclass(frozen=True)
class StockLoader:
    """How one kind of model is built from a folder."""

    auto_class: Any = AutoModelForCausalLM
    config_changes: dict[str, Any] = field(default_factory=dict)
    new_weights: tuple[str, ...] = ()  # Name prefixes of the weights that start at 0 if a folder lacks them.
    reads_images: bool = False  # Whether a multimodal model keeps its vision tower.

    def load(self, folder: Path, dtype: torch.dtype, device: torch.device, trust_remote_code: bool) -> Any:
        module, missing = self._read(folder, dtype, trust_remote_code)
        for name in self.require_weights(folder, missing):
            module.get_parameter(name).detach().zero_()
        wide = float32_parameters(module)
        for parameter in module.parameters():
            # A copy, since weights mapped from a file are unaligned and matrix kernels round by alignment.
            parameter.data = parameter.data.to(device, torch.float32 if parameter in wide else None, copy=True)
        return module.to(device)

    def read_unrounded(self, loaded: Any, dtype: torch.dtype, folder: Path, trust_remote_code: bool) -> Unrounded:
        """Return, on the host, the stored values that `load` rounded. Weights kept in float32 are restored in place."""
        if dtype == torch.float32 or is_stored_in_bfloat16(folder):
            return {}
        slots, blank, unrounded = weight_slots(loaded), self.blank(folder, trust_remote_code), Unrounded()
        for name, stored in read_slots(weight_slots(blank), blank, folder, self.require_weights):
            tensor = slots[name].tensor
            if tensor.dtype != dtype:
                tensor.detach().copy_(stored)
            elif not stored.to(dtype).float().equal(stored):
                unrounded[tensor] = stored.detach().clone()
        return unrounded

    def blank(self, folder: Path, trust_remote_code: bool) -> Any:
        """Build the model in float32, with its parameters on the meta device. The folder need not hold weights."""
        from accelerate import init_empty_weights

        config = self._config(folder, trust_remote_code)

        def build() -> Any:
            with init_empty_weights(include_buffers=False):
                module = self.auto_class.from_config(config, dtype=torch.float32, trust_remote_code=trust_remote_code)
            module.tie_weights()
            return module

        module = build()
        if any(_stored_apart(folder, slot.names) for slot in weight_slots(module).values() if len(slot.names) > 1):
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False  # `load` unties them too.
            module = build()
        return self._as_from(module, folder)

    def require_weights(self, folder: Path, missing: set[str]) -> set[str]:
        """Return `missing`, the weights that the folder lacks. Raise `InputError` unless all are `new_weights`."""
        if lacking := {name for name in missing if not name.startswith(self.new_weights)}:
            raise InputError(f"{folder} lacks {len(lacking)} of the model's weights, such as {min(lacking)}")
        return missing

    def _config(self, folder: Path, trust_remote_code: bool) -> Any:
        """Return the configuration of the model as Pawl holds it, which is never quantised."""
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code, **self.config_changes)
        for part in (config, config.get_text_config()):
            vars(part).pop("quantization_config", None)
        return config

    def _read(self, folder: Path, dtype: torch.dtype, trust_remote_code: bool) -> tuple[Any, set[str]]:
        """Load the stock module, and return it with the names of the weights that the folder lacks."""
        with torch.device("meta"):  # The automatic class chooses the model's class, and the part of the config for it.
            chosen = self.auto_class.from_config(
                self._config(folder, trust_remote_code), trust_remote_code=trust_remote_code
            )
        options = {"config": chosen.config, "state_dict": stored_tensors(folder), "dtype": dtype}
        with self._expecting_new_weights():
            module, report = type(chosen).from_pretrained(None, **options, output_loading_info=True)
        return self._as_from(module, folder), set(report["missing_keys"]) & module.state_dict().keys()

    def _as_from(self, module: Any, folder: Path) -> Any:
        """Give the module what it would have if transformers had read it from the folder, less its unused towers."""
        module.name_or_path = module.config.name_or_path = str(folder)
        if module.can_generate() and (folder / "generation_config.json").exists():
            module.generation_config = GenerationConfig.from_pretrained(folder)
        drop_unused_towers(module, folder, self.reads_images)
        return module

    @contextmanager
    def _expecting_new_weights(self) -> Iterator[None]:
        """Keep transformers from warning about a change of head."""
        verbosity = logging.get_verbosity()
        logging.set_verbosity(logging.ERROR if self.new_weights else verbosity)
        try:
            yield
        finally:
            logging.set_verbosity(verbosity)


def _stored_apart(folder: Path, names: list[str]) -> bool:
    """Return whether the files hold different values under names that config.json ties together."""
    tensors = [x for path in filter(Path.exists, weight_files(folder)) for x in mapped_tensors(path, names).values()]
    return not all(tensor.equal(tensors[0]) for tensor in tensors[1:])
