"""The plan for tensor, sequence and expert parallelism: which modules to shard, and which layouts to refuse.

The tensor-parallel plan is the recipe's, or else that of transformers with the family's additions.
"""

import re
from dataclasses import asdict, dataclass, fields
from typing import Any

from torch import nn

from pawl.components.config.parallelism import TensorPlan, TorchSettings
from pawl.components.errors import InputError
from pawl.components.kernels.tree_recurrence import can_divide_heads
from pawl.components.models.families import family_of
from pawl.components.models.language_model import LanguageModel
from pawl.components.models.structure import layers_of, routers_of

_STYLES = {field.name for field in fields(TensorPlan)}
_WITHIN_A_BLOCK = {"colwise", "rowwise", "replicated_with_grad_allreduce"}
_EXPERTS = "ep_dispatch_experts"
_EXPERT_STYLES = {_EXPERTS, "grouped_gemm"}
_LATENT = "mla_kv_a_proj"  # This layer stays whole, and `divide_tensors` recognises it under any plan.
_SEQUENCE_KEY = "train.backend.sequence_parallel"


@dataclass(frozen=True)
class Plan:
    """A parallel style for each module that is sharded, by the module's name in the stock model."""

    styles: dict[str, str]
    blocks: list[str]  # The modules that are sharded from input to output, and so communicate only at their ends.
    divided_heads: list[str]  # The attention modules whose heads are divided.
    gathering: list[str]  # With sequence parallelism, the other modules that must be given every token.
    divides_vocabulary: bool
    expert_styles: dict[str, str]  # The styles are those of transformers' `ep_plan`.

    @property
    def experts(self) -> list[str]:
        return [name for name, style in self.expert_styles.items() if style == _EXPERTS]


def make_plan(model: LanguageModel, settings: TorchSettings) -> Plan:
    """Plan the sharding of a model that has no adapters yet. Refuse a layout that the model cannot take."""
    module, degree, kind = model.module, settings.tensor_parallel, model.module.config.model_type
    parts, expert_styles = dict(module.named_modules()), {}
    if settings.expert_parallel * degree > 1:
        expert_styles = _matched(module.ep_plan or {}, [*dict(module.named_parameters()), *parts])
        expert_styles = {name: style for name, style in expert_styles.items() if style in _EXPERT_STYLES}
    if _EXPERTS not in expert_styles.values():
        if settings.expert_parallel > 1:
            raise InputError(f"transformers has no plan for the experts of {kind}", key="train.backend.expert_parallel")
        expert_styles = {}
    for name in [name for name, style in expert_styles.items() if style == _EXPERTS]:
        _require_divisible(settings, "expert_parallel", len(next(parts[name].parameters())), "experts")
    styles = _tensor_styles(module, settings) if degree > 1 else {}
    owners = dict.fromkeys(name.rpartition(".")[0] for name, style in styles.items() if style == "colwise")
    blocks = [name for name in owners if _is_all_divided(name, parts[name], styles)]
    divided_heads = [name for name in owners if hasattr(parts[name], "is_causal")]
    gathering = _gathering(module, styles, blocks) if settings.sequence_parallel else []
    require_fast_path(model, settings)
    for shape in model.recurrent_shapes:
        if not can_divide_heads(shape, settings.context_parallel):
            raise InputError(
                f"the ranks divide a recurrent layer's heads, and {settings.context_parallel} cannot take equal parts "
                f"of {shape.heads} heads with {shape.key_heads} key heads",
                key="train.backend.context_parallel",
            )
    table = module.get_input_embeddings()
    divides_vocabulary = degree > 1 and isinstance(table, nn.Embedding) and table.num_embeddings % degree == 0
    return Plan(styles, blocks, divided_heads, gathering, divides_vocabulary, expert_styles)


def require_fast_path(model: LanguageModel, settings: TorchSettings) -> None:
    if model.slow_reason and (settings.sequence_parallel or settings.context_parallel > 1):
        key = _SEQUENCE_KEY if settings.sequence_parallel else "train.backend.context_parallel"
        raise InputError(f"this model's tokens cannot be divided, because {model.slow_reason}", key=key)


