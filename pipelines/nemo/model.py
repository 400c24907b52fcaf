"""Translation of what is trained: changes to the model's config, its frozen parts, its routers and its adapters."""

from typing import Any

from pawl.pipelines.nemo import table
from pawl.pipelines.nemo.draft import RecipeDraft

_OVERRIDES = "policy.hf_config_overrides"
_MEGATRON = "policy.megatron_cfg."
_BALANCING = "router_aux_loss_coef"


def translate_model(draft: RecipeDraft, is_megatron: bool) -> None:
    section = _MEGATRON if is_megatron else "policy.dtensor_cfg."
    if overrides := _without_balancing(draft, draft.take(_OVERRIDES, {}), _OVERRIDES):
        draft.set("model.config_overrides", overrides, _OVERRIDES)
    _vision(draft, section)
    _adapters(draft, section + ("peft" if is_megatron else "lora_cfg"))
    if draft.samples and draft.take(key := "policy.router_replay.enabled"):
        draft.set("model.router_replay", True, key)
    if is_megatron:
        _routers(draft)


def _without_balancing(draft: RecipeDraft, overrides: dict[str, Any], key: str) -> dict[str, Any]:
    """Leave out the weight of transformers' balancing loss, which Pawl never adds, and which many configs lack."""
    kept: dict[str, Any] = {}
    for name, value in overrides.items():
        if name == _BALANCING and value:
            draft.refuse(f"{key}.{name}", "Pawl's balancing loss has another scale: use pawl.model.load_balancing_coef")
        elif isinstance(value, dict):
            kept |= {name: inner} if (inner := _without_balancing(draft, value, f"{key}.{name}")) else {}
        elif name != _BALANCING:
            kept[name] = value
    return kept


def _vision(draft: RecipeDraft, section: str) -> None:
    leaves = [key for key in draft.config.leaves() if key.startswith(section)]
    keys = {key: part for key in leaves for end, part in table.FROZEN_PARTS.items() if key.endswith(end)}
    frozen = {key: part for key, part in keys.items() if draft.config.peek(key)}
    processor = "policy.generation.vllm_kwargs.mm_processor_kwargs"
    if draft.reads_images or "language" in frozen.values():
        draft.config.read.update(keys)
        draft.set("model.vision.freeze", sorted(set(frozen.values())), next(iter(frozen), ""))
        draft.copy({processor: "model.vision.processor"})
    else:
        draft.leave("without images or policy.is_vlm, Pawl loads the language part alone", *keys, processor)


def _routers(draft: RecipeDraft) -> None:
    """Translate the keys that NeMo RL's base recipes set for every model, and that act only on some."""
    facts, is_parallel = draft.facts, (draft.config.peek(f"{_MEGATRON}expert_model_parallel_size") or 1) > 1
    has_experts = facts.has_experts if facts.has_experts is not None else is_parallel or None

    def apply(name: str, ours: str, value: Any, applies: bool | None, feature: str = "experts") -> None:
        if value and applies:
            draft.set(f"model.{ours}", value, _MEGATRON + name)
        elif value and applies is None:
            draft.undecided.append(_MEGATRON + name)
            draft.differ(_MEGATRON + name, f"left out unless the model, once opened, proves to have {feature}")

    apply("freeze_moe_router", "freeze_router", draft.take(f"{_MEGATRON}freeze_moe_router"), has_experts)

    kind, coef = (draft.take(f"{_MEGATRON}moe_{name}") for name in ("router_load_balancing_type", "aux_loss_coeff"))
    if has_experts is not False and (kind == "sinkhorn" or (coef and kind not in (None, "none", "seq_aux_loss"))):
        draft.refuse(f"{_MEGATRON}moe_router_load_balancing_type", "Pawl balances each sample, as seq_aux_loss does")
    apply("moe_aux_loss_coeff", "load_balancing_coef", kind == "seq_aux_loss" and coef, has_experts)

    # Without this key, Megatron's routers have a bias if the model's do.
    is_biased = draft.take(f"{_MEGATRON}moe_router_enable_expert_bias")
    rate = is_biased is not False and draft.take(f"{_MEGATRON}moe_router_bias_update_rate")
    draft.leave(table.SWITCHED_OFF, f"{_MEGATRON}moe_router_bias_update_rate")
    has_bias = facts.has_router_bias if facts.has_experts is not None else (is_biased and is_parallel) or None
    apply("moe_router_bias_update_rate", "router_bias_update_rate", rate, has_bias, "routers with a bias")


def _adapters(draft: RecipeDraft, section: str) -> None:
    if not draft.is_on(section):
        return
    draft.set("model.lora", {})
    draft.copy({"dim": "rank", "alpha": "alpha", "dropout": "dropout"}, f"{section}.", "model.lora.")
    side = draft.take(f"{section}.dropout_position", "post")
    if draft.values.get("model.lora.dropout"):
        draft.set("model.lora.dropout_on", {"pre": "input", "post": "output"}[side], f"{section}.dropout_position")
    init = draft.take(f"{section}.lora_A_init", draft.take(f"{section}.lora_A_init_method", "xavier"))
    draft.set("model.lora.init", "uniform" if init == "kaiming" else init, section)
    for key in ("target_modules", "exclude_modules"):
        ends = [name.strip("*.") for name in draft.take(f"{section}.{key}", [])]
        if any("*" in end for end in ends):
            draft.refuse(f"{section}.{key}", "Pawl matches the ends of layers' names, so * may only stand outermost")
        layers = [layer for end in ends for layer in table.MEGATRON_LAYERS.get(end, [end])]
        draft.set(f"model.lora.{key}", layers, f"{section}.{key}")
    if draft.take(f"{section}.match_all_linear"):
        draft.set("model.lora.target_modules", [])
    if section.endswith("peft"):
        draft.differ(section, "each of the model's own linear layers has an adapter, where Megatron's fused ones share")
