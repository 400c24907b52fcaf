"""The trainer: its back end, adapters, optimisers and schedules, and the run's length."""

from typing import Any

from pawl.pipelines.nemo import table
from pawl.pipelines.nemo.draft import Draft

_ADAMS = ("torch.optim.AdamW", "transformer_engine.pytorch.optimizers.fused_adam.FusedAdam")
_ARGUMENTS = {
    "LinearLR": {"start_factor", "end_factor", "total_iters"},
    "ConstantLR": {"factor", "total_iters"},
    "CosineAnnealingLR": {"T_max", "eta_min"},
}


def translate_training(draft: Draft) -> None:
    draft.take("policy.dtensor_cfg.enabled")
    is_megatron = draft.is_on("policy.megatron_cfg")
    section, backend = (
        "policy.megatron_cfg." if is_megatron else "policy.dtensor_cfg.",
        "megatron" if is_megatron else "torch",
    )
    if is_megatron and (draft.reads_images or draft.facts.suits_megatron is False):
        backend = "torch"
        draft.differ(f"{section}enabled", "Pawl's Megatron back end does not have this model, so FSDP2 trains it")
        draft.leave("FSDP2 shards the model over all the devices", *(section + key for key in table.MEGATRON))
        draft.copy({"activation_checkpointing": "train.activation_checkpointing"}, section)
    else:
        draft.copy(table.MEGATRON if is_megatron else table.DTENSOR, section, "train.")
    draft.set("train.backend.type", backend)
    _frozen_parts(draft, section)
    _adapters(draft, section + ("peft" if is_megatron else "lora_cfg"))
    _optimiser(draft, "policy", "train.")
    if draft.algorithm == "ppo":
        _optimiser(draft, "value", "algorithm.critic.")
    limit = draft.take("policy.max_grad_norm")
    if is_megatron:
        draft.leave(table.SWITCHED_OFF, "policy.dtensor_cfg")
        limit = draft.take(f"{section}optimizer.clip_grad", limit)
        _megatron_extras(draft)
    draft.set("train.max_grad_norm", limit or None, "policy.max_grad_norm")
    _microbatches(draft)

    steps, epochs = draft.take("ALGO.max_num_steps", -1), draft.take("ALGO.max_num_epochs", -1)
    if 0 in (steps, epochs):
        draft.refuse(f"ALGO.max_num_{'epochs' if steps else 'steps'}", "with 0 nothing would be trained")
    if "algorithm.dynamic_sampling" in draft.values and epochs > 0:
        draft.differ("ALGO.max_num_epochs", "with dynamic sampling only max_num_steps ends the run")
        epochs = -1
    for key, value, source in (("steps", steps, "steps"), ("epochs", epochs, "epochs")):
        draft.set(f"train.{key}", value if value > 0 else None, f"ALGO.max_num_{source}")


def _frozen_parts(draft: Draft, section: str) -> None:
    keys = {
        x: part
        for x in draft.config.leaves()
        for end, part in table.FROZEN_PARTS.items()
        if x.startswith(section) and x.endswith(end)
    }
    frozen = {key: part for key, part in keys.items() if draft.config.peek(key)}
    if draft.reads_images or "language" in frozen.values():
        draft.config.read.update(keys)
        draft.set("model.vision.freeze", sorted(set(frozen.values())), next(iter(frozen), ""))
    else:
        draft.leave("of this model Pawl loads the language part alone", *keys)


def _microbatches(draft: Draft) -> None:
    peek = draft.config.peek
    way = next((x for x in ("sequence_packing", "dynamic_batching") if peek(f"policy.{x}.enabled")), None)
    if way:
        draft.set("train.microbatch_tokens", int(draft.take(f"policy.{way}.train_mb_tokens", 4096)), f"policy.{way}")
    elif length := draft.values.get("model.max_length"):
        draft.set("train.microbatch_tokens", length * draft.take("policy.train_micro_batch_size", 1))


