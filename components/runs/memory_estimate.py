"""Estimates of a worker's device memory, from a model without weights. docs/scaling.md explains the method."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch.nn import Parameter

from pawl.components.algorithms.base import build_algorithm
from pawl.components.config.derived import is_interactive
from pawl.components.config.parallelism import MegatronSettings, TorchSettings
from pawl.components.config.schema import Recipe
from pawl.components.engines import engine_spec
from pawl.components.engines.native.kv_cache import PAGE_TOKENS, pages_for
from pawl.components.engines.native.state_cache import FOLDED_BYTES, most_recent, state_bytes
from pawl.components.models.language_model import LanguageModel
from pawl.components.models.layer_sizes import all_attention_sizes
from pawl.components.models.nf4 import bytes_of
from pawl.components.models.stock_layers import recurrent_shapes_of
from pawl.components.models.structure import cache_bytes_per_token, layers_of
from pawl.components.models.token_outputs import FUSED_CHUNKS, LOGITS_PER_CHUNK
from pawl.components.records import Role
from pawl.components.runs.activation_estimate import kept_per_token, passing_per_token
from pawl.components.runs.backends import needs_process_group

_FLOAT32, _ADAM = 4, 8
_COPIES_OF_LOGITS = 3  # The number that exist as the forward pass ends and the backward pass begins.
_PREFILL_TOKENS = 2048  # The built-in engine reads this many tokens of prompts at once, or one longer prompt.
_LAST_REDUCTION = "the float32 gradient of the weights outside the layers"

Parts = dict[str, float]  # Bytes, by what they are for.


@dataclass(frozen=True)
class Device:
    kind: str  # torch's device type, such as "cuda".
    width: int  # The bytes per number in the compute precision.


@dataclass(frozen=True)
class _Counts:
    """Parameter counts. Experts are counted apart, because they are sharded over other ranks than the rest."""

    dense: float
    experts: float

    @classmethod
    def of(cls, named: Iterable[tuple[str, Parameter]], width: int, only_trained: bool = False) -> "_Counts":
        """Count the parameters. The bytes of NF4 count as the numbers of `width` bytes that take the same room."""
        chosen = ((name, x) for name, x in named if x.requires_grad or not only_trained)
        sizes = [(".experts." in f".{name}", x.numel() / (1 if x.is_floating_point() else width)) for name, x in chosen]
        return cls(*(sum(size for is_expert, size in sizes if is_expert == side) for side in (False, True)))

    def over(self, dense_ranks: float, expert_ranks: float) -> float:
        return self.dense / dense_ranks + self.experts / expert_ranks


def trainer_memory(recipe: Recipe, model: LanguageModel, role: Role, ranks: int, device: Device, longest: int) -> Parts:
    """Estimate the memory of the trainer's fullest rank. `longest` is the most tokens that a sample can have."""
    backend = recipe.train.backend
    if backend.type == "megatron":
        state = _megatron_state(backend, model.module, ranks, device.width)
    else:
        state = _torch_state(backend, model.module, ranks, device)
    lora = recipe.model.lora
    copies_model = not lora or (lora.adapter and backend.type == "megatron")
    if role == "policy" and copies_model and "reference" in build_algorithm(recipe).models:
        is_wide = backend.type == "torch" and needs_process_group(backend, ranks)  # Sharded weights rest in float32.
        state["reference"] = state["weights"] * (device.width / _FLOAT32 if is_wide else 1)
    tokens = max(recipe.train.microbatch_tokens, longest) / backend.context_parallel
    last = state.pop(_LAST_REDUCTION, 0.0)
    parts = state | {"activations": tokens * kept_per_token(recipe, model.module, device.width, device.kind != "cpu")}
    if backend.type == "torch":
        parts["expanded weights"] = _expanded_weights(recipe, model, device.width, learns=True)
    if not hasattr(model.module, "score"):
        logits, chunk = tokens * model.vocab_size / backend.tensor_parallel, LOGITS_PER_CHUNK[device.kind]
        reads_whole_rows = recipe.teachers or (recipe.on_policy and recipe.rollout.sampling.filters)
        if reads_whole_rows or backend.tensor_parallel > 1:
            parts["logits"] = min(logits, chunk) * _FLOAT32 * _COPIES_OF_LOGITS
        else:
            parts["logits"] = min(logits, chunk * FUSED_CHUNKS) * device.width
    if last > parts["activations"]:  # That gradient appears as the backward pass ends, when the activations are gone.
        parts["working copies"] += last - parts["activations"]
    return _without_zeros(parts)


