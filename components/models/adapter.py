"""LoRA through peft. The adapters are put into the model in place, so every pass of it goes through them."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from peft.utils import ModulesToSaveWrapper
from torch import Tensor

from pawl.components.errors import InputError, brief
from pawl.components.models.files import ModelFiles
from pawl.components.models.shards import fill, gathered, local
from pawl.components.models.slots import Slot, weight_slots
from pawl.components.recipe.schema import LoraSettings
from pawl.components.seeds import derive_seed

_NAME = "default"


class Adapter:
    def __init__(self, module: Any, settings: LoraSettings, files: ModelFiles) -> None:
        """A classifier's head is trained whole and saved with the adapter.

        On the meta device, call `initialise` once the module has weights, or `restore` without them.
        """
        self._slots = weight_slots(module)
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
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft finds GPT-2's transposed layers by itself.
            try:
                self._peft: Any = get_peft_model(module, config).eval()
            except (ValueError, TypeError) as error:
                raise InputError(f"model.lora: {brief(error)}") from None
        config.base_model_name_or_path, config.revision = files.name, files.commit  # Not this machine's cache.

        name_of = {id(slot.tensor): name for name, slot in self._slots.items()}
        self.layers: dict[str, Any] = {}  # peft's, by the name of the weight that each changes.
        self._copies: dict[str, Slot] = {}  # What is trained in place of a weight.
        for layer in module.modules():
            if isinstance(layer, LoraLayer):
                weight = layer.get_param() if hasattr(layer, "get_param") else layer.get_base_layer().weight
                if id(weight) in embeddings:
                    raise InputError("model.lora.target_modules: embeddings and the output layer cannot have adapters")
                self.layers[name_of[id(weight)]] = layer
            elif isinstance(layer, ModulesToSaveWrapper):
                copies = weight_slots(layer.modules_to_save[_NAME])
                self._copies |= {name_of[id(x)]: copies[name] for name, x in layer.original_module.named_parameters()}
        if module.device.type != "meta":
            self.initialise()

    def initialise(self) -> None:
        for name, layer in self.layers.items():
            down, up = layer.lora_A[_NAME].weight, layer.lora_B[_NAME].weight
            fill(down, initial_lora_a(name, down.shape))
            local(up).zero_()
        for name, copy in self._copies.items():
            local(copy.tensor).copy_(local(self._slots[name].tensor))

    def restore(self, trained: Mapping[str, Tensor]) -> None:
        """Whole, by their names in the module. The others, such as a frozen router's, change nothing."""
        module = self._peft.get_base_model()
        for name, blank in [(name, x) for name, x in module.named_parameters() if f".{_NAME}." in name]:
            path, _, attribute = name.rpartition(".")
            values = trained[name] if name in trained else torch.zeros(blank.shape)
            setattr(module.get_submodule(path), attribute, torch.nn.Parameter(values, blank.requires_grad))

    def disabled(self) -> AbstractContextManager[None]:
        """Within it the model is the frozen base."""
        return self._peft.disable_adapter()

    def merged(self, name: str) -> Tensor:
        """The whole of one of the base model's weights, as trained."""
        weight = gathered(self._copies.get(name, self._slots[name]).tensor)
        if (layer := self.layers.get(name)) is None:
            return weight
        with _whole_weight(layer.lora_A[_NAME]), _whole_weight(layer.lora_B[_NAME]):
            return weight + layer.get_delta_weight(_NAME).detach().to(weight.device)

    def save(self, folder: Path, writes: bool = True) -> None:
        """All ranks call it, and one writes."""
        own = {name: x for name, x in self._peft.named_parameters() if f".{_NAME}." in name}
        state = {name: gathered(x).cpu() for name, x in own.items()}
        if writes:
            # Left to decide about the embeddings, peft asks the Hub.
            self._peft.save_pretrained(folder, save_embedding_layers=False, state_dict=state)
            (folder / "README.md").unlink(missing_ok=True)  # An empty form.


def initial_lora_a(name: str, shape: Sequence[int]) -> Tensor:
    """peft's distribution, drawn from the name of the weight that it adapts, so that no layout changes it."""
    generator, bound = torch.Generator().manual_seed(derive_seed(0, name)), shape[1] ** -0.5
    return torch.empty(shape).uniform_(-bound, bound, generator=generator)


@contextmanager
def _whole_weight(linear: Any) -> Iterator[None]:
    own, linear.weight = linear.weight, torch.nn.Parameter(gathered(linear.weight))
    try:
        yield
    finally:
        linear.weight = own
