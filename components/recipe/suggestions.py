"""Suggestions for a user who has written an unknown recipe key."""

import difflib

from pawl.components.recipe.keys import walk

_PER_ITEM = ("data.train.", "data.validation.", "algorithm.teachers.")  # Most of these keys repeat more usual ones.
# The names that TRL, peft, transformers and verl use. By spelling alone, several would lead to a valid but wrong key.
_OTHER_TOOLS = {
    "train.optimizer.lr": "learning_rate",
    "train.optimizer.name": "optim",
    "train.optimizer.eps": "adam_epsilon",
    "train.optimizer.betas": "adam_beta1 adam_beta2",
    "train.schedule.decay": "lr_scheduler_type lr_scheduler",
    "train.schedule.warmup": "warmup_steps warmup_ratio lr_warmup_steps",
    "train.steps": "max_steps total_training_steps",
    "train.epochs": "num_train_epochs num_epochs total_epochs",
    "train.batch_size": "per_device_train_batch_size gradient_accumulation_steps ppo_mini_batch_size",
    "train.passes": "num_iterations ppo_epochs",
    "train.activation_checkpointing": "gradient_checkpointing enable_gradient_checkpointing",
    "train.max_grad_norm": "grad_clip",
    "rollout.samples_per_prompt": "num_generations n num_generations_per_prompt",
    "rollout.max_new_tokens": "max_completion_length max_response_length response_length",
    "rollout.engine.type": "use_vllm",
    "algorithm.kl_coef": "kl_loss_coef",
    "algorithm.loss.clip_low": "epsilon clip_ratio clip_ratio_low",
    "algorithm.loss.clip_high": "epsilon_high clip_ratio_high",
    "algorithm.loss.average": "loss_type loss_agg_mode",
    "algorithm.advantage.scale": "scale_rewards",
    "algorithm.shaping.truncated": "mask_truncated_completions",
    "environment.function": "reward_funcs",
    "model.name": "model_name_or_path",
    "model.precision": "bf16 dtype torch_dtype",
    "model.max_length": "max_seq_length",
    "model.lora": "peft_config use_peft",
    "model.lora.rank": "r lora_r lora_rank",
    "model.lora.alpha": "lora_alpha",
    "model.lora.dropout": "lora_dropout",
    "model.lora.base": "load_in_4bit bnb_4bit_quant_type",
    "model.lora.train_embeddings": "modules_to_save",
    "model.lora.adapter": "lora_adapter_path",
    "checkpoint.every": "save_steps save_freq",
    "checkpoint.keep": "save_total_limit",
    "validation.every": "eval_steps test_freq",
}
_KEY_OF_NAME = {name: key for key, names in _OTHER_TOOLS.items() for name in names.split()}
_ADVICE = {
    "beta": "the weight of the KL penalty is algorithm.kl_coef, and algorithm.beta belongs to algorithm.type dpo",
    "dropout": "only adapters have dropout, which is model.lora.dropout",
    "output_dir": "name the directory with --run-dir",
    "resume_from_checkpoint": "the same command continues a run",
}


def suggestion(name: str, prefix: str, siblings: list[str]) -> str:
    """Return advice on the unknown key `name` in the section `prefix`, which has the keys `siblings`."""
    if name in _ADVICE:
        return _ADVICE[name]
    keys = list(dict(walk()))
    if ".".join(part for part in (prefix + name).split(".") if not part.isdecimal()) in keys and not name.isdecimal():
        return f"it belongs to another {prefix}type"
    elsewhere = [dotted for dotted in keys if dotted.rpartition(".")[2] == name]
    if name in _KEY_OF_NAME and not any(dotted.startswith(prefix) for dotted in elsewhere):
        return f"did you mean {_KEY_OF_NAME[name]}?"
    nearest = [prefix + match for match in difflib.get_close_matches(name, siblings, n=1)]
    elsewhere = [dotted for dotted in elsewhere if dotted.startswith(prefix)] or elsewhere
    elsewhere = [dotted for dotted in elsewhere if not dotted.startswith(_PER_ITEM)] or elsewhere
    matches = elsewhere or nearest or difflib.get_close_matches(prefix + name, keys, n=1, cutoff=0.7)
    return f"did you mean {' or '.join(matches)}?" if matches else f"expected one of {', '.join(siblings)}"
