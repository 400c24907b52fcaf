"""The record that tells the Megatron back end how a family's layers are put together.

It holds only what the stock modules do not show. Their sizes, biases, activations and routers are read from them.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

# A zero-centred norm multiplies by 1 plus its weight.
NormKind = Literal["rms", "zero_centred_rms", "zero_centred_layer"]


@dataclass(frozen=True)
class Path:
    """A mixer, such as attention or an MLP, between two norms. Each field names an attribute of the stock layer.

    A layer that lacks the mixer lacks the path, and a norm that it lacks is skipped.
    """

    norm: str
    mixer: str
    output_norm: str | None = None
    router: str | None = None  # A router that stands outside the mixer, and reads the input before `norm`.


@dataclass(frozen=True)
class Residual:
    """Paths that read the same hidden state, and whose outputs are added to it."""

    paths: tuple[Path, ...]
    output_norm: str | None = None  # The norm of the paths' sum.


def in_sequence(*paths: Path) -> tuple[Residual, ...]:
    """Return the residuals of a layer in which each path reads the result of the one before."""
    return tuple(Residual((path,)) for path in paths)


ATTENTION, MLP = Path("input_layernorm", "self_attn"), Path("post_attention_layernorm", "mlp")


@dataclass(frozen=True)
class MegatronLayers:
    """How a family's layers differ from Llama's, which the Megatron back end builds by default."""

    residuals: tuple[Residual, ...] = in_sequence(ATTENTION, MLP)
    output_scale: str | None = None  # The stock layer's buffer that multiplies its output.
    final_norm: str = "norm"  # An attribute of the stock decoder.
    norm_kind: NormKind = "rms"
    sliding_window: Literal["never", "every_layer", "by_layer_type"] = "never"
    rotates_neighbours: bool = False  # Whether features 2i and 2i + 1 rotate together, unless `rope_interleave` says.
    # By key of the configuration, the feature that a true value turns on and that the back end does not have.
    lacks: Mapping[str, str] = field(default_factory=dict)

    def window(self, config: Any, layer: int) -> int | None:
        """Return the number of tokens that a layer attends to, or None if it attends to all earlier tokens."""
        if self.sliding_window == "by_layer_type":
            return config.sliding_window if config.layer_types[layer] == "sliding_attention" else None
        return config.sliding_window if self.sliding_window == "every_layer" else None
