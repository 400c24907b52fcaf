"""Dropout for adapters, whose masks depend only on the update's seed, the layer, and each token's id and position.

So a recomputed layer sees the same mask, a shared prefix has the mask that each of its samples would have alone, and
neither microbatches nor ranks change the result. A mask is a window of one long draw, which costs a single gather.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from pawl.components.config.lora import LoraSettings
from pawl.components.core.hardware import to_device
from pawl.components.core.seeds import derive_seed

_WINDOWS = 1 << 20
_PRIME, _STRIDE, _MULTIPLIER = (1 << 31) - 1, 1_000_003, 2_654_435_761  # Their products stay within int64.


class AdapterDropout:
    """Hooks on the adapters of linear layers, which do nothing outside `dropping`.

    `matrices` are each adapter's A and B, by the name of the adapted weight.
    """

    def __init__(self, module: Any, matrices: Mapping[str, tuple[Any, Any]], settings: LoraSettings) -> None:
        self.tensor_rank, self.token_shards = 0, 1  # For a model whose features, and maybe tokens, are sharded.
        self._rate, self._widest = settings.dropout, 0
        self._kept: Tensor | None = None
        self._token_ids: Tensor | None = None  # Those of the latest pass, which lasts through its backward pass.
        self._positions: Tensor | None = None
        decoder = module.get_decoder()
        decoder.register_forward_pre_hook(self._note_positions, with_kwargs=True)
        module.get_input_embeddings().register_forward_pre_hook(self._note_token_ids)
        within = set(decoder.modules())
        for name, (down, up) in matrices.items():
            width = down.in_features if settings.dropout_on == "input" else up.out_features
            salt = torch.tensor(derive_seed(0, name) % _PRIME)  # As a tensor, it lets compiled layers share their code.
            drop = partial(self._drop, salt, width, down in within)
            if settings.dropout_on == "input":
                down.register_forward_pre_hook(lambda _, inputs, drop=drop: drop(*inputs))
            else:
                up.register_forward_hook(lambda _, __, output, drop=drop: drop(output))
            self._widest = max(self._widest, width)

    @contextmanager
    def dropping(self, seed: int, device: torch.device) -> Iterator[None]:
        draw = torch.rand(_WINDOWS + self._widest, generator=torch.Generator().manual_seed(seed))
        self._kept = to_device((draw >= self._rate).numpy(), device, torch.bool)
        try:
            yield
        finally:
            self._kept = None

    def _note_positions(self, _: Any, __: Any, kwargs: dict[str, Any]) -> None:
        self._positions = kwargs.get("position_ids")

    def _note_token_ids(self, _: Any, inputs: tuple[Tensor, ...]) -> None:
        self._token_ids = inputs[0]

    def _drop(self, salt: Tensor, width: int, reads_tokens: bool, values: Tensor) -> Tensor:
        if self._kept is None:
            return values
        rows, columns = values.shape[:-1].numel(), values.shape[-1]
        keys = self._token_keys(rows) if reads_tokens else None
        keys = torch.arange(rows, device=self._kept.device) if keys is None else keys
        starts = ((keys ^ salt) * _MULTIPLIER >> 16) % _WINDOWS + (self.tensor_rank * columns if columns < width else 0)
        kept = self._kept.unfold(0, columns, 1)[starts].view(values.shape)
        if isinstance(values, DTensor):
            kept = distribute_tensor(kept, values.device_mesh, values.placements, src_data_rank=None)
        return values * kept * (1 / (1 - self._rate))

    def _token_keys(self, rows: int) -> Tensor | None:
        """Return a number for each of `rows` tokens, or None for a layer that does not read the pass's tokens."""
        ids, positions = self._token_ids, self._positions
        assert ids is not None
        if positions is None:
            positions = torch.arange(ids.shape[-1], device=ids.device).expand_as(ids)
        keys = (ids.flatten() * _STRIDE + positions.flatten()[: ids.numel()]) % _PRIME  # Images add further axes.
        if rows == len(keys):
            return keys
        return keys.chunk(self.token_shards)[self.tensor_rank] if rows * self.token_shards == len(keys) else None
