"""Functions that recognise the parts of a stock decoder, for the checks and for the layers. They need no Megatron."""

from collections.abc import Iterator
from typing import Any, Literal

from pawl.components.models.families import family_of
from pawl.components.models.families.megatron_layers import MegatronLayers, Path, Residual

MixerKind = Literal["latent_attention", "attention", "recurrent", "experts", "mlp"]
# An attribute that marks each kind. The first that a mixer has decides.
_MARKS: dict[str, MixerKind] = {
    "kv_b_proj": "latent_attention",
    "q_proj": "attention",
    "A_log": "recurrent",
    "experts": "experts",
    "num_experts": "experts",
    "down_proj": "mlp",
}


def megatron_layers(config: Any) -> MegatronLayers:
    """Return how Megatron builds the layers of a model that has passed `require_support`."""
    layers = family_of(config.model_type).megatron
    assert layers is not None
    return layers


def kind_of(mixer: Any) -> MixerKind:
    return next(kind for mark, kind in _MARKS.items() if hasattr(mixer, mark))


def paths_of(layer: Any, residual: Residual) -> list[Path]:
    """Return those of the residual's paths that the stock layer has."""
    return [path for path in residual.paths if hasattr(layer, path.mixer)]


def mixers_of(decoder: Any) -> Iterator[Any]:
    """Yield the mixers of all the decoder's layers, in order."""
    for layer in decoder.layers:
        for residual in megatron_layers(decoder.config).residuals:
            yield from (getattr(layer, path.mixer) for path in paths_of(layer, residual))


def first_of(module: Any, *names: str) -> Any:
    """Return the first of these attributes that the module has, or None. Families name the same part differently."""
    return next((getattr(module, name) for name in names if getattr(module, name, None) is not None), None)


def routed_experts(mixer: Any) -> Any:
    return getattr(mixer, "experts", mixer)


def shared_expert(mixer: Any) -> Any:
    return first_of(mixer, "shared_experts", "shared_expert")


def expert_width(experts: Any) -> int:
    """Return the number of each expert's hidden features."""
    return experts.down_proj.shape[1 if experts.is_transposed else 2]


def head_counts(attention: Any) -> tuple[int, int]:
    """Return the numbers of query heads and of key-value heads."""
    return attention.o_proj.in_features // attention.head_dim, attention.k_proj.out_features // attention.head_dim


def count_experts(decoder: Any) -> int:
    """Return the number of routed experts in each layer that has any, or 0."""
    return next((routed_experts(x).num_experts for x in mixers_of(decoder) if kind_of(x) == "experts"), 0)
