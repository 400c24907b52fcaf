"""The bytes that a worker needs on its device, counted from a model without weights. docs/scaling.md has the method."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch.nn import Parameter

from pawl.components.algorithm import build_algorithm
from pawl.components.backends import needs_process_group
from pawl.components.models.language_model import LanguageModel
from pawl.components.models.structure import layers_of
from pawl.components.models.token_outputs import LOGITS_PER_CHUNK
from pawl.components.recipe.megatron import MegatronSettings
from pawl.components.recipe.parallelism import TorchSettings
from pawl.components.recipe.schema import Recipe
from pawl.components.records import Role

_FLOAT32, _ADAM = 4, 8
_COPIES_OF_LOGITS = 3  # At the turn from the forward to the backward pass.

Parts = dict[str, float]  # Bytes, by what they are for.


@dataclass(frozen=True)
class Device:
    kind: str  # As torch names it.
    width: int  # The bytes of a number in the computing precision.


@dataclass(frozen=True)
class _Counts:
    """Of parameters. Experts are divided otherwise than the rest."""

    dense: float
    experts: float

    @classmethod
    def of(cls, named: Iterable[tuple[str, Parameter]], only_trained: bool = False) -> "_Counts":
        sizes = [("experts." in name, x.numel()) for name, x in named if x.requires_grad or not only_trained]
        return cls(*(sum(size for is_expert, size in sizes if is_expert == side) for side in (False, True)))

    def over(self, dense_ranks: float, expert_ranks: float) -> float:
        return self.dense / dense_ranks + self.experts / expert_ranks


def trainer_memory(recipe: Recipe, model: LanguageModel, role: Role, ranks: int, device: Device, longest: int) -> Parts:
    """Of the fullest rank. `longest` is the most tokens that a sample can have."""
    backend = recipe.train.backend
    if backend.type == "megatron":
        state = _megatron_state(backend, model.module, ranks, device.width)
    else:
        state = _torch_state(backend, model.module, ranks, device)
    if role == "policy" and not recipe.model.lora and "reference" in build_algorithm(recipe).models:
        state["reference"] = state["weights"]
    tokens = max(recipe.train.microbatch_tokens, longest) / backend.context_parallel
    parts = state | {"activations": tokens * _kept_per_token(recipe, model.module, ranks, device.width)}
    if not hasattr(model.module, "score"):
        logits = min(tokens * model.vocab_size / backend.tensor_parallel, LOGITS_PER_CHUNK[device.kind])
        parts["logits"] = logits * _FLOAT32 * _COPIES_OF_LOGITS
    return {name: size for name, size in parts.items() if size}


def engine_memory(recipe: Recipe, model: LanguageModel, device: Device, longest: int) -> Parts:
    """With every sequence at full length, and each prompt's keys and values once."""
    rollout, (_, keys) = recipe.rollout, _attention_widths(model.module.config.get_text_config())
    sequences, new_tokens = min(rollout.engine.max_sequences, rollout.size), min(rollout.max_new_tokens, longest)
    tokens = sequences * new_tokens + -(-sequences // rollout.samples_per_prompt) * (longest - new_tokens)
    cache = tokens * len(layers_of(model.module)) * 2 * keys * device.width
    if rollout.engine.type == "megatron":  # It has no weights of its own.
        backend = recipe.train.backend
        return {"cache": cache * backend.context_parallel / backend.ranks_per_share}
    weights = sum(x.nbytes for x in model.weights().values()) / _FLOAT32 * device.width
    return {"weights": weights / rollout.engine.tensor_parallel, "cache": cache / rollout.engine.tensor_parallel}


def teacher_memory(recipe: Recipe, model: LanguageModel, shards: int, device: Device, longest: int) -> Parts:
    """With no backward pass, one layer's activations exist at a time. Shards rest in float32."""
    config, count = model.module.config.get_text_config(), sum(x.numel() for x in model.module.parameters())
    tokens = max(recipe.train.logprob_tokens or recipe.train.microbatch_tokens, longest)
    features = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
    parts: Parts = {"weights": count * device.width if shards == 1 else count * _FLOAT32 / shards}
    if shards > 1:
        layers = [sum(x.numel() for x in layer.parameters()) for layer in layers_of(model.module)]
        parts["working copies"] = (count - sum(layers) + 2 * max(layers, default=0)) * device.width
    parts["activations"] = tokens * (3 * features + 4 * config.hidden_size) * device.width
    if recipe.algorithm.type != "xtoken":
        parts["logits"] = min(tokens * model.vocab_size, LOGITS_PER_CHUNK[device.kind]) * _FLOAT32 * 2
    return parts


def head_bytes(model: LanguageModel, device: Device) -> int:
    return model.module.get_output_embeddings().weight.numel() * device.width


def _torch_state(backend: TorchSettings, module: Any, ranks: int, device: Device) -> Parts:
    shards, tensor, layers = ranks / backend.replicas, backend.tensor_parallel, layers_of(module)
    whole, trained = (_Counts.of(module.named_parameters(), only).over(shards, shards) for only in (False, True))
    resting: Parts = {"weights": whole * _FLOAT32, "gradients": trained * _FLOAT32, "optimiser": trained * _ADAM}
    if not needs_process_group(backend, ranks):  # Autocast keeps a copy of each weight for the backward pass.
        return resting | {"working copies": whole * device.width * (device.width < _FLOAT32)}
    within = {id(x) for layer in layers for x in layer.parameters()}
    outside = [(name, x) for name, x in module.named_parameters() if id(x) not in within]

    def gathered(named: list[tuple[str, Parameter]], copies: int) -> float:
        """The weights, and their gradient as it is computed and as it is reduced."""
        held, learning = (_Counts.of(named, only).over(tensor, backend.expert_parallel) for only in (False, True))
        return held * device.width * copies + learning * (device.width + _FLOAT32)

    # The next layer is fetched while one computes.
    working = gathered(outside, 1) + max((gathered(list(x.named_parameters()), 2) for x in layers), default=0)
    on_host = backend.cpu_offload and device.kind != "cpu"
    return (dict.fromkeys(resting, 0.0) if on_host else resting) | {"working copies": working}


def _megatron_state(backend: MegatronSettings, module: Any, ranks: int, width: int) -> Parts:
    layers, stages = layers_of(module), []
    head = getattr(module, "score", None) or module.get_output_embeddings()
    for count in backend.layers_by_stage(len(layers)) or ():
        stages.append([item for layer in layers[:count] for item in layer.named_parameters()])
        layers = layers[count:]
    stages[0] += module.get_input_embeddings().named_parameters()
    stages[-1] += [item for item in head.named_parameters() if all(item[1] is not x for _, x in stages[-1])]

    def of_stage(named: list[tuple[str, Parameter]]) -> Parts:
        cuts = backend.tensor_parallel, backend.expert_parallel * backend.expert_tensor_parallel
        trained, own_ranks = _Counts.of(named, only_trained=True), ranks / backend.pipeline_parallel
        master = _FLOAT32 * (width < _FLOAT32)  # In float32 the weights are their own masters.
        return {
            "weights": _Counts.of(named).over(*cuts) * width,
            "gradients": trained.over(*cuts) * _FLOAT32,
            "optimiser": trained.over(own_ranks, own_ranks) * (_ADAM + master),
        }

    return max(map(of_stage, stages), key=lambda parts: sum(parts.values()))


def _kept_per_token(recipe: Recipe, module: Any, ranks: int, width: int) -> float:
    """For the backward pass. A first stage holds a microbatch for each stage, and so as much as all layers."""
    backend, config, layers = recipe.train.backend, module.config.get_text_config(), len(layers_of(module))
    hidden, (queries, keys) = config.hidden_size, _attention_widths(config)
    tensor, sequence = backend.tensor_parallel, backend.tensor_parallel if backend.sequence_parallel else 1
    features = getattr(config, "intermediate_size", None) or 4 * hidden
    if chosen := getattr(config, "num_experts_per_tok", None):
        numbers = chosen * (4 * getattr(config, "moe_intermediate_size", features) + 3 * hidden) / sequence
        mlp = numbers * (width if needs_process_group(backend, ranks) else _FLOAT32)  # Autocast passes experts by.
    else:
        mlp = 4 * features * width / tensor
    has_head_norms = any(name.endswith("q_norm") for name, _ in module.named_modules())
    attention = ((3 * queries + 4 * keys) * width + has_head_norms * (queries + keys) * (_FLOAT32 + width)) / tensor
    layer = 2 * hidden * (2 * _FLOAT32 + width) / sequence + attention + mlp
    if recipe.train.activation_checkpointing:
        return layers * hidden * _FLOAT32 / sequence + 2 * layer
    return layers * layer


def _attention_widths(config: Any) -> tuple[int, int]:
    """Of a token's queries and of its keys."""
    heads = getattr(config, "num_attention_heads", None) or 1
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    return heads * size, (getattr(config, "num_key_value_heads", None) or heads) * size
