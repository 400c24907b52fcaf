"""The engine and its devices, sampling ahead, validation and checkpoints."""

from pawl.pipelines.nemo import table
from pawl.pipelines.nemo.draft import Draft

_GENERATION = "policy.generation."
_NEVER = 1_000_000_000
_STRANGERS = {"trtllm": "TensorRT-LLM", "dynamo": "Dynamo"}


def translate_sampling(draft: Draft) -> None:
    if not draft.samples:
        draft.leave("nothing is sampled", "policy.generation", "env")
        return
    top_k = draft.take(f"{_GENERATION}top_k", 0)
    draft.set("rollout.top_k", top_k if top_k > 0 else None, f"{_GENERATION}top_k")
    _engine(draft)
    _running_ahead(draft)
    nodes, gpus = (draft.take(f"{_GENERATION}colocated.resources.{name}") for name in ("num_nodes", "gpus_per_node"))
    if draft.values.get("rollout.engine.type") == "megatron":
        draft.set("resources.colocate", True)
    elif not draft.values.get("resources.colocate", True) and draft.values.get("resources.gpus_per_node"):
        devices = (nodes or 1) * (gpus or draft.values["resources.gpus_per_node"])
        replicas = max(devices // draft.values.get("rollout.engine.tensor_parallel", 1), 1)
        draft.set("rollout.engine.replicas", replicas, f"{_GENERATION}colocated.resources")


def _engine(draft: Draft) -> None:
    name = draft.take(f"{_GENERATION}backend", "vllm")
    if name not in table.ENGINES:
        reason = f"Pawl does not sample with {_STRANGERS.get(name, name)}: set it to vllm, sglang or megatron"
        draft.refuse(f"{_GENERATION}backend", reason)
        return
    is_fp8 = name == "vllm" and draft.config.peek(f"{_GENERATION}vllm_cfg.precision") == "fp8"
    for theirs, own in table.ENGINE_COPIES[name].items():
        if draft.take(_GENERATION + theirs) not in (
            None,
            "auto",
            "fp8" if is_fp8 else None,
            draft.config.peek(f"policy.{own}"),
        ):
            draft.refuse(_GENERATION + theirs, f"in Pawl the engine has policy.{own}")
    for key in table.ENGINE_LENGTHS[name]:  # Nothing longer can be sampled.
        if (length := draft.take(_GENERATION + key)) and length < draft.values.get("model.max_length", length + 1):
            draft.set("model.max_length", length, _GENERATION + key)
    if name in draft.facts.lacks and not is_fp8:
        draft.differ(
            f"{_GENERATION}backend", f"the built-in engine samples, until you run `pawl engine install {name}`"
        )
        return
    draft.set("rollout.engine.type", name, f"{_GENERATION}backend")
    draft.copy(table.ENGINES[name], _GENERATION, "rollout.engine.")
    if is_fp8:
        draft.set("rollout.engine.fp8", {}, f"{_GENERATION}vllm_cfg.precision")
        draft.copy(table.FP8_SAMPLING, _GENERATION, "rollout.engine.")
    widest = draft.values.get("resources.gpus_per_node") or 1
    if draft.values.get("rollout.engine.tensor_parallel", 1) > widest:
        draft.values["rollout.engine.tensor_parallel"] = widest
        draft.differ(
            draft.sources["rollout.engine.tensor_parallel"], f"a replica has one node's {widest} devices at most"
        )
    if draft.config.peek(f"{_GENERATION}vllm_cfg.logprobs_mode") == "raw_logprobs":
        draft.differ(f"{_GENERATION}vllm_cfg.logprobs_mode", "the sampler's logprobs are those that it sampled with")


def _running_ahead(draft: Draft) -> None:
    section, age, source = f"ALGO.async_{draft.section}", 0, "async_rl.sampler"
    recomputes = draft.take(f"{section}.recompute_kv_cache_after_weight_updates")
    draft.take("async_rl.recompute_kv_cache_after_weight_updates")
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


def translate_validation(draft: Draft, repeats: int) -> None:
    """`repeats` is how often NeMo RL's held-out set has each row."""
    period = draft.take("ALGO.val_period", 0)
    if draft.samples:
        rows = draft.take("ALGO.max_val_samples")
        each = draft.take("ALGO.val_num_generations_per_prompt", 1) * repeats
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
        best = {
            "keep_best": keep,
            "metric": f"{'validation' if split == 'val' else split}/{name}",
            "higher_is_better": is_higher,
        }
        for key, value in best.items():
            draft.set(f"checkpoint.{key}", value, "checkpointing.keep_top_k")
    else:
        draft.set("checkpoint.keep", max(keep or _NEVER, 2), "checkpointing.keep_top_k")
