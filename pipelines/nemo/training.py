"""Translation of the trainer's back end, optimisers and schedules, and of the run's length and trackers."""

from typing import Any

from pawl.components.errors import InputError
from pawl.pipelines.nemo import table
from pawl.pipelines.nemo.draft import RecipeDraft
from pawl.pipelines.nemo.model import translate_model

_ADAMS = ("torch.optim.AdamW", "transformer_engine.pytorch.optimizers.fused_adam.FusedAdam")
_ARGUMENTS = {
    "LinearLR": {"start_factor", "end_factor", "total_iters"},
    "ConstantLR": {"factor", "total_iters"},
    "CosineAnnealingLR": {"T_max", "eta_min"},
}


def translate_training(draft: RecipeDraft) -> None:
    draft.take("policy.dtensor_cfg.enabled")
    is_megatron = draft.is_on("policy.megatron_cfg")
    section, backend = ("policy.megatron_cfg.", "megatron") if is_megatron else ("policy.dtensor_cfg.", "torch")
    problem = "The Megatron back end reads no images" if draft.reads_images else draft.megatron_problem
    if is_megatron and problem:
        backend = "torch"
        draft.differ(f"{section}enabled", f"FSDP2 trains the model ({problem})")
        draft.leave("FSDP2 shards the model over all the devices", *table.MEGATRON, within=section)
        draft.set("train.allow_uneven_batch", True)  # Each rank is now a data-parallel shard.
        draft.copy({"activation_checkpointing": "train.activation_checkpointing"}, section)
    else:
        draft.copy(table.MEGATRON if is_megatron else table.DTENSOR, section, "train.")
    draft.set("train.backend.type", backend)
    if draft.is_on("policy.draft"):
        draft.refuse("policy.draft", "Pawl does not train a drafter")
    translate_model(draft, is_megatron)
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
    for key, value in (("steps", steps), ("epochs", epochs)):
        draft.set(f"train.{key}", value if value > 0 else None, f"ALGO.max_num_{key}")


def _microbatches(draft: RecipeDraft) -> None:
    peek = draft.config.peek
    way = next((x for x in ("sequence_packing", "dynamic_batching") if peek(f"policy.{x}.enabled")), None)
    if way:
        draft.set("train.microbatch_tokens", int(draft.take(f"policy.{way}.train_mb_tokens", 4096)), f"policy.{way}")
    elif length := draft.values.get("model.max_length"):
        draft.set("train.microbatch_tokens", length * draft.take("policy.train_micro_batch_size", 1))


def _megatron_extras(draft: RecipeDraft) -> None:
    section = "policy.megatron_cfg."
    if draft.is_on(f"{section}fp8_cfg"):
        if draft.take(f"{section}fp8_cfg.fp8", "e4m3") != "e4m3":
            draft.refuse(f"{section}fp8_cfg.fp8", "Pawl's FP8 is E4M3")
        draft.copy({"fp8_cfg.fp8_recipe": "train.backend.fp8"}, section)
    # A 0 in either key switches the loss off. Unset, the layers are the model's own, and the weight is Megatron's 0.1.
    given = {key: draft.take(key) for key in (f"{section}mtp_loss_scaling_factor", f"{section}mtp_num_layers")}
    if 0 not in given.values() and (key := next(filter(given.get, given), None)):
        draft.refuse(key, "Pawl does not train multi-token prediction: set it to 0")


