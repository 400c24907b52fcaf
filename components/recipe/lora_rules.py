"""Checks of `model.lora` against the rest of a recipe."""

from collections.abc import Iterator

from pawl.components.config.lora import LoraSettings
from pawl.components.config.parallelism import TorchSettings
from pawl.components.config.schema import Recipe

_OF_A_NEW_ADAPTER = ("rank", "alpha", "target_modules", "exclude_modules", "init", "train_embeddings")
_ONLY_IN_TORCH = ("base", "dropout", "train_embeddings", "new_tokens")


def lora_conflicts(recipe: Recipe) -> Iterator[str]:
    """Yield a message for each reason to refuse the recipe's adapters."""
    lora, backend, usual = recipe.model.lora, recipe.train.backend, LoraSettings()
    if lora is None:
        return
    stated = {name for name, value in vars(lora).items() if value != getattr(usual, name)}
    if lora.adapter:
        for name in filter(stated.__contains__, _OF_A_NEW_ADAPTER):
            yield f"model.lora.{name} has no effect: model.lora.adapter brings its own rank, layers and values"
        if recipe.critic and recipe.critic.kind != "head" and recipe.critic.model:
            yield "model.lora.adapter belongs to model.name, so the critic cannot start from algorithm.critic.model"
    if "dropout_on" in stated and not lora.dropout:
        yield "model.lora.dropout_on has no effect while model.lora.dropout is 0"
    if len(set(lora.new_tokens) - {""}) < len(lora.new_tokens):
        yield "model.lora.new_tokens holds empty text, or a token twice"
    if recipe.model.vision and "language" in recipe.model.vision.freeze:
        for name in filter(stated.__contains__, ("train_embeddings", "new_tokens")):
            yield f"model.lora.{name} would learn nothing, because model.vision.freeze covers the embeddings"
    if not isinstance(backend, TorchSettings):
        for name in filter(stated.__contains__, _ONLY_IN_TORCH):
            yield f"model.lora.{name} needs train.backend.type torch: Megatron's layers have only plain adapters"
    elif lora.base == "nf4":
        if backend.tensor_parallel * backend.expert_parallel > 1:
            yield "model.lora.base nf4 rules out tensor_parallel and expert_parallel, which would cut its blocks apart"
        if backend.fp8:
            yield "model.lora.base nf4 and train.backend.fp8 are alternatives: set one of them"
    if lora.base == "nf4" and recipe.rollout.engine.fp8:
        yield "rollout.engine.fp8 would quantise the NF4 base again, so the engine would sample another policy"


def lora_notes(recipe: Recipe) -> Iterator[str]:
    if recipe.model.lora and recipe.model.lora.dropout and recipe.on_policy:
        yield (
            "The engine samples without model.lora.dropout, so its noise enters the ratio, the KL penalty and "
            "train/token_mult_prob_error. RL usually goes without it."
        )