def _megatron_extras(draft: Draft) -> None:
    section, has_experts = "policy.megatron_cfg.", draft.facts.has_experts
    if draft.is_on(f"{section}fp8_cfg"):
        if draft.take(f"{section}fp8_cfg.fp8", "e4m3") != "e4m3":
            draft.refuse(f"{section}fp8_cfg.fp8", "Pawl's FP8 is E4M3")
        draft.copy({"fp8_cfg.fp8_recipe": "train.backend.fp8"}, section)
    if draft.take(f"{section}freeze_moe_router") and has_experts is not False:
        if has_experts or draft.values.get("train.backend.expert_parallel", 1) > 1:
            draft.set("model.freeze_router", True, f"{section}freeze_moe_router")
        else:
            draft.undecided.append(f"{section}freeze_moe_router")
            draft.differ(
                f"{section}freeze_moe_router", "left out unless the model, once opened, proves to have experts"
            )


def _adapters(draft: Draft, section: str) -> None:
    if not draft.is_on(section):
        return
    draft.set("model.lora", {})
    draft.copy({"dim": "rank", "alpha": "alpha"}, f"{section}.", "model.lora.")
    for key in ("target_modules", "exclude_modules"):
        ends = [name.lstrip("*.") for name in draft.take(f"{section}.{key}", [])]
        if any("*" in end for end in ends):
            draft.refuse(f"{section}.{key}", "Pawl matches the ends of layers' names, so * may only stand first")
        draft.set(
            f"model.lora.{key}", [x for end in ends for x in table.MEGATRON_LAYERS.get(end, [end])], f"{section}.{key}"
        )
    if draft.take(f"{section}.match_all_linear"):
        draft.set("model.lora.target_modules", [])
    draft.config.read.update(f"{section}.lora_A_init{end}" for end in ("", "_method"))
    draft.differ(section, "the adapters start as peft's do, with one for each of the model's own linear layers")


def _optimiser(draft: Draft, model: str, ours: str) -> None:
    if draft.config.peek(f"{model}.megatron_cfg.enabled"):
        draft.leave(table.SWITCHED_OFF, f"{model}.optimizer", f"{model}.scheduler")
        _megatron_optimiser(draft, f"{model}.megatron_cfg.", ours)
        return
    section = f"{model}.optimizer"
    if not draft.config.has(f"{section}.kwargs.lr"):
        draft.refuse(f"{section}.kwargs.lr", "it is required")
    if (name := draft.take(f"{section}.name", _ADAMS[0])) in _ADAMS:
        for key, default in {
            "lr": 1e-3,
            "betas": [0.9, 0.999],
            "eps": 1e-8,
            "weight_decay": 0.01 * (name == _ADAMS[0]),
        }.items():
            draft.set(
                f"{ours}optimizer.{key}", draft.take(f"{section}.kwargs.{key}", default), f"{section}.kwargs.{key}"
            )
    else:
        options = draft.take(f"{section}.kwargs", {})
        draft.set(f"{ours}optimizer.lr", options.pop("lr", 1e-3))
        draft.set(f"{ours}optimizer.name", name, f"{section}.name")
        draft.set(f"{ours}optimizer.options", options, f"{section}.kwargs")
    try:
        phases = torch_phases(draft.take(f"{model}.scheduler", []), draft.values[f"{ours}optimizer.lr"])
    except ValueError as error:
        draft.refuse(f"{model}.scheduler", str(error))
    else:
        draft.set(f"{ours}schedule.phases", phases, f"{model}.scheduler")


