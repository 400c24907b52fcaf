"""The wrapper that splits a stock causal model into a body that shares prefixes and a head that runs in chunks."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from pawl.components.core.hardware import on_one_thread, return_freed_memory, to_device
from pawl.components.errors import PawlError, brief, is_allocation_failure
from pawl.components.images.inputs import ImageInputs
from pawl.components.kernels.admission import (
    Kernels,
    PassKernels,
    choose_pass_kernels,
    choose_scan_kernels,
    use_pointwise_kernels,
)
from pawl.components.kernels.attention_hook import (
    IMPLEMENTATION,
    Attention,
    AttentionShape,
    LayerRule,
    MaskStandIn,
    UnshareableError,
)
from pawl.components.kernels.distribution import finish_logits
from pawl.components.kernels.parallel_groups import ModelParallelGroups, largest
from pawl.components.kernels.recurrence import Recurrence, RecurrentState
from pawl.components.kernels.tree_attention import KeysAndValues, TreeAttention
from pawl.components.kernels.tree_recurrence import TreeRecurrence
from pawl.components.models import fast_path_probe
from pawl.components.models.cpu_linear import speed_up_linear_layers
from pawl.components.models.families import family_of
from pawl.components.models.loading import StockLoader
from pawl.components.models.named_weights import weight_slots
from pawl.components.models.precision import Unrounded
from pawl.components.models.routers import find_routers, fixed_experts, has_known_routers
from pawl.components.models.stock_layers import adapt_layers, recurrent_shapes_of
from pawl.components.packing.bins import WIDTH_MULTIPLE, padded_width
from pawl.components.packing.tree import build_tree

Result = TypeVar("Result")
Locate = Callable[[list[np.ndarray]], None]  # Learns, before the layers run, the row that they see each token in.


class Prefix(NamedTuple):
    """What the attention layers and the recurrent layers keep of the tokens that all sequences of a pass begin with."""

    keys_and_values: Sequence[KeysAndValues] = ()
    states: Sequence[RecurrentState] = ()


NO_PREFIX = Prefix()


class LanguageModel(torch.nn.Module):
    """A stock causal model. `slow_reason` says why its prefixes cannot be shared, or is None on the fast path.

    On the slow path, padded sequences go through the stock forward pass. The features are then the logits, followed by
    the hidden state if there is a value head, so nothing is assumed about the architecture.
    """

    loader: ClassVar[StockLoader] = StockLoader()

    def __init__(self, module: Any) -> None:
        """Wrap `module`. If it is on the meta device, set `device` and call `choose_path` once it has weights."""
        super().__init__()
        self.module = module.eval()  # Dropout would make trainer and sampler describe different distributions.
        self.device: torch.device = module.device  # Where the model computes. Its weights may be offloaded.
        self.dtype: torch.dtype = module.dtype  # The compute precision.
        self.parallel_groups = ModelParallelGroups()
        self.slots = weight_slots(module)
        self.value_head: torch.nn.Linear | None = None
        self.image_inputs: ImageInputs | None = None  # Set by the code that builds a vision-language model.
        self.kernels, self.pass_kernels = Kernels(self.dtype), PassKernels()
        self.attention_shapes: list[AttentionShape] = []  # One for each attention call. Empty on the slow path.
        self._config = module.config.get_text_config()
        self.slow_reason = fast_path_probe.known_obstacle(module, self._config)
        self.recurrent_shapes = [] if self.slow_reason else recurrent_shapes_of(module)  # One for each such layer.
        adapt_layers(module)
        if self.device.type != "meta":  # A model that will be sharded starts on the meta device.
            speed_up_linear_layers(module)
            self.choose_path()

    @classmethod
    @on_one_thread()  # A run's workers all load at once.
    def load(cls, folder: Path, dtype: torch.dtype, device: torch.device, trust_remote_code: bool = False) -> Self:
        model = cls(cls.loader.load(folder, dtype, device, trust_remote_code))
        return_freed_memory()
        return model

    def read_unrounded(self, folder: Path, trust_remote_code: bool = False) -> Unrounded:
        return self.loader.read_unrounded(self.module, self.dtype, folder, trust_remote_code)

    @classmethod
    def blank(cls, folder: Path, trust_remote_code: bool = False) -> Self:
        return cls(cls.loader.blank(folder, trust_remote_code))

    def forward(self, work: Callable[[], Result]) -> Result:
        """Run `work`. A trainer uses the weights only here, where FSDP2 gathers those that are outside the layers."""
        return work()

    @torch.no_grad()
    def choose_path(self) -> None:
        """Probe whether the model can take the fast path, and choose its pointwise kernels."""
        self.kernels, self.attention_shapes = Kernels(self.dtype), []
        if self.slow_reason is None:
            with fast_path_probe.without_tf32(), fast_path_probe.without_kernel_advice():
                self._probe()
        if self.slow_reason is None:
            self(self._record_attention_shapes)
        else:
            self.recurrent_shapes = []
        width = self.module.get_input_embeddings().weight.shape[1]
        use_pointwise_kernels(self.module, width, self.kernels, self.device)

    def tune_passes(self) -> None:
        """Choose the kernels that compute the logprobs of given tokens. An engine skips this, and their compilation."""
        head = self.vocab_size, *self.logit_scale_and_cap
        chosen = choose_pass_kernels(self.kernels, self.attention_shapes, *head, self.device)
        self.pass_kernels = replace(chosen, scan=choose_scan_kernels(self.kernels, self.recurrent_shapes, self.device))

    def _record_attention_shapes(self) -> None:
        tree, recurrence = self._over_tree([np.ones(1, dtype=np.int64)])

        def record(query: Tensor, key: Tensor, value: Tensor, rule: LayerRule) -> Tensor:
            self.attention_shapes.append(AttentionShape.of(query, key, value, rule))
            return tree(query, key, value, rule)

        self.forward_row(self.indices(tree.token_ids), self.indices(tree.positions), record, recurrence)

    def add_value_head(self) -> None:
        weight = self.module.get_output_embeddings().weight
        self.value_head = torch.nn.Linear(weight.shape[1], 1, bias=False, device=weight.device)
        torch.nn.init.zeros_(self.value_head.weight)

    @property
    def vocab_size(self) -> int:
        return self._config.vocab_size

    def weights(self) -> dict[str, Tensor]:
        """Return the weights by Hugging Face name, with tied tensors listed once."""
        return {name: slot.tensor.detach() for name, slot in self.slots.items()}

    def indices(self, values: np.ndarray | Sequence[int] | Sequence[Sequence[int]]) -> Tensor:
        return to_device(values, self.device, torch.int64)

    def keys(self, token_ids: np.ndarray, media: Sequence[str], is_cut: bool = False) -> np.ndarray:
        """Return what the other methods take in place of token ids. For text, that is the ids; see `ImageInputs`."""
        if media and self.image_inputs is None:
            raise PawlError("A sequence has images, and this model was built to read only text.")
        return self.image_inputs.keys(token_ids, media, is_cut) if self.image_inputs else token_ids

    def shifts(self, token_ids: np.ndarray) -> np.ndarray:
        """Return how far each token moves the position of the tokens after it, less one."""
        return np.zeros_like(token_ids)

    def lookahead(self, token_ids: np.ndarray, rule: LayerRule) -> np.ndarray:
        """Return how many of the tokens right after it each token also sees, in an attention layer that has `rule`."""
        return np.zeros_like(token_ids)

    def release_images(self, keeping: Collection[str] = (), backward: bool = False) -> None:
        """Drop the features of images not in `keeping`. With `backward`, first backpropagate through the tower."""

    def forward_row(
        self, token_ids: Tensor, positions: Tensor, attention: Attention, recurrence: Recurrence | None = None
    ) -> Tensor:
        """Return the features [tokens, hidden] of one row of tokens.

        `attention` decides what each token sees. So does `recurrence`, which a model with `recurrent_shapes` needs.
        """
        return self.forward_text(token_ids, positions, attention, recurrence)

    def forward_text(
        self, token_ids: Tensor, positions: Tensor, attention: Attention, recurrence: Recurrence | None = None
    ) -> Tensor:
        """Do the work of `forward_row` for a row without images. The host never waits to read a tensor."""
        config = self.module.config
        if config is not self._config and (image_format := family_of(config.model_type).image_format):
            # The body around a multimodal model's decoder would look for images, and may build masks of its own.
            text_ids = image_format.text_ids(config, token_ids)
            return self._run_decoder(self.module.get_decoder(), text_ids, positions, attention, recurrence)
        body = self.module.base_model  # Llama 4 misnames its body, and gives the whole model here.
        decoder = self.module.model if body is self.module else body
        return self._run_decoder(decoder, token_ids, positions, attention, recurrence)

    def mixing_keywords(self, token_ids: Tensor, attention: Attention, recurrence: Recurrence | None) -> dict[str, Any]:
        """Return the keywords that tell the stock decoder how the row's tokens mix."""
        keywords = {"use_cache": False, "pawl_attention": attention}
        # With no mask, or a hybrid's plain one, transformers would read on the host whether it shows any packing.
        if not self.recurrent_shapes:
            return keywords | {"attention_mask": torch.ones_like(token_ids, dtype=torch.bool)[None]}
        masks = {"full_attention": MaskStandIn(), "linear_attention": None}
        return keywords | {"attention_mask": masks, "pawl_recurrence": recurrence}

    def _run_decoder(
        self, decoder: Any, ids: Tensor, positions: Tensor, attention: Attention, recurrence: Recurrence | None = None
    ) -> Tensor:
        keywords = self.mixing_keywords(ids, attention, recurrence)
        return decoder(input_ids=ids[None], position_ids=positions[None], **keywords).last_hidden_state.squeeze(0)

    def features(
        self, sequences: Sequence[np.ndarray], prefix: Prefix = NO_PREFIX, locate: Locate | None = None
    ) -> tuple[Tensor, list[np.ndarray]]:
        """Return the features of the tokens after the prefix, and for each sequence the row of each of its tokens."""
        if self.slow_reason is not None:
            ends = np.cumsum([len(sequence) for sequence in sequences])
            return self._plain_features(sequences, locate), np.split(np.arange(ends[-1]), ends[:-1])
        attention, recurrence = self._over_tree(sequences, prefix)
        if locate:
            locate(attention.paths)
        token_ids, positions = self.indices(attention.token_ids), self.indices(attention.positions)
        return attention.whole_row(self.forward_row(token_ids, positions, attention, recurrence))

    def _over_tree(
        self, sequences: Sequence[np.ndarray], prefix: Prefix = NO_PREFIX
    ) -> tuple[TreeAttention, TreeRecurrence]:
        tree, groups, kernels = build_tree(sequences), self.parallel_groups, self.pass_kernels
        attention = TreeAttention(tree, prefix.keys_and_values, groups, self.shifts, kernels.attention, self.lookahead)
        return attention, TreeRecurrence(attention.row, prefix.states, groups.context, kernels.scan)

    def raw_logits(self, features: Tensor) -> Tensor:
        if self.slow_reason is None:
            return self.module.get_output_embeddings()(features)
        return features if self.value_head is None else features[:, : -self.value_head.in_features]

    def logits(self, features: Tensor) -> Tensor:
        return finish_logits(self.raw_logits(features), *self.logit_scale_and_cap)

    @property
    def logit_scale_and_cap(self) -> tuple[float, float | None]:
        """Return the scale and soft cap still to apply to the raw logits. The slow path has applied them already."""
        if self.slow_reason is not None:
            return 1.0, None
        scale = (getattr(self._config, "logit_scale", None) or 1) / (getattr(self._config, "logits_scaling", None) or 1)
        return scale, getattr(self._config, "final_logit_softcapping", None)

    def values(self, features: Tensor) -> Tensor:
        assert self.value_head is not None
        # Values are subtracted from each other, which bfloat16's three digits do not survive.
        return self.value_head(features[:, -self.value_head.in_features :].float())[:, 0]

    def _stock_forward(self, token_ids: Tensor) -> Tensor:
        """Return the slow path's features for [rows, width] token ids."""
        if self.value_head is None:
            return self.module(input_ids=token_ids, use_cache=False).logits
        output = self.module(input_ids=token_ids, use_cache=False, output_hidden_states=True)
        return torch.cat([output.logits.float(), output.hidden_states[-1].float()], -1)

    def _as_stock_output(self, features: Tensor) -> Tensor:
        """Turn the fast path's features into what `_stock_forward` would return."""
        return self.logits(features)

    def _plain_features(self, sequences: Sequence[np.ndarray], locate: Locate | None = None) -> Tensor:
        """Run the slow path. Padding follows each sequence, where a causal model never looks, so there is no mask."""
        if fast_path_probe.follows_longest_row(self._config):
            spare = int(largest(self.indices([len(sequences)]), self.parallel_groups.lockstep)) - len(sequences)
            rows = [*sequences, *np.zeros((spare, 1), dtype=np.int64)]
            if locate:
                raise PawlError("This model reads one sequence at a time, so its tokens have no rows in a microbatch.")
            return torch.cat([self._stock_forward(self.indices(row)[None])[0] for row in rows])
        lengths = np.array([len(sequence) for sequence in sequences])
        width = padded_width(lengths.max(), math.lcm(WIDTH_MULTIPLE, self.parallel_groups.multiple))
        width = min(width, getattr(self._config, "max_position_embeddings", None) or width)
        is_real = np.arange(max(width, lengths.max())) < lengths[:, None]
        padded = np.zeros(is_real.shape, dtype=np.int64)
        padded[is_real] = np.concatenate(sequences)
        if locate:
            locate([row * len(real) + np.flatnonzero(real) for row, real in enumerate(is_real)])
        return self._stock_forward(self.indices(padded)).flatten(0, 1)[self.indices(np.flatnonzero(is_real))]

    def _probe(self) -> None:
        reason = self(self._try_sharing)
        if reason and self.dtype != torch.float32 and has_known_routers(self.module):
            # Rounding may have sent a few tokens to other experts, and changed all the tokens after them.
            with fixed_experts(find_routers(self.module)):
                reason = self(self._try_sharing)
        self.slow_reason = reason

    def _try_sharing(self) -> str | None:
        """Switch to shared attention if it matches the stock logits on a small tree. Otherwise return the reason."""
        sequences = fast_path_probe.probe_sequences(self.module.name_or_path, self.vocab_size, self.dtype)
        original, reason = self._config._attn_implementation, "its logits change when sequences share a row"
        # On a GPU, stock recurrent layers may call kernels whose products keep ten bits even in float32.
        precision = torch.bfloat16 if self.recurrent_shapes and self.device.type == "cuda" else self.dtype
        for stock in fast_path_probe.stock_attentions(self.module, self.dtype):
            self.use_attention(stock)
            expected = self._plain_features(sequences).float()
            expected = expected if self.value_head is None else expected[:, : -self.value_head.in_features]
            try:
                self.use_attention(IMPLEMENTATION)
                features, paths = self.features(sequences)
                shared = self._as_stock_output(features)[self.indices(np.concatenate(paths))].float()
                error = fast_path_probe.excess_error(shared, expected, precision)
                if largest(error, self.parallel_groups.lockstep) < 1:
                    return None
            except UnshareableError as unsupported:
                reason = str(unsupported)
            except (AttributeError, TypeError, ValueError, IndexError, RuntimeError) as failure:
                if is_allocation_failure(failure):
                    raise
                reason = f"it does not run with shared attention ({brief(failure)})"
        self.use_attention(original)
        return reason

    def use_attention(self, name: str) -> None:
        # A bare name would also be set for the towers that were left out, with a warning.
        self.module.set_attn_implementation({"": name, "text_config": name})
