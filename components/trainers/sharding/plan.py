"""Which parts of a model are divided, and how: by the plans that transformers ships, or by the recipe's."""

import re
from dataclasses import asdict, dataclass, fields
from typing import Any

from torch import nn

from pawl.components.errors import InputError
from pawl.components.models.language_model import LanguageModel
from pawl.components.models.structure import layers_of
from pawl.components.recipe.parallelism import TensorPlan, TorchSettings

_STYLES = {field.name for field in fields(TensorPlan)}
_WITHIN_A_BLOCK = {"colwise", "rowwise", "replicated_with_grad_allreduce"}
_EXPERTS = "ep_dispatch_experts"


@dataclass(frozen=True)
class Plan:
    """By the names in the stock model."""

    styles: dict[str, str]
    blocks: list[str]  # Each is divided from its input to its output, so it communicates only there.
    divides_vocabulary: bool
    expert_styles: dict[str, str]  # In transformers' terms.

    @property
    def experts(self) -> list[str]:
        return [name for name, style in self.expert_styles.items() if style == _EXPERTS]


def make_plan(model: LanguageModel, settings: TorchSettings) -> Plan:
    """Of a model that has no adapters yet. Refuses a layout that it cannot take."""
    module, degree, kind = model.module, settings.tensor_parallel, model.module.config.model_type
    parts, expert_styles = dict(module.named_modules()), {}
    if settings.expert_parallel * degree > 1:
        expert_styles = _matched(module.ep_plan or {}, [*dict(module.named_parameters()), *parts])
    if _EXPERTS not in expert_styles.values():
        if settings.expert_parallel > 1:
            raise InputError(f"train.backend.expert_parallel: transformers has no plan for the experts of {kind}")
        expert_styles = {}
    for name in [name for name, style in expert_styles.items() if style == _EXPERTS]:
        _require_divisible(settings, "expert_parallel", len(next(parts[name].parameters())), "experts")
    styles = _tensor_styles(module, settings) if degree > 1 else {}
    owners = dict.fromkeys(name.rpartition(".")[0] for name, style in styles.items() if style == "colwise")
    blocks = [name for name in owners if _is_all_divided(name, parts[name], styles)]
    if settings.sequence_parallel:
        outside = [name for name in styles if name.rpartition(".")[0] not in blocks]
        outside += [name for name, part in parts.items() if hasattr(part, "is_causal") and name not in blocks]
        if outside:
            raise InputError(f"train.backend.sequence_parallel: the plan for {kind} does not allow it at {outside[0]}")
    require_fast_path(model, settings)
    table = module.get_input_embeddings()
    divides_vocabulary = degree > 1 and isinstance(table, nn.Embedding) and table.num_embeddings % degree == 0
    return Plan(styles, blocks, divides_vocabulary, expert_styles)


def require_fast_path(model: LanguageModel, settings: TorchSettings) -> None:
    if model.slow_reason and (settings.sequence_parallel or settings.context_parallel > 1):
        key = "sequence_parallel" if settings.sequence_parallel else "context_parallel"
        raise InputError(f"train.backend.{key}: this model's tokens cannot be divided, because {model.slow_reason}")


def _tensor_styles(module: Any, settings: TorchSettings) -> dict[str, str]:
    within = {id(part) for layer in layers_of(module) for part in (*layer.modules(), *layer.parameters())}
    parts = {name: x for name, x in (*module.named_modules(), *module.named_parameters()) if id(x) in within}
    if settings.plan:
        key = "train.backend.plan"
        patterns = {pattern: style for style, listed in asdict(settings.plan).items() for pattern in listed}
        if idle := [pattern for pattern in patterns if not _matched({pattern: ""}, list(parts))]:
            raise InputError(f"{key}: nothing within the model's layers is named {idle[0]}")
    else:
        key, patterns = "train.backend.tensor_parallel", module.tp_plan or {}
    styles, advice = _matched(patterns, list(parts)), "" if settings.plan else " Give one in train.backend.plan."
    if not styles:
        raise InputError(f"{key}: there is no plan for {module.config.model_type}.{advice}")
    for name, style in styles.items():
        if style not in _STYLES or not isinstance(parts[name], nn.Linear if "wise" in style else nn.Module):
            raise InputError(f"{key}: the plan has {name} as {style}, which Pawl cannot apply to it.{advice}")
        if style == "colwise" and hasattr(module.get_submodule(name.rpartition(".")[0]), "is_causal"):
            for count, what in (("num_attention_heads", "attention heads"), ("num_key_value_heads", "key-value heads")):
                heads = getattr(module.config.get_text_config(), count, None) or 0
                _require_divisible(settings, "tensor_parallel", heads, what)
        if "wise" in style:
            width = parts[name].weight.shape[style.startswith("rowwise")]
            _require_divisible(settings, "tensor_parallel", width, f"features of {name}")
    return styles


def _require_divisible(settings: TorchSettings, key: str, count: int, what: str) -> None:
    if count % (ranks := getattr(settings, key)):
        raise InputError(f"train.backend.{key} ({ranks}) must divide the model's {count} {what}")


def _matched(patterns: dict[str, str], names: list[str]) -> dict[str, str]:
    """A pattern is the end of a name, with * for a number."""
    endings = {re.compile(r"(.*\.)?" + re.escape(x).replace(r"\*", r"\d+")): style for x, style in patterns.items()}
    return {name: style for name in names for ending, style in endings.items() if ending.fullmatch(name)}


def _is_all_divided(name: str, block: nn.Module, styles: dict[str, str]) -> bool:
    used = {styles.get(f"{name}.{weight.partition('.')[0]}") for weight, _ in block.named_parameters()}
    return "rowwise" in used and used <= _WITHIN_A_BLOCK
