"""Translation of the algorithm's settings. Where the two defaults differ, NeMo RL's is written out."""

from typing import Any

from pawl.pipelines.nemo import table
from pawl.pipelines.nemo.draft import RecipeDraft

_UNBOUNDED = 1e30


def translate_algorithm(draft: RecipeDraft) -> None:
    draft.set("algorithm.type", {"rm": "reward_model"}.get(draft.algorithm, draft.algorithm))
    if draft.algorithm in ("grpo", "ppo"):
        (_critic if draft.algorithm == "ppo" else _estimator)(draft)
        _policy_loss(draft)
        _kl_penalty(draft)
        _shaping(draft)
    elif draft.algorithm == "sft":
        draft.set("algorithm.turns", "last" if draft.take("sft.only_unmask_final") else "all")
    elif draft.algorithm == "distillation":
        draft.set("algorithm.teachers", _teacher(draft, "teacher"), "teacher")
        draft.set("algorithm.divergence.outside", "zero" if draft.take("loss_fn.zero_outside_topk") else "ignore")
    elif draft.algorithm == "xtoken":
        _xtoken(draft)
    if draft.algorithm != "rm" and not draft.config.peek("policy.reward_model_cfg.enabled"):
        draft.leave(table.SWITCHED_OFF, "policy.reward_model_cfg")


def _estimator(draft: RecipeDraft) -> None:
    def setting(name: str) -> bool:
        return draft.take(f"grpo.adv_estimator.{name}", draft.take(f"grpo.{name}", True))

    name, leaves_one_out = draft.take("grpo.adv_estimator.name", "grpo"), setting("use_leave_one_out_baseline")
    baseline = "leave_one_out" if leaves_one_out else "mean"
    scale = "peer_std" if setting("normalize_rewards") else "none"
    reinforce_baseline = "mean" if draft.take("grpo.adv_estimator.minus_baseline", True) else "none"
    if name == "opd":
        _opd(draft)
    elif name == "grpo":
        draft.set("algorithm.advantage", {"baseline": baseline, "scale": scale}, "grpo.adv_estimator")
    elif name == "gdpo" and not draft.config.has("grpo.adv_estimator.reward_weights"):
        draft.set("algorithm.advantage", {"baseline": baseline, "scale": scale, "per_component": True})
    elif name == "reinforce_plus_plus":
        draft.set("algorithm.advantage", {"baseline": reinforce_baseline, "scale": "none", "whiten": True})
    else:
        draft.refuse("grpo.adv_estimator", "Pawl translates grpo, gdpo without weights, reinforce_plus_plus and opd")
    low, high = (draft.take(f"grpo.advantage_clip_{side}") for side in ("low", "high"))
    if (low, high) != (None, None):
        bounds = [-_UNBOUNDED if low is None else low, _UNBOUNDED if high is None else high]
        draft.set("algorithm.advantage.clip", bounds, "grpo.advantage_clip_low")
    if name != "opd":
        draft.leave(table.SWITCHED_OFF, "on_policy_distillation")


def _opd(draft: RecipeDraft) -> None:
    section = "on_policy_distillation"
    draft.take(f"{section}.enabled")
    models = draft.take(f"{section}.teacher_model_by_agent_name", {})
    default = draft.take(f"{section}.default_teacher_alias")
    is_strict = draft.take(f"{section}.strict_agent_name_match")
    teachers: list[Any] = [{"name": name, "agents": [agent]} for agent, name in models.items() if agent != default]
    if default in models:
        teachers.append({"name": models[default]} | ({"agents": [default]} if is_strict else {}))
    layout = f"{section}.non_colocated_teachers.default_teacher_cfg."
    if draft.take(f"{section}.non_colocated_teachers.enabled") and draft.values.get("resources.gpus_per_node"):
        devices = draft.take(f"{layout}num_nodes", 1) * draft.take(f"{layout}gpus_per_node", 8)
        degrees = [draft.take(f"{layout}{kind}_model_parallel_size", 1) for kind in ("tensor", "pipeline", "expert")]
        teachers = [teacher | {"workers": devices, "shard": max(degrees) > 1} for teacher in teachers]
    draft.set("algorithm.type", "opd")
    draft.set("algorithm.teachers", teachers, f"{section}.teacher_model_by_agent_name")


