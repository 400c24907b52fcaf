"""The user's own advantage estimator and loss."""

import inspect
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from pawl.components.errors import InputError, PawlError, brief
from pawl.components.recipe.algorithm_rules import own_functions
from pawl.components.recipe.schema import Recipe
from pawl.components.storage.files import hash_file
from pawl.components.user_code import load_function, module_name

_LOSS_PARAMETERS = {"sft": "logprobs, batch", "dpo": "chosen, rejected", "reward_model": "chosen, rejected"}
_loaded: dict[str, Callable[..., Any]] = {}  # So that an edit cannot reach a process in the middle of a run.


def load_own_maths(recipe: Recipe) -> dict[str, str]:
    """Read the recipe's functions afresh and check them. Returns a hash for each, by what it stands for."""
    hashes, for_loss = {}, _LOSS_PARAMETERS.get(recipe.algorithm.type, "logprobs, old_logprobs, batch")
    for role, reference in own_functions(recipe).items():
        where, parameters = f"algorithm.{role}.function {reference}", for_loss if role == "loss" else "batch"
        try:
            function = _loaded[reference] = load_function(reference, role)
        except Exception as error:
            raise InputError(f"{where}: {error if isinstance(error, InputError) else brief(error)}") from None
        try:
            inspect.signature(function).bind(*parameters.split(","))
        except TypeError:
            raise InputError(f"{where}: it must take ({parameters})") from None
        file = Path(str(sys.modules[module_name(reference, role)].__file__))
        hashes[f"{role} code"] = f"{reference.rpartition(':')[2]}:{hash_file(file)}"
    return hashes


def call_own(key: str, reference: str, sizes: Mapping[str, int], *arguments: Any) -> Tensor:
    """`sizes` are the lengths that the result may have, by what it then has a value for."""
    if reference not in _loaded:
        _loaded[reference] = load_function(reference, key.split(".")[1])
    try:
        result = _loaded[reference](*arguments)
    except Exception as error:
        raise PawlError(f"{key} {reference} failed: {brief(error)}") from error
    if not isinstance(result, Tensor) or result.ndim != 1 or len(result) not in sizes.values():
        wanted = " or ".join(f"{name} ({size})" for name, size in sizes.items())
        got = f"shape {tuple(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
        raise PawlError(f"{key} {reference} must return a tensor with a value for each {wanted}, not {got}.")
    if any(isinstance(x, Tensor) and x.requires_grad for x in arguments) and not result.requires_grad:
        raise PawlError(f"{key} {reference} returned a loss that has no gradient.")
    return result
