"""LoRA through peft. The adapters are put into the model in place, so every pass of it goes through them."""

import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from peft.utils import ModulesToSaveWrapper
from torch import Tensor

from pawl.components.errors import InputError, brief
from pawl.components.models.files import ModelFiles
from pawl.components.recipe.schema import LoraSettings

_NAME = "default"


class Adapter:
    def __init__(self, module: Any, settings: LoraSettings, files: ModelFiles) -> None:
        """A classifier's head is trained whole and saved with the adapter."""
        self._base: dict[str, Tensor] = dict(module.state_dict(keep_vars=True))
        embeddings = {id(x.weight) for x in (module.get_input_embeddings(), module.get_output_embeddings()) if x}
        names = [name for name, _ in module.named_modules()]
        for key in ("target_modules", "exclude_modules"):
            for ending in getattr(settings, key):
                if not any(f".{name}".endswith(f".{ending}") for name in names):
                    raise InputError(f"model.lora.{key}: the model has no layer whose name ends in {ending}")
        config = LoraConfig(
            task_type="SEQ_CLS" if hasattr(module, "score") else "CAUSAL_LM",
            r=settings.rank,
            lora_alpha=settings.alpha,  # type: ignore[arg-type]
            target_modules=list(settings.target_modules) or "all-linear",
            exclude_modules=list(settings.exclude_modules) or None,
        )
        with torch.random.fork_rng([]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft finds GPT-2's transposed layers by itself.
            torch.default_generator.manual_seed(0)  # Every rank, and every replay from the start, must agree.
            try:
                self._peft: Any = get_peft_model(module, config).eval()
            except (ValueError, TypeError) as error:
                raise InputError(f"model.lora: {brief(error)}") from None
        config.base_model_name_or_path, config.revision = files.name, files.commit  # Not this machine's cache.

        self._layers: dict[int, Any] = {}  # By the id of the weight that each changes.
        self._replaced: dict[int, Tensor] = {}
        for layer in module.modules():
            if isinstance(layer, LoraLayer):
                weight = layer.get_param() if hasattr(layer, "get_param") else layer.get_base_layer().weight
                self._layers[id(weight)] = layer
            elif isinstance(layer, ModulesToSaveWrapper):
                pairs = zip(layer.original_module.parameters(), layer.modules_to_save[_NAME].parameters(), strict=True)
                self._replaced |= {id(old): new for old, new in pairs}
        if embeddings & self._layers.keys():
            raise InputError("model.lora.target_modules: the embeddings and the output layer cannot have adapters")

    def disabled(self) -> AbstractContextManager[None]:
        """Within it the model is the frozen base."""
        return self._peft.disable_adapter()

    def merged_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Under the base model's names, with tied tensors once. Each is made only when it is asked for."""
        seen = set()
        for name, weight in self._base.items():
            if id(weight) not in seen:
                seen.add(id(weight))
                merged = self._replaced.get(id(weight), weight).detach()
                if layer := self._layers.get(id(weight)):
                    merged = merged + layer.get_delta_weight(_NAME).detach()
                yield name, merged

    def save(self, folder: Path) -> None:
        self._peft.save_pretrained(folder, save_embedding_layers=False)  # Left to decide that, peft asks the Hub.
        (folder / "README.md").unlink(missing_ok=True)  # An empty form.
