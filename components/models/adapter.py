"""LoRA through peft. The adapters are added to the model in place, so every forward pass goes through them."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft.tuners.lora import Linear, LoraLayer, ParamWrapper
from peft.utils import ModulesToSaveWrapper
from safetensors.torch import save_file
from torch import Tensor

from pawl.components.config.lora import LoraSettings
from pawl.components.core.seeds import derive_seed
from pawl.components.errors import InputError
from pawl.components.models import adapter_config, adapter_files, nf4
from pawl.components.models.adapter_dropout import AdapterDropout
from pawl.components.models.language_model import LanguageModel
from pawl.components.models.model_source import ModelSource
from pawl.components.models.named_weights import weight_slots
from pawl.components.models.peft_format import ADAPTER_NAME, START, TRAINED, read_adapter, saved_name
from pawl.components.models.shards import fill, gathered, local
from pawl.components.models.token_rows import TokenRows


class Adapter:
    """All that LoRA adds to one model: low-rank matrices, copies of layers that train in full, and new tokens' rows.

    Its tensors go by their parameters' names. With a blank model, call `initialise` once that has weights.
    """

    def __init__(
        self, model: LanguageModel, settings: LoraSettings, source: ModelSource, frozen: Sequence[str] = ()
    ) -> None:
        """Add the adapters to every chosen layer but the `frozen` ones, and put the base of a blank model into NF4."""
        module, self.settings, self.source, self._stock = model.module, settings, source, model.slots
        folder = adapter_files.find_adapter(settings.adapter) if settings.adapter else None
        self.quantised = nf4.quantisable_weights(model) if settings.base == "nf4" else []
        embeddings = adapter_config.embedding_layers(module)
        token_ids = adapter_config.trained_tokens_of_adapter(module, folder) if folder else {}
        if folder:
            layout, key = adapter_config.layout_of_adapter(folder), adapter_files.KEY
        else:
            layout, key = adapter_config.layout_of_recipe(module, settings, frozen), "model.lora"
        self._peft = adapter_config.inject(module, layout, key)

        self.layers: dict[str, Any] = {}  # peft's layers, by the name of the weight that each adapts.
        self.rows: dict[str, TokenRows] = {}  # By the name of the table whose rows they replace.
        self.copies: dict[str, str] = {}  # The names of the copies that train in full, by the original's name.
        self._find_layers(module, embeddings)
        self._add_rows(embeddings, token_ids)
        if folder:
            self._add_start(module)
        self._slots = {name: slot for name, slot in weight_slots(module).items() if ADAPTER_NAME.search(name)}
        self._names = {id(slot.owner): name for name, slot in self._slots.items()}
        self._weights = {self.name_of(x): weight for weight in self.layers for x in self.matrices(weight)}
        self._stored = read_adapter(self._peft, self._slots, folder) if folder else {}
        self.touches_embeddings = bool(self.rows) or any(f"{name}.weight" in self.copies for name in embeddings)

        for name in self.quantised:
            weight = nf4.hold_in_nf4(module, name, self._stock[name], source.dtype)
            if isinstance(layer := self.layers.get(name), ParamWrapper):
                weight.adapt = partial(_with_active_adapter, layer)
        linear = {name: self.matrices(name) for name, layer in self.layers.items() if isinstance(layer, Linear)}
        if settings.dropout and not linear:
            raise InputError("the adapters of routers and fused experts cannot have dropout", key="model.lora.dropout")
        self.dropout = AdapterDropout(module, linear, settings) if settings.dropout else None
        if model.device.type != "meta":
            self.initialise()

    def matrices(self, weight: str) -> tuple[Any, Any]:
        """Return the modules that hold A and B of a weight's adapter."""
        return self.layers[weight].lora_A[TRAINED], self.layers[weight].lora_B[TRAINED]

    def name_of(self, matrix: Any) -> str:
        return self._names[id(matrix)]

    def trained(self) -> dict[str, Tensor]:
        """Return the parameters that learn, which may be sharded."""
        return {name: slot.tensor for name, slot in self._slots.items() if slot.tensor.requires_grad}

    def initial(self, name: str) -> Tensor | None:
        """Return a parameter's first values in float32, or None if they come from the base model."""
        if name in self._stored:
            return self._stored[name].float()
        if (weight := self._weights.get(name)) is None:
            return None
        shape, rank = self._slots[name].tensor.shape, self.layers[weight].r[TRAINED]
        return _drawn(weight, shape, rank, self.settings.init) if ".lora_A." in name else torch.zeros(shape)

    def values(self, name: str, trained: Mapping[str, Tensor], of_base: Tensor | None = None) -> Tensor:
        """Return a parameter's float32 values: those in `trained`, or else its first ones, which may be `of_base`."""
        values = trained[name] if name in trained else self.initial(name)
        if values is None:
            assert of_base is not None
            return of_base.float()
        if of_base is not None and len(values) < len(of_base):  # The recipe adds tokens to a stored adapter's.
            return torch.cat([values, of_base[len(values) :].to(values)])
        return values.float()

    def initialise(self) -> None:
        originals = {copy: self._stock[name] for name, copy in self.copies.items()}
        tables = {self.rows_name(table): (self._stock[table], rows.token_ids) for table, rows in self.rows.items()}
        for own_name, slot in self._slots.items():
            name = own_name.replace(f".{START}", f".{TRAINED}")
            if name in tables:
                table, token_ids = tables[name]
                fill(slot.tensor, self.values(name, {}, gathered(table.tensor)[token_ids]))
            elif name in originals and name not in self._stored:
                local(slot.tensor).copy_(local(originals[name].tensor))
            else:
                fill(slot.tensor, self.values(name, {}))

    def rows_name(self, table: str) -> str:
        return f"{table.removesuffix('.weight')}.token_adapter.trainable_tokens_delta.{TRAINED}"

    def dropping(self, seed: int, device: torch.device) -> AbstractContextManager[None]:
        """Return a context in which the adapters have dropout, if the recipe asks for it."""
        return self.dropout.dropping(seed, device) if self.dropout else nullcontext()

    @contextmanager
    def as_reference(self) -> Iterator[None]:
        """Within this context the model is the policy that the run began with: the base, and any starting adapter."""
        learning = list(self.trained())
        try:
            self._activate(START if self.settings.adapter else None)
            yield
        finally:
            self._activate(TRAINED)
            for name, slot in self._slots.items():  # peft changes these flags as it switches.
                slot.tensor.requires_grad_(name in learning)

    def save(self, folder: Path, trained: Mapping[str, Tensor]) -> None:
        """Write the adapter in peft's format, given the whole `trained` tensors. The others have not changed."""
        config, files = copy.deepcopy(self._peft.peft_config[TRAINED]), self.source.files
        config.base_model_name_or_path, config.revision = files.name, files.commit  # peft would record a local path.
        token_ids = {table.removesuffix(".weight"): rows.token_ids for table, rows in self.rows.items()}
        config.trainable_token_indices = token_ids or None
        config.inference_mode = True
        if self.settings.dropout_on == "input" and not config.target_parameters:  # peft has no other dropout.
            config.lora_dropout = self.settings.dropout
        adapter_config.in_fixed_order(config)
        config.save_pretrained(folder)
        state = {
            saved_name(alias): self.values(name, trained).to("cpu", copy=True).contiguous()
            for name, slot in self._slots.items()
            for alias in slot.names
            if f".{START}" not in alias
        }
        save_file(state, folder / adapter_files.WEIGHT_FILES[0], metadata={"format": "pt"})

    def _activate(self, name: str | None) -> None:
        for part in self._peft.modules():
            if isinstance(part, TokenRows):
                part.active = name
            elif isinstance(part, LoraLayer | ModulesToSaveWrapper):
                part.enable_adapters(name is not None)
                part.set_adapter(name or TRAINED, inference_mode=True)

    def _find_layers(self, module: Any, embeddings: Mapping[str, Any]) -> None:
        name_of = {id(slot.tensor): name for name, slot in self._stock.items()}
        for path, layer in module.named_modules():
            if isinstance(layer, LoraLayer):
                if layer.get_base_layer() in embeddings.values():
                    key = adapter_files.KEY if self.settings.adapter else "model.lora.target_modules"
                    hint = None if self.settings.adapter else "model.lora.train_embeddings trains them in full."
                    raise InputError("embeddings and the output layer cannot have adapters", key=key, hint=hint)
                weight = layer.get_param() if isinstance(layer, ParamWrapper) else layer.get_base_layer().weight
                self.layers[name_of[id(weight)]] = layer
            elif isinstance(layer, ModulesToSaveWrapper):
                for name, original in layer.original_module.state_dict(keep_vars=True).items():
                    self.copies.setdefault(name_of[id(original)], f"{path}.modules_to_save.{TRAINED}.{name}")

    def _add_rows(self, embeddings: Mapping[str, Any], stored_ids: Mapping[str, list[int]]) -> None:
        """Give new tokens trained rows, in the tables that do not train in full."""
        name_of = {id(slot.tensor): name for name, slot in self._stock.items()}
        adapters = (TRAINED, START) if self.settings.adapter else (TRAINED,)
        for path, layer in embeddings.items():
            table, ids = name_of[id(layer.weight)], [*stored_ids.get(path, ()), *self.source.files.new_token_ids]
            if table in self.rows:
                self.rows[table].apply_to(layer)
            elif ids and table not in self.copies:
                if max(ids) >= len(layer.weight):
                    hint = "Name the tokens that it added in model.lora.new_tokens."
                    raise InputError(
                        f"it trains token {max(ids)}, which the model lacks", key=adapter_files.KEY, hint=hint
                    )
                self.rows[table] = TokenRows(layer, list(dict.fromkeys(ids)), adapters)

    def _add_start(self, module: Any) -> None:
        """Give every adapted layer a second, frozen adapter, which will keep the first values."""
        config = self._peft.peft_config[TRAINED]
        for layer in self.layers.values():
            layer.update_layer(START, layer.r[TRAINED], lora_alpha=layer.lora_alpha[TRAINED], config=config)
        wrappers = [part for part in module.modules() if isinstance(part, ModulesToSaveWrapper)]
        copies = copy.deepcopy([wrapper.modules_to_save[TRAINED] for wrapper in wrappers])  # Together, to keep ties.
        for wrapper, each in zip(wrappers, copies, strict=True):
            wrapper.modules_to_save[START] = each
            wrapper.update(START)
        for name, parameter in module.named_parameters():
            if f".{START}" in name:
                parameter.requires_grad_(False)