def _critic(draft: RecipeDraft) -> None:
    if draft.take("ppo.adv_estimator.name", "gae") != "gae":
        draft.refuse("ppo.adv_estimator", "Pawl's PPO takes its advantages from GAE")
    both = draft.take("ppo.adv_estimator.gae_lambda", 0.95)
    draft.set("algorithm.advantage.lam", draft.take("ppo.adv_estimator.gae_lambda_policy", both))
    draft.set("algorithm.advantage.value_lam", draft.take("ppo.adv_estimator.gae_lambda_value", both))
    draft.set("algorithm.advantage.length_alpha", draft.take("ppo.adv_estimator.length_adaptive_alpha") or None)
    draft.set("algorithm.critic.clip", draft.take("value_loss_fn.cliprange") or None)
    for name in ("max_grad_norm", "precision", "train_global_batch_size", "max_total_sequence_length"):
        if draft.take(f"value.{name}", shared := draft.config.peek(f"policy.{name}")) != shared:
            draft.refuse(f"value.{name}", f"in Pawl the critic has the policy's, {shared}")
    layouts = (f"value.{name}" for name in ("dtensor_cfg", "megatron_cfg", "tokenizer", "reward_model_cfg"))
    draft.leave("the critic has the policy's back end and tokenizer", *layouts)
    section = "megatron_cfg" if draft.config.peek("value.megatron_cfg.enabled") else "dtensor_cfg"
    names = (*table.MEGATRON, "optimizer.clip_grad") if section == "megatron_cfg" else table.DTENSOR
    keys = [f"{section}.{name}" for name in ("enabled", *names)] + ["tokenizer.chat_template"]
    for key in (key for key in keys if draft.config.has(f"value.{key}")):
        if draft.config.peek(f"value.{key}") != draft.config.peek(f"policy.{key}"):
            draft.differ(f"value.{key}", "the critic has the policy's setting")
    tokenizers = None, *map(draft.config.peek, ("policy.tokenizer.name", "policy.model_name", "value.model_name"))
    if draft.config.peek("value.tokenizer.name") not in tokenizers:
        draft.differ("value.tokenizer.name", "the critic reads the policy's tokens")

    def has_adapters(model: str) -> bool:
        section = "megatron_cfg.peft" if draft.config.peek(f"{model}.megatron_cfg.enabled") else "dtensor_cfg.lora_cfg"
        return bool(draft.config.peek(f"{model}.{section}.enabled"))

    if has_adapters("policy") != has_adapters("value"):
        draft.refusals.append("value: in Pawl the critic has LoRA adapters exactly if the policy has")
    elif has_adapters("value"):
        draft.differ("value", "the critic's adapters have the policy's settings")


def _policy_loss(draft: RecipeDraft) -> None:
    def on(name: str, default: bool = False) -> bool:
        return bool(draft.take(f"loss_fn.{name}", default))

    is_forced, is_sequence = on("force_on_policy_ratio"), on("sequence_level_importance_ratios")
    bounded = draft.take("loss_fn.truncated_importance_sampling_type")
    objective = "reinforce" if on("disable_ppo_ratio") and not is_forced else "clipped"
    draft.set("algorithm.loss.objective", "cispo" if on("use_cispo") else objective)
    ratio, average = "sequence" if is_sequence else "token", "token" if on("token_level_loss", True) else "sequence"
    draft.set("algorithm.loss.ratio", ratio, "loss_fn.sequence_level_importance_ratios")
    draft.set("algorithm.loss.average", average, "loss_fn.token_level_loss")
    correction = (bounded or "untruncated") if on("use_importance_sampling_correction") else "none"
    draft.set("algorithm.loss.correction.type", correction, "loss_fn.use_importance_sampling_correction")
    if is_sequence and correction != "none":
        draft.set("algorithm.loss.correction.sequence_weight", "product")
    rollout = draft.values.get("rollout.prompts_per_step", 1) * draft.values.get("rollout.samples_per_prompt", 1)
    is_single = draft.values.get("train.batch_size", rollout) == rollout and draft.values.get("train.passes", 1) == 1
    if is_forced and not is_single:
        draft.refuse("loss_fn.force_on_policy_ratio", f"it needs one update of all the {rollout} samples of a step")
    if draft.values.get("algorithm.loss.positive_nll_coef"):
        draft.differ("loss_fn.positive_example_nll_weight", "the term is averaged over the update, not each microbatch")


