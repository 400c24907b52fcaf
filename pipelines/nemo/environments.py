"""Translation of the environment that NeMo RL's datasets name."""

from math import inf
from typing import Any

from pawl.pipelines.nemo import rewards
from pawl.pipelines.nemo.draft import RecipeDraft
from pawl.pipelines.nemo.gym import translate_endpoint, translate_gym

MATHS = ("math", "math_multi_reward")
_VERIFIERS = {"hf_math_verify": "math_verify", "dapo_math_verify": "dapo"}
_SCORER_LAYOUT = ("dtensor_cfg", "resources", "batch_size", "max_grad_norm", "max_model_len", "processor")
_CUSTOM_REWARD_ADVICE = "write it as a function, and add pawl.environment='{type: python, function: FILE:NAME}'"


def translate_environment(draft: RecipeDraft, names: set[str | None]) -> None:
    """`names` are the environments that the datasets name."""
    draft.copy({"ALGO.max_rollout_turns": "rollout.episodes.max_turns"})
    name = "nemo_gym" if draft.take("env.should_use_nemo_gym") else next(iter(names), None) or "math"
    sections = {".".join(key.split(".")[:2]) for key in draft.config.leaves() if key.startswith("env.")}
    draft.leave("no dataset uses that environment", *sections - {f"env.{name}"})
    if name == "nemo_gym":
        translate_endpoint(draft)
    if draft.has_custom_reward:
        draft.leave("pawl.environment takes their place", *sections)
    elif name == "nemo_gym":
        translate_gym(draft)
    elif len(names) > 1:
        draft.refuse("data.train", "it has several environments: set them with pawl.data.train.N.environment")
    elif name in MATHS:
        _maths(draft, f"env.{name}")
    elif name == "reward_model":
        _reward_model(draft)
    elif function := _shipped_reward(draft.config.peek(f"env.{name}.reward_functions") or []):
        draft.take(f"env.{name}.reward_functions")
        draft.set("environment", {"type": "python"} | function, f"env.{name}")
    else:
        draft.refuse(f"env.{name}", f"Pawl does not have this environment: {_CUSTOM_REWARD_ADVICE}")


def reward_weights(listed: list[dict[str, Any]]) -> dict[str, float]:
    """Return the weights of a vision-language recipe's rewards, which NeMo RL scales to a sum of 1."""
    total = sum(reward["weight"] for reward in listed)
    return {reward["name"]: reward["weight"] / total for reward in listed}


def _maths(draft: RecipeDraft, section: str) -> None:
    given = draft.take(key := f"{section}.math_verify_impl", "hf_math_verify")
    if given not in _VERIFIERS:
        draft.refuse(key, f"it must be {' or '.join(_VERIFIERS)}")
    if draft.take(key := f"{section}.verifier_type", "math") != "math":
        draft.refuse(key, f"Pawl does not have this verifier: {_CUSTOM_REWARD_ADVICE}")
    verifier = _VERIFIERS.get(given) if section == "env.math" else "answer_tags"
    workers = draft.take(f"{section}.num_workers", 1)
    draft.set("environment", {"type": "math", "verifier": verifier, "workers": workers}, section)


def _shipped_reward(listed: list[dict[str, Any]]) -> dict[str, Any] | None:
    """Return the function and options that give a vision-language recipe's rewards, if Pawl has them."""
    if listed and all(x.keys() == {"name", "weight"} and x["name"] in rewards.NAMES for x in listed):
        return {"function": f"{rewards.__name__}:tagged_answer"}
    if [reward["name"] for reward in listed] == ["geo3k"]:
        return {"function": f"{rewards.__name__}:boxed_answer", "options": listed[0].get("kwargs") or {}}
    return None


def _reward_model(draft: RecipeDraft) -> None:
    section = "env.reward_model."
    model, precision = draft.take(f"{section}model_name"), draft.take(f"{section}precision")
    draft.set("environment", {"type": "reward_model", "model": model, "precision": precision}, "env.reward_model")
    reason = "the reward model shares the trainer's devices, and reads whole samples"
    draft.leave(reason, *_SCORER_LAYOUT, "reward_model_cfg.enabled", within=section)
    if (draft.config.peek(f"{section}max_model_len") or inf) < draft.values.get("model.max_length", inf):
        draft.differ(f"{section}max_model_len", "the reward model reads whole samples")
    if draft.take(f"{section}tokenizer.name", model) != model:
        draft.refuse(f"{section}tokenizer.name", "in Pawl a reward model has its own tokenizer")
    if draft.take(f"{section}checkpoint_path"):
        draft.refuse(f"{section}checkpoint_path", "export it, and name the folder in model_name")
