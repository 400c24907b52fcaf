"""A stock causal model, split into a body that shares prefixes and a head that can run in chunks."""

import math
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

from pawl.components.errors import InputError, PawlError, brief
from pawl.components.images.sight import Sight
from pawl.components.models.attention import IMPLEMENTATION, Attention
from pawl.components.models.cpu_linear import speed_up_linear_layers
from pawl.components.models.distribution import finish_logits
from pawl.components.models.division import Division, largest
from pawl.components.models.files import weight_files
from pawl.components.models.hardware import on_one_thread, return_freed_memory
from pawl.components.models.slots import weight_slots
from pawl.components.models.tree_attention import KeysAndValues, TreeAttention
from pawl.components.packing.buckets import WIDTH_MULTIPLE, padded_width
from pawl.components.packing.tree import build_tree

Result = TypeVar("Result")


class LanguageModel(torch.nn.Module):
    """`slow_reason` says why prefixes cannot be shared, or is None if they can.

    On the slow path padded sequences go through the model's own forward pass. Its features are then its logits
    already, followed by the hidden state if it has a value head, so nothing is assumed about the architecture.
    """

    auto_class: Any = AutoModelForCausalLM
    config_changes: ClassVar[dict[str, Any]] = {}
    new_weights: tuple[str, ...] = ()  # Beginnings of the names of those that start at 0 if a folder lacks them.

    def __init__(self, module: Any) -> None:
        """A module on the meta device needs its `device` set and `choose_path` called, once it has weights."""
        super().__init__()
        self.module = module.eval()  # Dropout would make trainer and sampler describe different distributions.
        self.device: torch.device = module.device  # Where it computes. Its weights may rest elsewhere.
        self.division = Division()
        self.slots = weight_slots(module)
        self.value_head: torch.nn.Linear | None = None
        self.sight: Sight | None = None  # Whoever builds a vision-language model gives it the run's.
        self._config = module.config.get_text_config()
        self.slow_reason = _known_obstacle(module, self._config)
        if self.device.type != "meta":  # One that will be sharded starts there.
            speed_up_linear_layers(module)
            self.choose_path()

    @classmethod
    @on_one_thread()  # A run's workers all load at once.
    def load(cls, folder: Path, dtype: torch.dtype, device: torch.device, trust_remote_code: bool = False) -> Self:
        module, missing = cls._read(folder, dtype=dtype, trust_remote_code=trust_remote_code, output_loading_info=True)
        for name in cls.require_weights(folder, missing):
            module.get_parameter(name).detach().zero_()
        for parameter in module.parameters():
            # A copy, since weights mapped from a file are unaligned and matrix kernels round by alignment.
            parameter.data = parameter.data.to(device, copy=True)
        model = cls(module.to(device))
        return_freed_memory()
        return model

    @classmethod
    def blank(cls, folder: Path, trust_remote_code: bool = False) -> Self:
        """In float32, with its parameters on the meta device. The folder need not have the weights."""
        from accelerate import init_empty_weights

        config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code, **cls.config_changes)

        def build() -> Any:
            with init_empty_weights(include_buffers=False):
                module = cls.auto_class.from_config(config, dtype=torch.float32, trust_remote_code=trust_remote_code)
            module.tie_weights()
            return module

        module = build()
        if any(_stored_apart(folder, slot.names) for slot in weight_slots(module).values() if len(slot.names) > 1):
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False  # As `load` has it.
            module = build()
        if module.can_generate() and (folder / "generation_config.json").exists():
            module.generation_config = GenerationConfig.from_pretrained(folder)
        return cls(module)

    @classmethod
    def require_weights(cls, folder: Path, missing: set[str]) -> set[str]:
        """Returns the missing weights, if all of them may be new."""
        if lacking := {name for name in missing if not name.startswith(cls.new_weights)}:
            raise InputError(f"{folder} lacks {len(lacking)} of the model's weights, such as {min(lacking)}")
        return missing

    @classmethod
    def _read(cls, folder: Path, **options: Any) -> tuple[Any, set[str]]:
        """The module, and the names of the weights that the folder lacks."""
        module, report = cls.auto_class.from_pretrained(folder, **cls.config_changes, **options)
        return module, set(report["missing_keys"])

    def forward(self, work: Callable[[], Result]) -> Result:
        """A trainer uses the weights only within this call, for which FSDP2 gathers those outside the layers."""
        return work()

    @torch.no_grad()
    def choose_path(self) -> None:
        if self.slow_reason is None:
            self.slow_reason = self(self._try_sharing)

    def add_value_head(self) -> None:
        weight = self.module.get_output_embeddings().weight
        self.value_head = torch.nn.Linear(weight.shape[1], 1, bias=False, device=weight.device)
        torch.nn.init.zeros_(self.value_head.weight)

    @property
    def vocab_size(self) -> int:
        return self._config.vocab_size

    def weights(self) -> dict[str, Tensor]:
        """The state by Hugging Face name, with tied tensors once."""
        return {name: slot.tensor.detach() for name, slot in self.slots.items()}

    def indices(self, values: np.ndarray | Sequence[int] | Sequence[Sequence[int]]) -> Tensor:
        return torch.as_tensor(values, dtype=torch.int64, device=self.device)

    def keys(self, token_ids: np.ndarray, media: Sequence[str], is_cut: bool = False) -> np.ndarray:
        """What stands for a sequence's ids in the other methods. For text it is those ids; see `Sight`."""
        if media and self.sight is None:
            raise PawlError("A sequence has images, and this model was built to read only text.")
        return self.sight.keys(token_ids, media, is_cut) if self.sight else token_ids

    def shifts(self, token_ids: np.ndarray) -> np.ndarray:
        """How far each token moves the position of those after it, less one."""
        return np.zeros_like(token_ids)

    def release_images(self, keeping: Collection[str] = (), backward: bool = False) -> None:
        """Drop the features of other images. With `backward`, their gradients first go through the tower."""

    def forward_row(self, token_ids: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        """Features [tokens, hidden] of one row of tokens, in which `attention` decides who sees whom."""
        output = self.module.base_model(
            input_ids=token_ids[None], position_ids=positions[None], use_cache=False, pawl_attention=attention
        )
        return output.last_hidden_state.squeeze(0)

    def features(
        self, sequences: Sequence[np.ndarray], opening: Sequence[KeysAndValues] = ()
    ) -> tuple[Tensor, list[np.ndarray]]:
        """Features of the tokens after the opening, and for each sequence the row of each of its tokens."""
        if self.slow_reason is None:
            attention = TreeAttention(build_tree(sequences), opening, self.division, self.shifts)
            token_ids, positions = self.indices(attention.token_ids), self.indices(attention.positions)
            return attention.whole_row(self.forward_row(token_ids, positions, attention))
        ends = np.cumsum([len(sequence) for sequence in sequences])
        return self._plain_features(sequences), np.split(np.arange(ends[-1]), ends[:-1])

    def logits(self, features: Tensor) -> Tensor:
        if self.slow_reason is not None:
            return (features if self.value_head is None else features[:, : -self.value_head.in_features]).float()
        return finish_logits(self.module.get_output_embeddings()(features), *self.logit_scale_and_cap)

    @property
    def logit_scale_and_cap(self) -> tuple[float, float | None]:
        scale = (getattr(self._config, "logit_scale", None) or 1) / (getattr(self._config, "logits_scaling", None) or 1)
        return scale, getattr(self._config, "final_logit_softcapping", None)

    def values(self, features: Tensor) -> Tensor:
        assert self.value_head is not None
        return in_float32(self.value_head, features[:, -self.value_head.in_features :])[:, 0]

    def _own_forward(self, token_ids: Tensor) -> Tensor:
        """The slow path's features for [rows, width] ids."""
        if self.value_head is None:
            return self.module(input_ids=token_ids, use_cache=False).logits
        output = self.module(input_ids=token_ids, use_cache=False, output_hidden_states=True)
        return torch.cat([output.logits.float(), output.hidden_states[-1].float()], -1)

    def _as_own_forward(self, features: Tensor) -> Tensor:
        """What `_own_forward` would give, from the fast path's features."""
        return self.logits(features)

    def _plain_features(self, sequences: Sequence[np.ndarray]) -> Tensor:
        """Padding comes after a sequence, where a causal model does not look, so there is no mask."""
        if _follows_longest_row(self._config):
            spare = int(largest(self.indices([len(sequences)]), self.division.lockstep)) - len(sequences)
            rows = [*sequences, *np.zeros((spare, 1), dtype=np.int64)]
            return torch.cat([self._own_forward(self.indices(row)[None])[0] for row in rows])
        lengths = np.array([len(sequence) for sequence in sequences])
        width = padded_width(lengths.max(), math.lcm(WIDTH_MULTIPLE, self.division.multiple))
        width = min(width, getattr(self._config, "max_position_embeddings", None) or width)
        is_real = np.arange(max(width, lengths.max())) < lengths[:, None]
        padded = np.zeros(is_real.shape, dtype=np.int64)
        padded[is_real] = np.concatenate(sequences)
        return self._own_forward(self.indices(padded)).flatten(0, 1)[self.indices(np.flatnonzero(is_real))]

    def _try_sharing(self) -> str | None:
        """Switch to shared attention if on a small tree it gives the logits of the model's own forward pass."""
        branches = ([5, 9, 2, 7, 3, 8], [5, 9, 2, 4, 6, 1], [8, 3, 6])
        sequences = [np.array(branch) % self.vocab_size for branch in branches]
        original = self._config._attn_implementation
        self._use_attention("eager")
        expected = self._plain_features(sequences).float()
        expected = expected if self.value_head is None else expected[:, : -self.value_head.in_features]
        try:
            self._use_attention(IMPLEMENTATION)
            features, paths = self.features(sequences)
            error = (self._as_own_forward(features)[np.concatenate(paths)] - expected).norm() / expected.norm()
            if largest(error, self.division.lockstep) < (1e-4 if self.module.dtype == torch.float32 else 0.1):
                return None
            reason = "its logits change when sequences share a row"
        except NotImplementedError as unsupported:
            reason = str(unsupported)
        except (AttributeError, TypeError, ValueError, IndexError, RuntimeError) as failure:
            reason = f"it does not run with shared attention ({brief(failure)})"
        self._use_attention(original)
        return reason

    def _use_attention(self, name: str) -> None:
        self.module.set_attn_implementation(name)


def in_float32(head: torch.nn.Module, features: Tensor) -> Tensor:
    """Values are subtracted from each other, which bfloat16's three digits do not survive."""
    with torch.autocast(features.device.type, enabled=False):
        return head(features.float())


def _stored_apart(folder: Path, names: list[str]) -> bool:
    """Whether the files have different values under names that config.json ties."""
    tensors = []
    for path in filter(Path.exists, weight_files(folder)):
        with safe_open(path, "pt") as file:
            tensors += [file.get_tensor(name) for name in set(names).intersection(file.keys())]
    return not all(tensor.equal(tensors[0]) for tensor in tensors[1:])


def _follows_longest_row(config: Any) -> bool:
    return (getattr(config, "rope_parameters", None) or {}).get("rope_type") == "longrope"


def _known_obstacle(module: Any, config: Any) -> str | None:
    """Includes what a short probe would miss, because it only shows on long sequences."""
    other_layers = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if other_layers:
        return f"it has {', '.join(sorted(other_layers))} layers"
    if getattr(module, "_is_stateful", False):
        return "it has recurrent layers"
    if not module.is_backend_compatible():
        return "its attention cannot be replaced"
    if _follows_longest_row(config):
        return "its position encoding depends on the longest sequence in the row"
    return None
