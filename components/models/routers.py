"""The routers of a mixture of experts: finding them, reading their choices, and making them use other experts.

Forward hooks do all of it, so no model code is patched. Nothing here reads a tensor on the host.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from pawl.components.errors import InputError
from pawl.components.models.structure import layers_of, routers_of

RouterOutput = tuple[Tensor, ...]


class _Softmax:
    """A router that returns its logits, the gate weights and the chosen experts, and scores by softmax."""

    def chosen(self, router: Any, output: RouterOutput) -> Tensor:
        return output[2]

    def raw_scores(self, output: RouterOutput) -> Tensor:
        return output[0]

    def probabilities(self, raw_scores: Tensor) -> Tensor:
        return raw_scores.softmax(-1, torch.float32)

    def with_experts(self, router: Any, output: RouterOutput, experts: Tensor) -> RouterOutput:
        return output[0], self._gates(router, output[0], experts).to(output[1].dtype), experts

    def _gates(self, router: Any, logits: Tensor, experts: Tensor) -> Tensor:
        if getattr(router, "norm_topk_prob", True):
            return logits.gather(1, experts).softmax(-1, torch.float32)
        return self.probabilities(logits).gather(1, experts)


class _ScaledSoftmax(_Softmax):
    """DeepSeek V2's router, whose gate weights are scaled and never normalised."""

    def _gates(self, router: Any, logits: Tensor, experts: Tensor) -> Tensor:
        return self.probabilities(logits).gather(1, experts) * router.routed_scaling_factor


class _Sigmoid(_Softmax):
    """DeepSeek V3's router. Its bias and its groups steer only the choice, and have no part in the gate weights."""

    def probabilities(self, raw_scores: Tensor) -> Tensor:
        return _normalised(raw_scores.float().sigmoid())

    def _gates(self, router: Any, logits: Tensor, experts: Tensor) -> Tensor:
        scores = logits.gather(1, experts).sigmoid()
        return (_normalised(scores) if router.norm_topk_prob else scores) * router.routed_scaling_factor


class _Gemma(_Softmax):
    """Gemma 4's router, which returns probabilities in place of logits, and learns a scale for each expert."""

    def probabilities(self, raw_scores: Tensor) -> Tensor:
        return raw_scores

    def _gates(self, router: Any, logits: Tensor, experts: Tensor) -> Tensor:
        return _normalised(logits.gather(1, experts)) * router.per_expert_scale[experts]


class _Llama(_Sigmoid):
    """Llama 4's router, which returns a gate weight for every expert, 0 where it is not chosen, and then its logits."""

    def chosen(self, router: Any, output: RouterOutput) -> Tensor:
        return output[1].topk(router.top_k, 1).indices

    def raw_scores(self, output: RouterOutput) -> Tensor:
        return output[1]

    def with_experts(self, router: Any, output: RouterOutput, experts: Tensor) -> RouterOutput:
        gates = output[1].gather(1, experts).float().sigmoid().to(output[0].dtype)
        return torch.zeros_like(output[0]).scatter(1, experts, gates), output[1]


def _normalised(scores: Tensor) -> Tensor:
    return scores / (scores.sum(-1, keepdim=True) + 1e-20)


_QWEN = ("Qwen2Moe", "Qwen3Moe", "Qwen3Next", "Qwen3_5Moe", "Qwen3VLMoeText")
_RULES: dict[str, _Softmax] = {  # By the name of transformers' class.
    **{f"{name}TopKRouter": _Softmax() for name in (*_QWEN, "Mixtral", "GptOss")},
    **{f"{name}TopkRouter": _Sigmoid() for name in ("DeepseekV3", "Glm4Moe", "Glm4MoeLite", "NemotronH")},
    "DeepseekV2TopkRouter": _ScaledSoftmax(),
    "Gemma4TextRouter": _Gemma(),
    "Llama4Router": _Llama(),
}


@dataclass(frozen=True)
class Router:
    """One layer's router. Its methods take the `output` of the module's forward pass, with a row for each token."""

    module: Any
    layer: int  # The index among all the decoder's layers, dense ones included.
    rule: _Softmax

    @property
    def top_k(self) -> int:
        return getattr(self.module, "top_k", None) or self.module.config.top_k_experts

    @property
    def bias(self) -> Tensor | None:
        """The buffer that steers the choice towards idle experts, in the families that have one."""
        return getattr(self.module, "e_score_correction_bias", None)

    def chosen(self, output: RouterOutput) -> Tensor:
        """Return the chosen experts [tokens, top_k], in no particular order."""
        return self.rule.chosen(self.module, output)

    def probabilities(self, output: RouterOutput) -> Tensor:
        """Return float32 scores [tokens, experts] that add up to 1 for each token."""
        return self.rule.probabilities(self.rule.raw_scores(output))

    def with_experts(self, output: RouterOutput, experts: Tensor) -> RouterOutput:
        """Return the output that the router would give had it chosen `experts`, with gradients to its own scores."""
        return self.rule.with_experts(self.module, output, experts)


def find_routers(module: Any, key: str = "model.router_replay") -> list[Router]:
    """Return the decoder's routers in order. If it has none that Pawl knows, refuse the recipe's `key`."""
    found, kind = [], module.config.model_type
    for index, layer in enumerate(layers_of(module)):
        for outer in routers_of(layer):
            if not (known := _known_router(outer)):
                raise InputError(f"Pawl does not know how the routers of {kind} weight their experts", key=key)
            found.append(Router(known[0], index, known[1]))
    if not found:
        raise InputError(f"this {kind} model is not a mixture of experts with routers", key=key)
    return found


def has_known_routers(module: Any) -> bool:
    outers = [outer for layer in layers_of(module) for outer in routers_of(layer)]
    return bool(outers) and all(map(_known_router, outers))


def _known_router(outer: nn.Module) -> tuple[nn.Module, _Softmax] | None:
    """Return the router and its rule. An adapter may wrap the module, and FSDP2 gives it a subclass of its own."""
    names = ((part, kind.__name__) for part in outer.modules() for kind in type(part).__mro__)
    return next(((part, _RULES[name]) for part, name in names if name in _RULES), None)


@contextmanager
def recording_routes(routers: list[Router]) -> Iterator[list[Tensor]]:
    """Within this context, each call of a router appends its chosen experts [tokens, top_k] to the yielded list."""
    routes: list[Tensor] = []
    with ExitStack() as hooks:
        for router in routers:

            def record(_: nn.Module, __: Any, output: RouterOutput, router: Router = router) -> None:
                routes.append(router.chosen(output))

            hooks.enter_context(router.module.register_forward_hook(record))
        yield routes


@contextmanager
def fixed_experts(routers: list[Router]) -> Iterator[None]:
    """Within this context every token goes through the first experts, so that rounding cannot change its route."""
    with ExitStack() as hooks:
        for router in routers:

            def fix(_: nn.Module, __: Any, output: RouterOutput, router: Router = router) -> RouterOutput:
                own = router.chosen(output)
                return router.with_experts(output, torch.arange(router.top_k, device=own.device).repeat(len(own), 1))

            hooks.enter_context(router.module.register_forward_hook(fix))
        yield
