"""Translation of `env.nemo_gym`, and of the penalties and endpoint settings that NeMo RL has only with NeMo Gym."""

from typing import Any

from pawl.pipelines.nemo.draft import RecipeDraft

_GYM = "env.nemo_gym"
_CHAT = "policy.generation.vllm_cfg.http_server_serving_chat_kwargs"
_DAY = 86_400.0
# Keys of Gym's config that Pawl decides itself.
_PLACES = ["port_range_low", "port_range_high", "use_absolute_ip", "default_host", "head_server", "uv_venv_dir"]
_PLACES += ["uv_cache_dir", "skip_venv_if_present"]
# Keys that NeMo RL keeps for itself, and that decide only how it retries and pads.
_HANDLING = ("rollout_max_attempts_to_avoid_lp_nan", "pad_dynamic_image_shapes")
_REFUSED = {
    "num_gpu_nodes": "Pawl gives Gym no GPUs: serve its judges yourself, and make each a vllm_model with its base_url",
    "is_trajectory_collection": "use pawl.mode=collect, which samples the training rows",
    "train_on_all_session_traces": "Pawl trains on the one response of an agent's answer",
}
_TAGS = {"invalid_tool_call_patterns": "call_tags", "thinking_tags": "thinking_tags"}
_ZERO_REWARD = {
    "penalize_duplicated_reasoning": "repeated_reasoning",
    "penalize_empty_final_answer": "empty_answer",
    "penalize_malformed_think_tag": "malformed_thinking",
}


def translate_gym(draft: RecipeDraft) -> None:
    """Make the environment. What NeMo RL does not keep for itself, it hands to Gym, and so does Pawl."""
    for name, reason in _REFUSED.items():
        if draft.take(f"{_GYM}.{name}"):
            draft.refuse(f"{_GYM}.{name}", reason)
    draft.leave("Pawl puts Gym's servers on loopback, and their files in its home", *_PLACES, within=f"{_GYM}.")
    draft.leave("Pawl retries episodes and batches images its own way", *_HANDLING, within=f"{_GYM}.")
    own = {*_REFUSED, *_PLACES, *_HANDLING, *_TAGS, "config_paths", "effort_levels"}
    names = dict.fromkeys(key.split(".")[2] for key in draft.config.leaves() if key.startswith(f"{_GYM}."))
    config = {name: draft.config.take_keeping_variables(f"{_GYM}.{name}") for name in names if name not in own}
    environment = {"type": "nemo_gym", "config_paths": draft.take(f"{_GYM}.config_paths", []), "config": config}
    environment["mask_flagged"] = draft.take("env.should_mask_flagged_samples", True)
    environment["separate_reasoning"] = _parses_reasoning(draft)
    draft.set("environment", environment | {"penalties": _penalties(draft), "low_effort": _low_effort(draft)}, _GYM)
    draft.move("async_rl.rollout_failure.nemo_gym.rollout_timeout_s", "rollout.episodes.timeout", _DAY)
    if words := draft.config.peek(key := f"{_GYM}.policy_model.responses_api_models.vllm_model.extra_body.bad_words"):
        draft.set("rollout.banned_tokens", words, key)


def translate_endpoint(draft: RecipeDraft) -> None:
    """With Gym, every prompt is rendered by the engine's HTTP server, whose template then is the policy's."""
    template = draft.take(f"{_CHAT}.chat_template")
    if template and template != draft.config.peek("policy.tokenizer.chat_template"):
        draft.set("model.chat_template", template, f"{_CHAT}.chat_template")
    if arguments := draft.take(key := f"{_CHAT}.default_chat_template_kwargs"):
        draft.set("model.chat_template_kwargs", draft.values.get("model.chat_template_kwargs", {}) | arguments, key)
    for ours in ("rollout.stop_token_ids", "rollout.stop_strings", "rollout.banned_tokens"):
        if draft.values.pop(ours, None):
            draft.idle.add(draft.sources[ours])
            draft.leave("NeMo RL does not apply them to Gym's calls", draft.sources[ours])


def _parses_reasoning(draft: RecipeDraft) -> bool:
    if draft.config.peek("policy.generation.backend") == "megatron":
        return any("reasoning" in x for x in draft.take("policy.generation.mcore_generation_config.parsers", []))
    return bool(draft.take(f"{_CHAT}.reasoning_parser"))


def _penalties(draft: RecipeDraft) -> dict[str, Any] | None:
    penalties = {x: draft.take(f"ALGO.{x}_advantage") for x in ("invalid_tool_call", "malformed_thinking")}
    for name, advantage in penalties.items():
        if advantage and draft.config.peek(switch := f"grpo.penalize_{name}") is False:
            draft.refuse(switch, f"only some versions of NeMo RL obey it: set grpo.{name}_advantage to null as well")
    penalties["zero_reward"] = [ours for name, ours in _ZERO_REWARD.items() if draft.take(f"reward_penalties.{name}")]
    if draft.take("reward_penalties.penalize_unwanted_tokens"):
        penalties["unwanted_token_ids"] = draft.take(key := "reward_penalties.token_ids.unwanted")
        if not penalties["unwanted_token_ids"]:
            draft.refuse(key, "it is required")
    draft.leave("Pawl finds the reasoning's tags by their text, or they are off", "reward_penalties.token_ids")
    for name, value in penalties.items():
        if value == 0:
            draft.refuse(f"ALGO.{name}_advantage", "in Pawl a penalty is below 0")
    if not (penalties := {name: value for name, value in penalties.items() if value}):
        draft.leave("no penalty is on", *_TAGS, within=f"{_GYM}.")
        return None
    return penalties | {ours: tags for name, ours in _TAGS.items() if (tags := draft.take(f"{_GYM}.{name}"))}


def _low_effort(draft: RecipeDraft) -> dict[str, Any] | None:
    def setting(name: str, default: Any) -> Any:
        return draft.take(f"{_GYM}.effort_levels.low_{name}", default)

    settings = {"marker": setting("string", ""), "bonus": setting("weight", 0.0)}
    settings |= {"tokens": setting("ub", 64_000), "penalty": setting("penalty", 1.0)}
    return settings if settings["marker"] and settings["bonus"] > 0 else None