def factors(layer: Any, down: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    """Return the two stacks of matrices whose product, once scaled, is what an adapter adds to fused experts."""
    experts = layer.num_experts
    down, up = down.unflatten(0, (experts, -1)), up.unflatten(1, (-1, experts)).permute(2, 0, 1)
    return (down.mT, up.mT) if getattr(layer.get_base_layer(), "is_transposed", False) else (up, down)


def _with_active_adapter(layer: Any, experts: Tensor) -> Tensor:
    if layer.disable_adapters or experts.is_meta:
        return experts
    (name,) = layer.active_adapters
    left, right = factors(layer, layer.lora_A[name].weight, layer.lora_B[name].weight)
    return torch.baddbmm(experts, left.to(experts.dtype), right.to(experts.dtype), alpha=layer.scaling[name])


def _drawn(weight: str, shape: Sequence[int], rank: int, distribution: str) -> Tensor:
    """Draw A, seeded by the adapted weight's name so that no parallel layout changes it."""
    generator, inputs = torch.Generator().manual_seed(derive_seed(0, weight)), shape[1]
    if distribution == "xavier":
        return torch.empty(shape).normal_(0, (2 / (inputs + rank)) ** 0.5, generator=generator)
    return torch.empty(shape).uniform_(-(inputs**-0.5), inputs**-0.5, generator=generator)
