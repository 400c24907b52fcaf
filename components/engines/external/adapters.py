"""LoRA adapters that vLLM or SGLang applies itself. A merge into bfloat16 would round small updates away."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from safetensors.torch import save_file
from torch import Tensor

Factors = Mapping[str, tuple[Tensor, Tensor]]  # By a weight's name, A [rank, in] and the scaled B [out, rank].
_RANKS = (8, 16, 32, 64, 128, 256)  # Those that vLLM has kernels for.
_JOINED = (("q_proj", "k_proj", "v_proj"), ("o_proj",), ("gate_proj", "up_proj"), ("down_proj",))  # An engine's layers.
_LAYER = re.compile(r"model\.layers\.\d+\.(?:self_attn|mlp)\.(\w+)\.weight")


@dataclass(frozen=True)
class EngineAdapter:
    """The adapter as the engine gets it: of one rank, and on every layer of the kinds that have any adapter.

    Zeros fill the rest, since the engines take neither mixed ranks nor every part of a joined layer alone.
    """

    unmerged: frozenset[str]  # The weights whose adapters it carries.
    rank: int
    targets: tuple[str, ...]
    shapes: Mapping[str, Sequence[int]]  # Of every weight that `targets` name.

    @classmethod
    def of(cls, ranks: Mapping[str, int], shapes: Mapping[str, Sequence[int]]) -> Self | None:
        """Choose among the adapters that `ranks` lists, or return None if the engines can apply none of them."""
        kinds = {name: match[1] for name in shapes if (match := _LAYER.fullmatch(name))}
        wanted = {name for name, rank in ranks.items() if name in kinds and rank <= _RANKS[-1]}
        targets = tuple(kind for group in _JOINED if any(kinds[name] in group for name in wanted) for kind in group)
        if not (unmerged := frozenset(name for name in wanted if kinds[name] in targets)):
            return None
        rank = next(size for size in _RANKS if size >= max(ranks[name] for name in unmerged))
        return cls(unmerged, rank, targets, {name: shapes[name] for name, kind in kinds.items() if kind in targets})

    def write(self, factors: Factors, folder: Path) -> None:
        """Write the adapter in peft's format, which both engines load."""
        tensors: dict[str, Tensor] = {}
        for name, (rows, columns) in self.shapes.items():
            a, b = torch.zeros(self.rank, columns), torch.zeros(rows, self.rank)
            if name in self.unmerged:
                rank = len(factors[name][0])
                a[:rank], b[:, :rank] = factors[name]
            layer = f"base_model.model.{name.removesuffix('.weight')}"
            tensors |= {f"{layer}.lora_A.weight": a, f"{layer}.lora_B.weight": b}
        folder.mkdir(exist_ok=True)
        config = {"peft_type": "LORA", "r": self.rank, "lora_alpha": self.rank, "target_modules": self.targets}
        (folder / "adapter_config.json").write_text(json.dumps(config))
        (path := folder / "adapter_model.safetensors").unlink(missing_ok=True)  # The engine may have mapped it.
        save_file(tensors, path)