def _tensor_styles(module: Any, settings: TorchSettings) -> dict[str, str]:
    within = {id(part) for layer in layers_of(module) for part in (*layer.modules(), *layer.parameters())}
    parts = {name: x for name, x in (*module.named_modules(), *module.named_parameters()) if id(x) in within}
    if settings.plan:
        key = "train.backend.plan"
        patterns = {pattern: style for style, listed in asdict(settings.plan).items() for pattern in listed}
        if idle := [pattern for pattern in patterns if not _matched({pattern: ""}, list(parts))]:
            raise InputError(f"nothing within the model's layers is named {idle[0]}", key=key)
    else:
        key, patterns = "train.backend.tensor_parallel", _usual_patterns(module)
    styles, hint = _matched(patterns, list(parts)), None if settings.plan else "Give one in train.backend.plan."
    if not styles:
        raise InputError(f"there is no plan for {module.config.model_type}", key=key, hint=hint)
    for name, style in list(styles.items()):
        if style not in _STYLES or not isinstance(parts[name], nn.Linear if "wise" in style else nn.Module):
            raise InputError(f"the plan has {name} as {style}, which Pawl cannot apply to it", key=key, hint=hint)
        if style == "colwise" and hasattr(parts.get(owner := name.rpartition(".")[0]), "is_causal"):
            _require_whole_heads(parts[owner], module.config.get_text_config(), settings)
            # transformers' plans leave some of these out, which would give each rank a part of their gradients.
            norms = (f"{owner}.{norm}" for norm in ("q_norm", "k_norm"))
            styles |= {norm: "replicated_with_grad_allreduce" for norm in norms if norm in parts and norm not in styles}
        if "wise" in style:
            width = parts[name].weight.shape[1 if style.startswith("rowwise") else 0]
            _require_divisible(settings, "tensor_parallel", width, f"features of {name}")
    return styles


def _usual_patterns(module: Any) -> dict[str, str]:
    """Return transformers' plan with the family's additions. Experts are left to expert parallelism."""
    patterns = {**(module.tp_plan or {}), **family_of(module.config.model_type).tensor_plan}
    return {x: style for x, style in patterns.items() if style != _LATENT and "experts" not in x.split(".")}


def _require_whole_heads(attention: Any, config: Any, settings: TorchSettings) -> None:
    heads = config.num_attention_heads
    _require_divisible(settings, "tensor_parallel", heads, "attention heads")
    # The layer's own count comes first, since Gemma 4's global layers have fewer than its sliding ones.
    groups = getattr(attention, "num_key_value_groups", None)
    key_heads = heads // groups if groups else getattr(config, "num_key_value_heads", None) or 0
    _require_divisible(settings, "tensor_parallel", key_heads, "key-value heads")


def _gathering(module: Any, styles: dict[str, str], blocks: list[str]) -> list[str]:
    """Return the modules outside `blocks` that mix tokens or have sharded layers, and so cannot take divided tokens."""
    parts, layers = dict(module.named_modules()), layers_of(module)
    within = {part for layer in layers for part in layer.modules()}
    mixers = [name for name, x in parts.items() if x in within and (hasattr(x, "is_causal") or hasattr(x, "conv1d"))]
    owners = [name.rpartition(".")[0] for name in styles]
    gathering = [name for name in dict.fromkeys([*mixers, *owners]) if name not in blocks]
    for name in gathering:
        has_more = routers_of(parts[name]) or any(other.startswith(f"{name}.") for other in (*blocks, *gathering))
        if has_more or parts[name] in layers:
            raise InputError(f"the plan for {module.config.model_type} does not allow it at {name}", key=_SEQUENCE_KEY)
    return gathering


def _require_divisible(settings: TorchSettings, key: str, count: int, what: str) -> None:
    if count % (ranks := getattr(settings, key)):
        raise InputError(f"train.backend.{key} ({ranks}) must divide the model's {count} {what}")


def _matched(patterns: dict[str, str], names: list[str]) -> dict[str, str]:
    """Return the style of each name that matches a pattern. A pattern is the end of a name, with * for a number."""
    endings = {re.compile(r"(.*\.)?" + re.escape(x).replace(r"\*", r"\d+")): style for x, style in patterns.items()}
    return {name: style for name in names for ending, style in endings.items() if ending.fullmatch(name)}


def _is_all_divided(name: str, block: nn.Module, styles: dict[str, str]) -> bool:
    children = {weight.partition(".")[0] for weight, _ in block.named_parameters()} - {"sinks"}
    used = {styles.get(f"{name}.{child}") for child in children}
    return "rowwise" in used and used <= _WITHIN_A_BLOCK