def torch_phases(given: Any, lr: float) -> list[dict[str, Any]]:
    """One of torch's schedulers, or a list of them with `milestones`."""
    entries = given if isinstance(given, list) else [given]
    schedulers = [entry for entry in entries if "name" in entry]
    milestones = [step for entry in entries for step in entry.get("milestones", ())]
    if schedulers and len(milestones) != len(schedulers) - 1:
        raise ValueError("it needs one milestone fewer than it has schedulers")
    phases: list[dict[str, Any]] = []
    for scheduler, begin, limit in zip(schedulers, [0, *milestones], [*milestones, None], strict=False):
        shape, length, start, end = _curve(scheduler["name"].rpartition(".")[2], scheduler.get("kwargs") or {}, lr)
        room = length if limit is None else limit - begin
        if shape == "cosine" and room != length:
            raise ValueError("a cosine that others follow must end at its milestone")
        if min(length, room) > 0:
            reached = end if room >= length else start + (end - start) * room / length
            phases.append({"until": begin + min(length, room), "shape": shape, "start": start})
            phases[-1] |= {} if shape == "constant" else {"end": reached}
        if limit is None or room > length:
            phases.append({"until": limit, "shape": "constant", "start": end})
    return phases if any(phase["start"] != 1 or phase.get("end", 1) != 1 for phase in phases) else []


def _curve(name: str, given: dict[str, Any], lr: float) -> tuple[str, int, float, float]:
    """Its shape, its length, and the factor at its start and after its end."""
    if unknown := given.keys() - _ARGUMENTS.get(name, given.keys()):
        raise ValueError(f"Pawl does not translate {name}'s {min(unknown)}")
    if name == "LinearLR":
        return "linear", given.get("total_iters", 5), given.get("start_factor", 1 / 3), given.get("end_factor", 1.0)
    if name == "ConstantLR":
        return "constant", given.get("total_iters", 5) * (given.get("factor") != 1), given.get("factor", 1 / 3), 1.0
    if name == "CosineAnnealingLR":
        return "cosine", given["T_max"], 1.0, given.get("eta_min", 0) / lr
    raise ValueError(f"Pawl translates LinearLR, ConstantLR and CosineAnnealingLR, and not {name}")


def _megatron_optimiser(draft: Draft, section: str, ours: str) -> None:
    def adam(name: str, default: float) -> float:
        return draft.take(f"{section}optimizer.{name}", default)

    def schedule(name: str, default: Any = None) -> Any:
        return draft.take(f"{section}scheduler.{name}", default)

    if draft.take(f"{section}optimizer.optimizer", "adam") != "adam":
        draft.refuse(f"{section}optimizer.optimizer", "Pawl's Megatron back end has Adam")
    lr, decay = adam("lr", 1e-6), schedule("start_weight_decay", adam("weight_decay", 0.01))
    settings = {"lr": lr, "betas": [adam("adam_beta1", 0.9), adam("adam_beta2", 0.999)], "eps": adam("adam_eps", 1e-8)}
    for key, value in (settings | {"weight_decay": decay}).items():
        draft.set(f"{ours}optimizer.{key}", value, f"{section}optimizer")
    if decay:
        draft.differ(f"{section}optimizer.weight_decay", "norms and biases decay too, as with torch's AdamW")
    final, growth = schedule("end_weight_decay", decay), schedule("weight_decay_incr_style", "constant")
    if growth != "constant" and final != decay:
        draft.set(f"{ours}schedule.final_weight_decay", final, f"{section}scheduler.end_weight_decay")
        draft.set(f"{ours}schedule.weight_decay_shape", growth, f"{section}scheduler.weight_decay_incr_style")

    warmup, first, least = schedule("lr_warmup_iters", 0), schedule("lr_warmup_init", 0.0), adam("min_lr", 0.0)
    style, until = (
        schedule("lr_decay_style", "constant"),
        schedule("lr_decay_iters", draft.take(f"{section}train_iters")),
    )
    phases = [{"until": warmup, "start": first / (lr or 1), "end": 1.0}] if warmup else []
    if style != "constant":
        phases.append({"until": until, "shape": style, "start": 1.0, "end": least / (lr or 1)})
    draft.set(f"{ours}schedule.phases", phases, f"{section}scheduler")
