"""A stock causal model, split into a body that shares prefixes and a head that can run in chunks."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from pawl.components.errors import InputError, brief
from pawl.components.models.attention import IMPLEMENTATION, Attention
from pawl.components.models.hardware import return_freed_memory
from pawl.components.models.tree_attention import KeysAndValues, TreeAttention
from pawl.components.packing.tree import build_tree


class LanguageModel:
    """`slow_reason` says why prefixes cannot be shared, or is None if they can.

    On the slow path each sequence goes through the model's own forward pass. Its features are then its logits
    already, so nothing is assumed about the architecture.
    """

    def __init__(self, module: Any) -> None:
        self.module = module.eval()  # Dropout would make trainer and sampler describe different distributions.
        self._config = module.config.get_text_config()
        self.slow_reason = _known_obstacle(module, self._config)
        if self.slow_reason is None:
            self.slow_reason = self._try_sharing()

    @classmethod
    def load(
        cls, folder: Path, dtype: torch.dtype, device: torch.device, trust_remote_code: bool = False
    ) -> "LanguageModel":
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            folder, dtype=dtype, trust_remote_code=trust_remote_code, output_loading_info=True
        )
        module, report = loaded
        if missing := report["missing_keys"]:  # Each worker would fill them with random numbers of its own.
            raise InputError(
                f"model.name: {folder} lacks {len(missing)} of the model's weights, such as {min(missing)}"
            )
        for parameter in module.parameters():
            # A copy, since weights mapped from a file are unaligned and matrix kernels round by alignment.
            parameter.data = parameter.data.to(device, copy=True)
        model = cls(module.to(device))
        return_freed_memory()
        return model

    @property
    def device(self) -> torch.device:
        return self.module.device

    @property
    def vocab_size(self) -> int:
        return self._config.vocab_size

    def weights(self) -> dict[str, Tensor]:
        """The state by Hugging Face name, with tied tensors once."""
        unique: dict[int, tuple[str, Tensor]] = {}
        for name, tensor in self.module.state_dict(keep_vars=True).items():
            unique.setdefault(id(tensor), (name, tensor.detach()))
        return dict(unique.values())

    def indices(self, values: np.ndarray | Sequence[int] | Sequence[Sequence[int]]) -> Tensor:
        return torch.as_tensor(values, dtype=torch.int64, device=self.device)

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
            tree = build_tree(sequences)
            attention = TreeAttention(tree, opening)
            token_ids, positions = (self.indices(x[attention.start :]) for x in (tree.token_ids, tree.positions))
            return self.forward_row(token_ids, positions, attention), [path - attention.start for path in tree.paths]
        ends = np.cumsum([len(sequence) for sequence in sequences])
        return self._plain_logits(sequences), np.split(np.arange(ends[-1]), ends[:-1])

    def logits(self, features: Tensor) -> Tensor:
        if self.slow_reason is not None:
            return features.float()
        logits = self.module.get_output_embeddings()(features).float()
        scale = (getattr(self._config, "logit_scale", None) or 1) / (getattr(self._config, "logits_scaling", None) or 1)
        if scale != 1:
            logits = logits * scale
        cap = getattr(self._config, "final_logit_softcapping", None)
        return torch.tanh(logits / cap) * cap if cap else logits

    def _plain_logits(self, sequences: Sequence[np.ndarray]) -> Tensor:
        return torch.cat([self.module(input_ids=self.indices(x)[None], use_cache=False).logits[0] for x in sequences])

    @torch.no_grad()
    def _try_sharing(self) -> str | None:
        """Switch to shared attention if on a small tree it gives the logits of the model's own forward pass."""
        branches = ([5, 9, 2, 7, 3, 8], [5, 9, 2, 4, 6, 1], [8, 3, 6])
        sequences = [np.array(branch) % self.vocab_size for branch in branches]
        original = self.module.config._attn_implementation
        self.module.set_attn_implementation("eager")
        expected = self._plain_logits(sequences).float()
        try:
            self.module.set_attn_implementation(IMPLEMENTATION)
            features, paths = self.features(sequences)
            error = (self.logits(features)[np.concatenate(paths)] - expected).norm() / expected.norm()
            if error < (1e-4 if self.module.dtype == torch.float32 else 0.1):
                return None
            reason = "its logits change when sequences share a row"
        except NotImplementedError as unsupported:
            reason = str(unsupported)
        except (AttributeError, TypeError, ValueError, IndexError, RuntimeError) as failure:
            reason = f"it does not run with shared attention ({brief(failure)})"
        self.module.set_attn_implementation(original)
        return reason


def _known_obstacle(module: Any, config: Any) -> str | None:
    """Includes what a short probe would miss, because it only shows on long sequences."""
    other_layers = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if other_layers:
        return f"it has {', '.join(sorted(other_layers))} layers"
    if getattr(module, "_is_stateful", False):
        return "it has recurrent layers"
    if not module.is_backend_compatible():
        return "its attention cannot be replaced"
    if (getattr(config, "rope_parameters", None) or {}).get("rope_type") == "longrope":
        return "its position encoding depends on the longest sequence in the row"
    return None