def _kl_penalty(draft: RecipeDraft) -> None:
    coefficient, applied_to = draft.take("loss_fn.reference_policy_kl_penalty", 0.01), "loss"
    clamps = [draft.config.take(f"loss_fn.kl_{side}_clamp_value", x) for side, x in (("input", 20.0), ("output", 10.0))]
    if draft.take("loss_fn.use_kl_in_reward"):  # NeMo RL then applies it only in two estimators, with fixed clamps.
        default = "gae" if draft.algorithm == "ppo" else None
        estimator = draft.config.peek(f"{draft.section}.adv_estimator.name", default)
        applied_to, clamps = "reward" if estimator == "gae" else "advantage", [20.0, 10.0]
        coefficient = coefficient if estimator in ("gae", "reinforce_plus_plus") else 0.0
    draft.set("algorithm.kl_coef", coefficient, "loss_fn.reference_policy_kl_penalty")
    draft.move("loss_fn.reference_policy_kl_type", "algorithm.kl.estimator", "k3")
    draft.set("algorithm.kl.applied_to", applied_to)
    draft.set("algorithm.kl.clamped_gradient", "zero")
    for side, clamp in zip(("input", "output"), clamps, strict=True):
        draft.set(f"algorithm.kl.{side}_clamp", clamp, f"loss_fn.kl_{side}_clamp_value")


def _shaping(draft: RecipeDraft) -> None:
    ours = "algorithm.shaping."
    draft.set(f"{ours}truncated", "mask" if draft.take("ALGO.overlong_filtering") else "train")
    if draft.is_on("ALGO.reward_scaling"):
        for key, side in (("scale_from", "source"), ("scale_to", "target")):
            bounds = [draft.take(f"ALGO.reward_scaling.{side}_{end}", x) for end, x in (("min", 0.0), ("max", 1.0))]
            draft.set(ours + key, bounds, f"ALGO.reward_scaling.{side}_min")
    if draft.is_on("ALGO.reward_shaping"):
        _length_penalty(draft)
    if not draft.take("ALGO.use_dynamic_sampling"):
        draft.leave(table.SWITCHED_OFF, "ALGO.batch_multiplier", "ALGO.dynamic_sampling_max_gen_batches")
        return
    rounds, multiplier = draft.take("ALGO.dynamic_sampling_max_gen_batches", 10), draft.take("ALGO.batch_multiplier", 1)
    settings = {"max_rounds": rounds + 1, "multiplier": multiplier, "shortfall": "stop"}
    draft.set("algorithm.dynamic_sampling", settings, "ALGO.use_dynamic_sampling")
    if draft.values.get("algorithm.advantage", {}).get("baseline") == "leave_one_out":
        draft.differ("ALGO.use_dynamic_sampling", "whole groups are kept, where NeMo RL drops a group's lone outlier")


def _length_penalty(draft: RecipeDraft) -> None:
    theirs, ours = "ALGO.reward_shaping.", "algorithm.shaping."
    rows = {"overlong_buffer_length": "overlong_buffer", "overlong_buffer_penalty": "overlong_penalty"}
    rows["max_response_length"] = "overlong_limit"
    if (factor := draft.take(f"{theirs}stop_properly_penalty_coef")) is not None:
        draft.set(f"{ours}truncated_factor", factor, f"{theirs}stop_properly_penalty_coef")
        draft.set(f"{ours}truncated_negative", "scale")
        draft.leave("in NeMo RL stop_properly_penalty_coef switches them off", *rows, within=theirs)
        return
    buffer, penalty, limit = (draft.config.peek(theirs.replace("ALGO", draft.section) + name) or 0 for name in rows)
    if buffer and penalty and limit - buffer < draft.values.get("rollout.max_new_tokens", limit):
        draft.copy(rows, theirs, ours)
    else:
        draft.leave("no completion is long enough for the penalty", *rows, within=theirs)


