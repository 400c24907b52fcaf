"""Activation checkpointing. transformers' version needs training mode, which would also switch dropout on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch.utils.checkpoint import checkpoint

from pawl.components.errors import InputError
from pawl.components.models.structure import blocks_of


@contextmanager
def recomputing_layers(module: Any) -> Iterator[None]:
    """Within this context, keep only each layer's input for the backward pass, and recompute the rest.

    transformers' own activation checkpointing needs training mode, which would also switch dropout on.
    """
    layers = blocks_of(module)
    if not layers:
        raise InputError("this model does not mark the layers to run again", key="train.activation_checkpointing")
    compiled = [vars(layer).get("forward") for layer in layers]
    for layer in layers:
        layer.forward = partial(_checkpointed, layer.forward)
    try:
        yield
    finally:
        for layer, forward in zip(layers, compiled, strict=True):
            del layer.forward
            if forward:
                layer.forward = forward


def _checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    attention = kwargs.get("pawl_attention")
    calls = attention.calls if attention else 0

    def run(*args: Any) -> Any:
        if attention:  # The attention identifies a layer by counting calls, so a second run resets the count.
            attention.calls = calls
        return forward(*args, **kwargs)

    return checkpoint(run, *args, use_reentrant=False)
