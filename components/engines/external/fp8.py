"""FP8 weights for an external engine: which layers are rounded to E4M3, and the two ways of scaling them."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from pawl.components.config.engine import Fp8Settings
from pawl.components.errors import InputError

FP8 = torch.float8_e4m3fn
_BLOCK, _MX_BLOCK = 128, 32
_LARGEST = torch.finfo(FP8).max
_SMALLEST_SCALE = torch.finfo(torch.float32).tiny
_EXPONENT_BIAS = 127
# Attention's and the MLP's projections. Embeddings, the head, norms and routers always stay as they are.
_PROJECTION = re.compile(r".*?\.(\d+)\..*\.((q|k|v|o|qkv|gate|up|down|gate_up)_proj|w[123])")
_KEY = "rollout.engine.fp8"


def quantise_blocks(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return a matrix in FP8, and for each block of 128 x 128 the float32 scale that restores it."""
    rows, columns = weight.shape
    padded = pad(weight.float(), (0, -columns % _BLOCK, 0, -rows % _BLOCK))
    blocks = padded.unflatten(1, (-1, _BLOCK)).unflatten(0, (-1, _BLOCK))
    scales = (blocks.abs().amax((1, 3), keepdim=True) / _LARGEST).clamp(min=_SMALLEST_SCALE)
    values = (blocks / scales).clamp(-_LARGEST, _LARGEST).to(FP8)  # E4M3 has no infinity, so overflow gives NaN.
    return values.reshape(padded.shape)[:rows, :columns].contiguous(), scales[:, 0, :, 0]


def quantise_mx(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return a matrix in MXFP8: its values, and for each 32 of a row the biased exponent of a power-of-two scale.

    The scale is rounded up, as NVIDIA's kernels do, so that no value is clipped.
    """
    blocks = weight.float().unflatten(1, (-1, _MX_BLOCK))
    fractions, exponents = (blocks.abs().amax(2, keepdim=True) / _LARGEST).clamp(min=_SMALLEST_SCALE).frexp()
    biased = exponents - (fractions == 0.5).int() + _EXPONENT_BIAS
    scales = (biased << 23).view(torch.float32)  # The float32 that has this exponent and no mantissa.
    return (blocks / scales).to(FP8).flatten(1), biased[..., 0].to(torch.uint8)


@dataclass(frozen=True)
class Scaling:
    """A layout of FP8 checkpoints that an engine's loader takes."""

    quantise: Callable[[Tensor], tuple[Tensor, Tensor]]
    block: tuple[int, int]  # The rows and columns that share a scale.
    scale_name: str
    config: Mapping[str, Any]  # The `quantization_config` of such a checkpoint.
    exempt_key: str  # The entry of that config that lists the unrounded layers.


_BLOCK_CONFIG = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_MX_CONFIG = {"quant_method": "modelopt", "quant_algo": "MXFP8"}
_SCALINGS = {
    "block": Scaling(quantise_blocks, (_BLOCK, _BLOCK), "weight_scale_inv", _BLOCK_CONFIG, "ignored_layers"),
    "mx": Scaling(quantise_mx, (1, _MX_BLOCK), "weight_scale", _MX_CONFIG, "ignore"),
}


class Fp8Layout:
    """The layers that an engine holds in FP8. `shapes` are those of the tensors that the engine is sent."""

    def __init__(self, shapes: Mapping[str, Sequence[int]], settings: Fp8Settings) -> None:
        self._scaling = _SCALINGS[settings.scaling]
        if stacked := [name for name, shape in shapes.items() if ".experts." in name and len(shape) == 3]:
            reason = f"Pawl rounds experts only if checkpoints store them one by one, and {stacked[0]} stacks them"
            raise InputError(reason, key=_KEY)
        matrices = {name.removesuffix(".weight"): shape for name, shape in shapes.items() if len(shape) == 2}
        depths = {name: int(match[1]) for name in matrices if (match := _PROJECTION.fullmatch(name))}
        for end in settings.exclude_modules:
            if not any(_is_within(name, end) for name in matrices):
                raise InputError(f"the model has no layer whose name ends with {end}", key=f"{_KEY}.exclude_modules")
        chosen = range(settings.first_layers, max(depths.values(), default=0) + 1 - settings.last_layers)
        self.quantised = {
            name
            for name, depth in depths.items()
            if depth in chosen and not any(_is_within(name, end) for end in settings.exclude_modules)
        }
        self._exempt = sorted(matrices.keys() - self.quantised | {"lm_head"})  # A tied head is not among `shapes`.
        if not self.quantised:
            raise InputError(f"{_KEY} leaves no layer of this model to quantise")
        self._require_whole(depths, matrices)

    @property
    def quantization_config(self) -> dict[str, Any]:
        """The `quantization_config` that config.json would have in a checkpoint with this layout."""
        return {**self._scaling.config, self._scaling.exempt_key: self._exempt}

    def quantise(self, layer: str, weight: Tensor) -> Iterator[tuple[str, Tensor]]:
        """Yield a layer's rounded weight and its scales, under their names in a checkpoint."""
        names = f"{layer}.weight", f"{layer}.{self._scaling.scale_name}"
        yield from zip(names, self._scaling.quantise(weight), strict=True)

    def _require_whole(self, projections: Iterable[str], shapes: Mapping[str, Sequence[int]]) -> None:
        joined, block = {_joined_name(name): name for name in sorted(self.quantised)}, self._scaling.block
        for name in projections:
            if name not in self.quantised and (other := joined.get(_joined_name(name))):
                reason = f"the engine joins {name} with {other}, so exclude both or neither"
                raise InputError(reason, key=f"{_KEY}.exclude_modules")
            if name in self.quantised and any(size % side for size, side in zip(shapes[name], block, strict=True)):
                reason = f"{name} is {' x '.join(map(str, shapes[name]))}, which blocks of {block[1]} do not divide"
                raise InputError(reason, key=_KEY, hint="Name such layers in exclude_modules.")


def _is_within(name: str, end: str) -> bool:
    return f".{end}." in f".{name}."


def _joined_name(name: str) -> str:
    """Return a name that is equal for layers that the engines fuse into one tensor or one kernel."""
    if ".experts." in name:
        return name.partition(".experts.")[0] + ".experts"
    return re.sub(r"\.(gate|up)_proj$", ".gate_up_proj", re.sub(r"\.[qkv]_proj$", ".qkv_proj", name))