def _optimiser(draft: RecipeDraft, model: str, ours: str) -> None:
    if draft.config.peek(f"{model}.megatron_cfg.enabled"):
        draft.leave(table.SWITCHED_OFF, f"{model}.optimizer", f"{model}.scheduler")
        _megatron_optimiser(draft, f"{model}.megatron_cfg.", ours)
        return
    section = f"{model}.optimizer"
    if not draft.config.has(f"{section}.kwargs.lr"):
        draft.refuse(f"{section}.kwargs.lr", "it is required")
    if (name := draft.take(f"{section}.name", _ADAMS[0])) in _ADAMS:
        decay = 0.01 if name == _ADAMS[0] else 0.0
        for key, default in {"lr": 1e-3, "betas": [0.9, 0.999], "eps": 1e-8, "weight_decay": decay}.items():
            draft.move(f"{section}.kwargs.{key}", f"{ours}optimizer.{key}", default)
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
    """Convert one torch scheduler, or a list of them with `milestones`, to the phases of a Pawl schedule."""
    entries = given if isinstance(given, list) else [given]
    if unknown := {key for entry in entries for key in entry} - {"name", "kwargs", "milestones"}:
        raise ValueError(f"Pawl does not know its key {min(unknown)}")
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
    """Return a torch scheduler's shape, its length, and its factor at the start and after the end."""
    if unknown := given.keys() - _ARGUMENTS.get(name, given.keys()):
        raise ValueError(f"Pawl does not translate {name}'s {min(unknown)}")
    if name == "LinearLR":
        return "linear", given.get("total_iters", 5), given.get("start_factor", 1 / 3), given.get("end_factor", 1.0)
    if name == "ConstantLR":
        factor = given.get("factor", 1 / 3)
        return "constant", 0 if factor == 1 else given.get("total_iters", 5), factor, 1.0
    if name == "CosineAnnealingLR":
        return "cosine", given["T_max"], 1.0, given.get("eta_min", 0) / lr
    raise ValueError(f"Pawl translates LinearLR, ConstantLR and CosineAnnealingLR, and not {name}")


def _megatron_optimiser(draft: RecipeDraft, section: str, ours: str) -> None:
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
    final, growth = schedule("end_weight_decay", decay), schedule("weight_decay_incr_style", "constant")
    if decay or (growth != "constant" and final):
        draft.set(f"{ours}optimizer.decay_vectors", False, f"{section}optimizer")
    if growth != "constant" and final != decay:
        draft.set(f"{ours}schedule.final_weight_decay", final, f"{section}scheduler.end_weight_decay")
        draft.set(f"{ours}schedule.weight_decay_shape", growth, f"{section}scheduler.weight_decay_incr_style")

    warmup, first, least = schedule("lr_warmup_iters", 0), schedule("lr_warmup_init", 0.0), adam("min_lr", 0.0)
    style = schedule("lr_decay_style", "constant")
    until = schedule("lr_decay_iters", draft.take(f"{section}train_iters"))
    phases = [{"until": warmup, "start": first / (lr or 1), "end": 1.0}] if warmup else []
    if style != "constant":
        phases.append({"until": until, "shape": style, "start": 1.0, "end": least / (lr or 1)})
    draft.set(f"{ours}schedule.phases", phases, f"{section}scheduler")


def translate_trackers(draft: RecipeDraft) -> None:
    is_on = {name: bool(draft.config.peek(f"logger.{name}_enabled")) for name in ("wandb", "tensorboard", "swanlab")}
    is_on["mlflow"] = bool(draft.take("logger.mlflow_enabled"))
    draft.leave(table.SWITCHED_OFF, *(f"logger.{name}" for name, enabled in is_on.items() if not enabled))
    if not is_on["mlflow"] and draft.config.has("logger.mlflow_enabled"):
        draft.differ("logger.mlflow_enabled", "MLflow records every run, locally unless MLFLOW_TRACKING_URI is set")
    for theirs, ours in (table.TRACKER_DESTINATIONS | table.TRACKER_LABELS).items():
        key, enabled = f"logger.{theirs}", is_on[theirs.partition(".")[0]]
        # NeMo RL's base recipes name an MLflow server even with MLflow off. Nothing must be sent to that address.
        if not enabled and theirs in ("mlflow.tracking_uri", "mlflow.artifact_location"):
            continue
        try:
            value = draft.take(key)
        except InputError:
            if enabled and theirs in table.TRACKER_DESTINATIONS:
                raise
            draft.differ(key, "its interpolation cannot be resolved, so it is left unset")
            continue
        if isinstance(value, list):
            draft.set(f"logging.{ours}", list(map(str, value)), key)
        elif value not in (None, ""):
            draft.set(f"logging.{ours}", value if isinstance(value, dict) else str(value), key)
    for name in ("wandb", "tensorboard"):
        if is_on[name] and name in draft.facts.lacks:
            draft.set(f"logging.{name}", False)
            draft.differ(f"logger.{name}_enabled", f"it is off, as {name} is not installed")
