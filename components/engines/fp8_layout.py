"""Which of a model's weights an engine holds in FP8, and how it is told."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from pawl.components.engines.fp8 import BLOCK, quantise
from pawl.components.errors import InputError
from pawl.components.recipe.engine import Fp8Settings

# Attention's and the MLP's projections. Embeddings, the head, norms and routers always stay as they are.
_PROJECTION = re.compile(r".*?\.(\d+)\..*\.((q|k|v|o|qkv|gate|up|down|gate_up)_proj|w[123])")
_KEY = "rollout.engine.fp8"


class Fp8Layout:
    """`shapes` are those of a checkpoint's tensors, in which each expert has matrices of its own."""

    def __init__(self, shapes: Mapping[str, Sequence[int]], settings: Fp8Settings) -> None:
        matrices = {name.removesuffix(".weight"): shape for name, shape in shapes.items() if len(shape) == 2}
        depths = {name: int(match[1]) for name in matrices if (match := _PROJECTION.fullmatch(name))}
        for end in settings.exclude_modules:
            if not any(_is_within(name, end) for name in matrices):
                raise InputError(f"{_KEY}.exclude_modules: the model has no layer whose name ends with {end}")
        chosen = range(settings.first_layers, max(depths.values(), default=0) + 1 - settings.last_layers)
        self.quantised = {
            name
            for name, depth in depths.items()
            if depth in chosen and not any(_is_within(name, end) for end in settings.exclude_modules)
        }
        self._exempt = sorted(matrices.keys() - self.quantised)
        if not self.quantised:
            raise InputError(f"{_KEY} leaves no layer of this model to quantise")
        self._require_whole(depths, matrices)

    @property
    def quantization_config(self) -> dict[str, Any]:
        """As config.json of such a checkpoint would have it."""
        scheme = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
        return scheme | {"weight_block_size": [BLOCK, BLOCK], "ignored_layers": self._exempt}

    def convert(self, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        """For a weight of one of the `quantised` layers."""
        yield from zip((name, f"{name}_scale_inv"), quantise(tensor), strict=True)

    def _require_whole(self, projections: Iterable[str], shapes: Mapping[str, Sequence[int]]) -> None:
        joined = {_joined_name(name): name for name in sorted(self.quantised)}
        for name in projections:
            if name not in self.quantised and (other := joined.get(_joined_name(name))):
                raise InputError(
                    f"{_KEY}.exclude_modules: the engine joins {name} with {other}, so exclude both or neither"
                )
            if name in self.quantised and any(size % BLOCK for size in shapes[name]):
                raise InputError(
                    f"{_KEY}: {name} is {' x '.join(map(str, shapes[name]))}, which blocks of {BLOCK} do not divide. "
                    "Name such layers in exclude_modules."
                )


def _is_within(name: str, end: str) -> bool:
    return f".{end}." in f".{name}."


def _joined_name(name: str) -> str:
    """The same for layers that the engines keep in one tensor or one kernel."""
    if ".experts." in name:
        return name.partition(".experts.")[0] + ".experts"
    return re.sub(r"\.(gate|up)_proj$", ".gate_up_proj", re.sub(r"\.[qkv]_proj$", ".qkv_proj", name))
