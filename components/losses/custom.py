"""Loading and calling a user's custom advantage function and loss."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from pawl.components.config.derived import custom_functions
from pawl.components.config.schema import Recipe
from pawl.components.core.user_code import load_function, module_name, own_digest
from pawl.components.errors import InputError, PawlError, brief

_loaded: dict[str, Callable[..., Any]] = {}  # Cached, so that editing the file cannot change a running process.


def load_custom_functions(recipe: Recipe) -> dict[str, str]:
    """Reload the recipe's custom functions, check their parameters, and return a hash of each one's code."""
    hashes = {}
    for role, reference in custom_functions(recipe).items():
        where = f"algorithm.{role}.function {reference}"
        parameters = recipe.algorithm.spec.custom_loss_args if role == "loss" else ("batch",)
        try:
            function = _loaded[reference] = load_function(reference, role)
        except Exception as error:
            raise InputError(f"{where}: {error if isinstance(error, InputError) else brief(error)}") from None
        try:
            inspect.signature(function).bind(*parameters)
        except TypeError:
            raise InputError(f"{where}: it must take ({', '.join(parameters)})") from None
        hashes[f"{role} code"] = f"{reference.rpartition(':')[2]}:{own_digest(module_name(reference, role))}"
    return hashes


def call_custom(key: str, reference: str, sizes: Mapping[str, int], *arguments: Any) -> Tensor:
    """Call a custom function and check its result. `sizes` are the allowed lengths, such as `{"token": 12}`."""
    if reference not in _loaded:
        _loaded[reference] = load_function(reference, key.split(".")[1])
    try:
        result = _loaded[reference](*arguments)
    except Exception as error:
        raise PawlError(f"{key} {reference} failed: {brief(error)}") from None
    if not isinstance(result, Tensor) or result.ndim != 1 or len(result) not in sizes.values():
        wanted = " or ".join(f"{name} ({size})" for name, size in sizes.items())
        got = f"shape {tuple(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
        raise PawlError(f"{key} {reference} must return a tensor with a value for each {wanted}, not {got}.")
    if any(isinstance(x, Tensor) and x.requires_grad for x in arguments) and not result.requires_grad:
        raise PawlError(f"{key} {reference} returned a loss that has no gradient.")
    return result
