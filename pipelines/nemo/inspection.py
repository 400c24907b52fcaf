"""Finds the facts about a model and about this machine on which a few of NeMo RL's keys depend."""

from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

from pawl.components.config.model import ModelSettings
from pawl.components.config.parallelism import MegatronSettings
from pawl.components.config.schema import Recipe
from pawl.components.engines import external_engines
from pawl.components.engines.external.environment import default_folder
from pawl.components.errors import InputError
from pawl.components.models.files import find_files, load_config
from pawl.components.models.towers import reads_images
from pawl.infra.process.environment import prepare_environment, runs_here
from pawl.pipelines.nemo.draft import Facts


def inspect_model(name: str) -> Facts:
    """Return facts from a model's config. A model that cannot be opened has none, and is reported when it is used."""
    prepare_environment()
    try:
        files = find_files(name, None, "policy.model_name", with_weights=False)
        config = load_config(files, ModelSettings(name=name))
    except InputError:
        return Facts()
    has_experts = any(getattr(config, key, 0) for key in ("num_experts_per_tok", "top_k_experts"))
    has_bias = has_experts and _has_router_bias(config)
    return Facts(has_experts, has_bias, reads_images(files.folder), partial(_megatron_problem, config))


def _has_router_bias(config: Any) -> bool:
    import torch
    from transformers import AutoModelForCausalLM

    try:
        with torch.device("meta"):
            module = AutoModelForCausalLM.from_config(config)
    except ValueError:  # It is no causal model, which is reported when it is used.
        return False
    return any(name.endswith("e_score_correction_bias") for name in module.state_dict())


def _megatron_problem(config: Any, recipe: Recipe) -> str | None:
    from pawl.components.trainers.megatron.support import require_support

    try:
        if isinstance(backend := recipe.train.backend, MegatronSettings):
            require_support(recipe, backend, config)
    except InputError as error:
        return error.message
    return None


def inspect_model_and_machine(name: str) -> Facts:
    """Return the model's facts, together with the trackers, engines and GPU that this machine lacks."""
    lacks = {tracker for tracker in ("wandb", "tensorboard") if not find_spec(tracker)}
    if runs_here():
        import torch

        lacks |= {engine for engine in external_engines() if not (default_folder(engine).is_dir() or find_spec(engine))}
        if not torch.cuda.is_available():
            lacks.add("gpu")
    return replace(inspect_model(name), lacks=frozenset(lacks))
