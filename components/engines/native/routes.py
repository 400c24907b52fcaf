"""Reading the experts that a forward pass chose, for router replay."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
from torch import Tensor

# Within its context, each router appends its chosen experts [tokens, top_k] to the list. See `models/routers.py`.
RouteRecorder = Callable[[], AbstractContextManager[list[Tensor]]]


def with_routes(recorder: RouteRecorder | None, forward: Callable[[], Tensor]) -> tuple[Tensor, Tensor | None]:
    """Return the result of a forward pass and, given a recorder, its routes as int16 [tokens, routers, top_k]."""
    if recorder is None:
        return forward(), None
    with recorder() as chosen:
        return forward(), torch.stack(chosen, 1).to(torch.int16)
