"""The experts that vLLM or SGLang chose for each token, brought to the layout of Pawl's routes."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from pawl.components.errors import PawlError
from pawl.components.models.language_model import LanguageModel
from pawl.components.models.routers import find_routers
from pawl.components.models.structure import layers_of


@dataclass(frozen=True)
class RouteLayout:
    """Both engines report int16 [tokens, layers, top_k], with an unused entry for each layer that has no experts."""

    layers: int
    routed_layers: tuple[int, ...]
    top_k: int

    @classmethod
    def of(cls, model: LanguageModel) -> Self:
        routers = find_routers(model.module)
        return cls(len(layers_of(model.module)), tuple(router.layer for router in routers), routers[0].top_k)

    def read(self, reported: bytes, tokens: int) -> np.ndarray:
        """Return the routes of at most the first `tokens`. An engine may have run ahead of what Pawl has taken."""
        routes = np.frombuffer(reported, np.int16).reshape(-1, self.layers, self.top_k)[:tokens, self.routed_layers]
        if (routes[..., 1:2] == routes[..., :1]).any():
            raise PawlError(
                "The engine reported the same expert twice for a token, so its kernel for experts records no routes. "
                "Choose another kernel in rollout.engine.options, or turn model.router_replay off."
            )
        return routes