def engine_memory(recipe: Recipe, model: LanguageModel, device: Device, longest: int) -> Parts:
    """Estimate an engine's memory with every sequence at full length, and each prompt's keys and values held once."""
    rollout = recipe.rollout
    sequences, new_tokens = min(rollout.engine.max_sequences, rollout.size), min(rollout.max_new_tokens, longest)
    prompts, is_paged = -(-sequences // rollout.samples_per_prompt), not engine_spec(recipe).is_external
    completion, prompt = (pages_for(x) * PAGE_TOKENS if is_paged else x for x in (new_tokens, longest - new_tokens))
    tokens = sequences * completion + prompts * prompt
    states = _recurrent_states(recipe, model, device, sequences, prompts)
    if not is_paged:
        ranks = rollout.engine.tensor_parallel
        cache = tokens * cache_bytes_per_token(model, device.width, ranks, keeps_latents=True)
        weights = sum(x.numel() for x in model.weights().values()) * device.width / ranks
        return _without_zeros({"weights": weights, "cache": cache, "recurrent states": states})
    key_width = _FLOAT32 if device.kind == "cpu" else device.width  # On a CPU, keys are cached in float32.
    prefilled = min(prompts * prompt, max(prompt, _PREFILL_TOKENS))
    parts = {
        "weights": _Counts.of(model.module.named_parameters(), device.width).over(1, 1) * device.width,
        "cache": tokens * sum(x.keys * key_width + x.values * device.width for x in all_attention_sizes(model)),
        "recurrent states": states,
        "activations": prefilled * passing_per_token(model.module, device.width),
        "logits": sequences * model.vocab_size * _FLOAT32 * _COPIES_OF_LOGITS,
        "expanded weights": _expanded_weights(recipe, model, device.width, learns=False),
    }
    if engine_spec(recipe).runs_in_trainer:  # The engine uses the trainer's weights.
        backend = recipe.train.backend
        share = backend.context_parallel / backend.ranks_per_dp_shard
        parts |= {"weights": 0, "cache": parts["cache"] * share, "recurrent states": states * share}
    return _without_zeros(parts)


def teacher_memory(recipe: Recipe, model: LanguageModel, shards: int, device: Device, longest: int) -> Parts:
    """Estimate a teacher's memory. It has no backward pass, so only one layer's activations exist at a time."""
    count = sum(x.numel() for x in model.module.parameters())
    tokens = max(recipe.train.logprob_tokens or recipe.train.microbatch_tokens, longest)
    parts: Parts = {"weights": count * device.width / shards}
    if shards > 1:
        layers = [sum(x.numel() for x in layer.parameters()) for layer in layers_of(model.module)]
        parts["working copies"] = (count - sum(layers) + 2 * max(layers, default=0)) * device.width
    parts["activations"] = tokens * passing_per_token(model.module, device.width)
    if not recipe.algorithm.spec.needs_teacher_heads:
        parts["logits"] = min(tokens * model.vocab_size, LOGITS_PER_CHUNK[device.kind]) * _FLOAT32 * 2
    return parts


def head_bytes(model: LanguageModel, device: Device) -> int:
    return model.module.get_output_embeddings().weight.numel() * device.width


def _torch_state(backend: TorchSettings, module: Any, ranks: int, device: Device) -> Parts:
    shards, tensor, layers = ranks / backend.replicas, backend.tensor_parallel, layers_of(module)
    whole, trained = (
        _Counts.of(module.named_parameters(), device.width, only).over(shards, shards) for only in (False, True)
    )
    resting: Parts = {"gradients": trained * _FLOAT32, "optimiser": trained * _ADAM}
    if not needs_process_group(backend, ranks):
        resting["optimiser"] += trained * _FLOAT32 * (device.width < _FLOAT32)  # The master weights.
        return {"weights": whole * device.width} | resting
    resting = {"weights": trained * _FLOAT32 + (whole - trained) * device.width} | resting
    within = {id(x) for layer in layers for x in layer.parameters()}
    outside = [(name, x) for name, x in module.named_parameters() if id(x) not in within]

    def gathered(named: list[tuple[str, Parameter]], copies: int) -> float:
        """Count the gathered weights, and their gradient both as computed and as reduced in float32."""
        held, learning = (
            _Counts.of(named, device.width, x).over(tensor, backend.expert_parallel) for x in (False, True)
        )
        return held * device.width * copies + learning * (device.width + _FLOAT32)

    # The next layer is fetched while one computes.
    working = gathered(outside, 1) + max((gathered(list(x.named_parameters()), 2) for x in layers), default=0)
    on_host = backend.cpu_offload and device.kind != "cpu"
    last = _Counts.of(outside, device.width, only_trained=True).over(tensor, backend.expert_parallel) * _FLOAT32
    temporary = {"working copies": working - last, _LAST_REDUCTION: last}
    return (dict.fromkeys(resting, 0.0) if on_host else resting) | temporary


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
        trained, stage_ranks = _Counts.of(named, width, only_trained=True), ranks / backend.pipeline_parallel
        master = _FLOAT32 * (width < _FLOAT32)  # Float32 weights need no master copy.
        return {
            "weights": _Counts.of(named, width).over(*cuts) * width,
            "gradients": trained.over(*cuts) * _FLOAT32,
            "optimiser": trained.over(stage_ranks, stage_ranks) * (_ADAM + master),
        }

    return max(map(of_stage, stages), key=lambda parts: sum(parts.values()))


def _expanded_weights(recipe: Recipe, model: LanguageModel, width: int, learns: bool) -> float:
    """Estimate the whole weights that LoRA makes during a pass: NF4 ones expanded, and experts with their adapters."""
    adapted = {x.get_base_layer() for x in model.module.modules() if hasattr(x, "parameter_name")}
    quantised, with_adapter = Counter[Any](), Counter[Any]()  # Bytes, by the module that computes with them.
    for slot in model.slots.values():
        if bytes_of(slot) is not None:
            quantised[slot.owner] += slot.tensor.numel() * width
        if slot.owner in adapted and slot.tensor.ndim == 3:
            with_adapter[slot.owner] += slot.tensor.numel() * width
    largest = max(with_adapter.values(), default=0)
    are_kept = learns and not quantised and not recipe.train.activation_checkpointing
    gradient = largest * learns
    return max(quantised.values(), default=0) + (with_adapter.total() if are_kept else largest) + gradient


def _recurrent_states(recipe: Recipe, model: LanguageModel, device: Device, sequences: int, prompts: int) -> float:
    """Estimate the states of recurrent layers in an engine, whose size does not depend on a sequence's length."""
    shapes, engine = recurrent_shapes_of(model.module), recipe.rollout.engine
    if engine_spec(recipe).is_external:
        return sequences * state_bytes(shapes, device.width) / engine.tensor_parallel
    slots = (1 + sequences) * state_bytes(shapes, device.width, most_recent(engine.speculation))
    if recipe.data.validation:  # Each prompt keeps a state, and validation has fewer samples for each.
        prompts = max(prompts, -(-sequences // recipe.validation.samples_per_prompt))
    saved = prompts + recipe.rollout.size * is_interactive(recipe)  # An episode keeps its state between turns.
    return slots + saved * state_bytes(shapes, device.width) + 2 * min(FOLDED_BYTES[device.kind], slots)


def _without_zeros(parts: Parts) -> Parts:
    return {name: size for name, size in parts.items() if size}