def _teacher(draft: RecipeDraft, section: str) -> dict[str, Any]:
    name, peek = draft.take(f"{section}.model_name"), draft.config.peek
    teacher = {"name": name, "precision": draft.take(f"{section}.precision")}
    if draft.take(f"{section}.tokenizer.name", name) != name:
        teacher["tokenizer"] = draft.take(f"{section}.tokenizer.name")
    degrees = ["dtensor_cfg.tensor_parallel_size"]
    degrees += ["megatron_cfg.tensor_model_parallel_size", "megatron_cfg.pipeline_model_parallel_size"]
    teacher["shard"] = any(
        peek(f"{section}.{key.partition('.')[0]}.enabled") and peek(f"{section}.{key}", 1) > 1 for key in degrees
    )
    if peek(f"{section}.hf_config_overrides"):
        draft.refuse(f"{section}.hf_config_overrides", "Pawl reads a model's config as it is")
    unused = "dtensor_cfg", "megatron_cfg", "generation", "draft", "optimizer", "scheduler", "tokenizer"
    draft.leave(table.FROZEN, *unused, within=f"{section}.")
    for key in ("tokenizer.chat_template", "tokenizer.chat_template_kwargs"):
        if peek(f"{section}.{key}") not in (None, "default", peek(f"policy.{key}")):
            draft.differ(f"{section}.{key}", "the teacher reads the student's text")
    return teacher


def _xtoken(draft: RecipeDraft) -> None:
    def method(section: str) -> str:
        is_gold = draft.take(f"{section}.gold_loss", draft.take("loss_fn.gold_loss"))
        is_relaxed = draft.take(f"{section}.xtoken_loss", draft.take("loss_fn.xtoken_loss"))
        return "projected" if not is_gold else "gold_relaxed" if is_relaxed else "gold"

    sections, usual = draft.config.items("teachers"), method("loss_fn")
    paths = [draft.take(f"{section}.projection_matrix_path") for section in sections]
    mode = draft.take("loss_fn.kd_loss_mode", "sum")
    combine = {"averaged_logits": "sum" if any(paths) else "mean_logits", "select_teacher": "best"}.get(mode, mode)
    is_balanced = draft.take("loss_fn.dynamic_loss_scaling", True)
    has_weights = combine != "best" and not draft.values.get("algorithm.weigh_by")
    scale, ce_coef = draft.take("loss_fn.kl_loss_weight", 1.0), draft.take("loss_fn.ce_loss_scale", 0.1)
    if not is_balanced and scale != 1 and (combine != "sum" or not has_weights):
        draft.refuse("loss_fn.kl_loss_weight", "it needs kd_loss_mode sum with fixed weights")
    teachers = []
    for section, path in zip(sections, paths, strict=True):
        teacher, weight = _teacher(draft, section) | {"projection": path}, draft.take(f"{section}.weight", 1.0)
        if has_weights and (len(sections) > 1 or not is_balanced):
            teacher["weight"] = weight * (1 if is_balanced else scale)
        teacher |= {"method": chosen} if (chosen := method(section)) != usual and combine == "sum" else {}
        teachers.append(teacher | ({"chat_template": "none"} if path else {}))
    draft.set("algorithm.teachers", teachers, "teachers")
    draft.set("algorithm.divergence.method", usual)
    draft.set("algorithm.divergence.direction", "reverse" if draft.take("loss_fn.reverse_kl") else "forward")
    is_exact = bool(draft.take("loss_fn.exact_token_match_only")) and usual == "projected"
    rest = {"alignment": "nemo", "exact_chunks_only": is_exact, "combine": combine, "balance": is_balanced}
    for key, value in (rest | {"ce_coef": 1.0 if is_balanced else ce_coef}).items():
        draft.set(f"algorithm.{key}", value)
    if draft.take("distillation.num_prompts_per_step", size := draft.values.get("train.batch_size")) != size:
        draft.refuse("distillation.num_prompts_per_step", f"a step is one update, of train_global_batch_size ({size})")
    draft.leave("nothing is sampled", "num_generations_per_prompt", "max_rollout_turns", within="distillation.")
    unused = "distillation.topk_logits_k", "loss_fn.kl_type", "loss_fn.mixed_kl_weight", "loss_fn.zero_outside_topk"
    draft.leave("X-Token compares whole distributions", *unused)
    draft.differ("loss_fn", "what NeMo RL decides for a microbatch of X-Token is decided for each sample")
