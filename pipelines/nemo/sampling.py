"""Translation of the engine and its devices, asynchronous sampling, validation and checkpoints."""

from pawl.pipelines.nemo import table
from pawl.pipelines.nemo.draft import RecipeDraft

_GENERATION, _BACKEND = "policy.generation.", "policy.generation.backend"
_NEVER = 1_000_000_000
_UNUSED_ENGINE = "they are for an engine that does not sample"
_UNSUPPORTED_ENGINES = {"trtllm": "TensorRT-LLM", "dynamo": "Dynamo"}


def translate_sampling(draft: RecipeDraft) -> None:
    if not draft.samples:
        draft.leave("nothing is sampled", "policy.generation", "env")
        return
    top_k = draft.take(f"{_GENERATION}top_k", 0)
    draft.set("rollout.top_k", top_k if top_k > 0 else None, f"{_GENERATION}top_k")
    _asynchronous_sampling(draft)
    _engine(draft)
    nodes, gpus = (draft.take(f"{_GENERATION}colocated.resources.{name}") for name in ("num_nodes", "gpus_per_node"))
    if draft.values.get("rollout.engine.type") == "megatron":
        draft.set("resources.colocate", True)
    elif not draft.values.get("resources.colocate", True) and draft.algorithm == "distillation":
        draft.differ(f"{_GENERATION}colocated.resources", "the trainer, the engine and the teacher divide the devices")
    elif not draft.values.get("resources.colocate", True) and draft.values.get("resources.gpus_per_node"):
        devices = (nodes or 1) * (gpus or draft.values["resources.gpus_per_node"])
        replicas = max(devices // draft.values.get("rollout.engine.tensor_parallel", 1), 1)
        draft.set("rollout.engine.replicas", replicas, f"{_GENERATION}colocated.resources")


def _engine(draft: RecipeDraft) -> None:
    name = draft.take(_BACKEND, "vllm")
    if name == "megatron" and (problem := _why_megatron_cannot_sample(draft)):
        name = "vllm"
        draft.differ(_BACKEND, f"vLLM samples, since Pawl's Megatron engine cannot {problem}")
    for other, sections in table.ENGINE_SECTIONS.items():
        if other != name or name not in table.ENGINES:
            draft.leave(_UNUSED_ENGINE, *sections, within=_GENERATION)
    if name not in table.ENGINES:
        reason = f"Pawl does not sample with {_UNSUPPORTED_ENGINES.get(name, name)}: set it to vllm, sglang or megatron"
        draft.refuse(_BACKEND, reason)
        return
    is_fp8 = name == "vllm" and draft.config.peek(f"{_GENERATION}vllm_cfg.precision") == "fp8"
    for engine_key, policy_key in table.ENGINE_COPIES[name].items():
        allowed = None, "auto", "fp8" if is_fp8 else None, draft.config.peek(f"policy.{policy_key}")
        if draft.take(_GENERATION + engine_key) not in allowed:
            draft.refuse(_GENERATION + engine_key, f"in Pawl the engine has policy.{policy_key}")
    for key in table.ENGINE_LENGTHS[name]:  # NeMo RL's engine could not sample anything longer.
        if (length := draft.take(_GENERATION + key)) and length < draft.values.get("model.max_length", length + 1):
            draft.set("model.max_length", length, _GENERATION + key)
    if not is_fp8:
        draft.leave(table.SWITCHED_OFF, *table.FP8_SAMPLING, "vllm_cfg.is_mx", within=_GENERATION)
    if name in draft.facts.lacks and not is_fp8:
        draft.leave(_UNUSED_ENGINE, *table.ENGINES[name], within=_GENERATION)
        draft.differ(_BACKEND, f"the built-in engine samples, until you run `pawl engine install {name}`")
        return
    draft.set("rollout.engine.type", name, _BACKEND)
    draft.copy(table.ENGINES[name], _GENERATION, "rollout.engine.")
    if is_fp8:
        _fp8(draft)
    widest = draft.values.get("resources.gpus_per_node") or 1
    if draft.values.get(degree := "rollout.engine.tensor_parallel", 1) > widest:
        draft.values[degree] = widest
        draft.differ(draft.sources[degree], f"a replica has one node's {widest} devices at most")
    if draft.config.peek(f"{_GENERATION}vllm_cfg.logprobs_mode") == "raw_logprobs":
        draft.differ(f"{_GENERATION}vllm_cfg.logprobs_mode", "the sampler's logprobs are those that it sampled with")


def _why_megatron_cannot_sample(draft: RecipeDraft) -> str | None:
    if draft.values["train.backend.type"] != "megatron":
        return "sample for FSDP2" if draft.config.peek("policy.megatron_cfg.enabled") else None
    return "serve Gym" if draft.uses_gym else "sample during training" if draft.values["rollout.max_age"] else None


def _fp8(draft: RecipeDraft) -> None:
    section = f"{_GENERATION}vllm_cfg."
    draft.set("rollout.engine.fp8", {}, f"{section}precision")
    draft.copy(table.FP8_SAMPLING, _GENERATION, "rollout.engine.")
    if draft.take(key := f"{section}is_mx"):
        draft.set("rollout.engine.fp8.scaling", "mx", key)
    if draft.config.peek(key := f"{section}kv_cache_dtype") in ("fp8", "fp8_e4m3"):
        draft.set("rollout.engine.fp8.kv_cache", bool(draft.take(key)), key)
        draft.differ(key, "the cache has a scale for each token and head, so nothing is calibrated")


def _asynchronous_sampling(draft: RecipeDraft) -> None:
    section, age, source = f"ALGO.async_{draft.section}", 0, "async_rl.sampler"
    recomputes = draft.take(f"{section}.recompute_kv_cache_after_weight_updates")
    if draft.take(key := "async_rl.recompute_kv_cache_after_weight_updates") is False and draft.config.has(source):
        draft.differ(key, "no KV cache outlives an update")
    if draft.config.has(source):
        age = draft.take(f"{source}.max_lookahead_versions", 0) or draft.take(f"{source}.max_staleness_versions", 0)
        draft.take(f"{source}.max_staleness_versions")
        if draft.take(f"{source}.name") != "in_order":
            draft.differ(f"{source}.name", "steps take their groups in the order of the prompts")
    elif draft.take(f"{section}.enabled"):
        age, source = draft.take(f"{section}.max_trajectory_age_steps", 1), section
        draft.copy({"in_flight_weight_updates": "rollout.in_flight_updates"}, f"{section}.")
        if draft.values.get("rollout.in_flight_updates") and not recomputes:
            draft.differ(f"{section}.in_flight_weight_updates", "the KV cache is made again after each update")
    draft.leave(table.SWITCHED_OFF, section)
    draft.set("rollout.max_age", age, source)
    # Only the single controller allows this. NeMo RL's other asynchronous loop demands a correction, as Pawl does.
    if age and source != section and draft.values.get("algorithm.loss.correction.type") == "none":
        draft.set("rollout.allow_uncorrected", True, "loss_fn.use_importance_sampling_correction")


def translate_validation(draft: RecipeDraft, repeats: int) -> None:
    """Translate validation and checkpoint retention. `repeats` is how often the held-out set has each row."""
    period = draft.take("ALGO.val_period", 0)
    if draft.samples:
        rows = draft.take("ALGO.max_val_samples")
        each = max(draft.take(f"ALGO.{name}_generations_per_prompt", 1) for name in ("val_num", "num_val")) * repeats
        temperature, top_p, top_k = (
            draft.take(f"{_GENERATION}val_{name}", draft.values.get(f"rollout.{name}"))
            for name in ("temperature", "top_p", "top_k")
        )
        settings = {"samples_per_prompt": each, "temperature": temperature or 1.0, "top_p": top_p or 1.0}
        settings = settings | {"top_k": top_k if (top_k or 0) > 0 else None} if temperature != 0 else {}
    else:
        batches, size = draft.take("ALGO.val_batches", 0), draft.take("ALGO.val_global_batch_size", 0)
        rows, settings = draft.take("ALGO.max_val_samples", batches * size), {}
    has_rows = draft.values.get("data.validation") or draft.values.get("data.validation_split")
    if has_rows:
        settings |= {"every": period if period > 0 else _NEVER, "max_rows": rows if (rows or 0) > 0 else None}
        draft.set("validation", settings, "ALGO.val_period")

    keep, metric = draft.take("checkpointing.keep_top_k"), draft.take("checkpointing.metric_name")
    is_higher, (split, _, name) = draft.take("checkpointing.higher_is_better", True), (metric or "").partition(":")
    if keep and (split == "train" or (split == "val" and has_rows)):
        name = table.METRICS.get(name, name).replace("accuracy", "reward" if split == "train" else "accuracy")
        metric = f"{'validation' if split == 'val' else split}/{name}"
        for key, value in {"keep_best": keep, "metric": metric, "higher_is_better": is_higher}.items():
            draft.set(f"checkpoint.{key}", value, "checkpointing.keep_top_k")
    else:
        draft.set("checkpoint.keep", max(keep or _NEVER, 2), "checkpointing.keep_top_k")
        if keep == 1:
            draft.differ("checkpointing.keep_top_k", "2 are kept, so that a damaged checkpoint does not cost the run")
        if keep and metric:
            draft.differ("checkpointing.metric_name", "the run has no such metric, so the newest checkpoints are kept")
