"""The tables that map NeMo RL's keys to Pawl's. Other modules here work out the values that depend on several keys.

`unmapped.py` says what becomes of the keys that have no counterpart.
"""

from typing import Any

from pawl.pipelines.nemo import rows

# Two reasons why a key has no effect, which several modules give.
SWITCHED_OFF = "they belong to something that is off"
FROZEN = "a teacher is frozen, and Pawl lays it out its own way"

# Each table maps NeMo RL's key to Pawl's. ALGO stands for the algorithm's section.
COMMON = {
    "ALGO.seed": "seed",
    "policy.model_name": "model.name",
    "policy.precision": "model.precision",
    "policy.max_total_sequence_length": "model.max_length",
    "policy.tokenizer.chat_template_kwargs": "model.chat_template_kwargs",
    "policy.train_global_batch_size": "train.batch_size",
    "data.shuffle": "data.shuffle",
    "cluster.num_nodes": "resources.nodes",
    "cluster.gpus_per_node": "resources.gpus_per_node",
    "checkpointing.save_period": "checkpoint.every",
    "checkpointing.checkpoint_must_save_by": "checkpoint.must_save_by",
    "logger.tensorboard_enabled": "logging.tensorboard",
    "logger.wandb_enabled": "logging.wandb",
}
# These two map keys of `logger` to keys of `logging`. Labels only name a run, and destinations say where its data goes.
TRACKER_LABELS = {
    **{f"wandb.{name}": f"wandb_{name}" for name in ("name", "group", "job_type", "tags", "notes")},
    "mlflow.run_name": "mlflow_run_name",
}
TRACKER_DESTINATIONS = {
    **{f"wandb.{name}": f"wandb_{name}" for name in ("project", "entity", "mode")},
    "mlflow.experiment_name": "experiment",
    "mlflow.tracking_uri": "mlflow_tracking_uri",
    "mlflow.artifact_location": "mlflow_artifact_location",
}
SAMPLING = {
    "ALGO.num_prompts_per_step": "rollout.prompts_per_step",
    "ALGO.num_generations_per_prompt": "rollout.samples_per_prompt",
    "policy.generation.max_new_tokens": "rollout.max_new_tokens",
    "policy.generation.temperature": "rollout.temperature",
    "policy.generation.top_p": "rollout.top_p",
    "policy.generation.stop_token_ids": "rollout.stop_token_ids",
    "policy.generation.stop_strings": "rollout.stop_strings",
    "policy.generation.bad_words": "rollout.banned_tokens",
    "policy.generation.colocated.enabled": "resources.colocate",
}
POLICY_GRADIENT = {
    "ALGO.seq_logprob_error_threshold": "algorithm.shaping.max_prob_error",
    "loss_fn.ratio_clip_min": "algorithm.loss.clip_low",
    "loss_fn.ratio_clip_max": "algorithm.loss.clip_high",
    "loss_fn.ratio_clip_c": "algorithm.loss.dual_clip",
    "loss_fn.positive_example_nll_weight": "algorithm.loss.positive_nll_coef",
    "loss_fn.truncated_importance_sampling_ratio": "algorithm.loss.correction.high",
    "loss_fn.truncated_importance_sampling_ratio_min": "algorithm.loss.correction.low",
    "loss_fn.use_on_policy_kl_approximation": "algorithm.kl.sampler_weighted",
}
BY_ALGORITHM: dict[str, dict[str, str]] = {
    "grpo": SAMPLING | POLICY_GRADIENT,
    "ppo": SAMPLING
    | POLICY_GRADIENT
    | {
        "ppo.ppo_epochs": "train.passes",
        "ppo.policy_training_start_step": "algorithm.critic.warmup_steps",
        "ppo.adv_estimator.gae_gamma": "algorithm.advantage.gamma",
        "ppo.adv_estimator.normalize_advantages": "algorithm.advantage.whiten",
        "value.model_name": "algorithm.critic.model",
        "value_loss_fn.scale": "algorithm.critic.loss_coef",
    },
    "sft": {},
    "dpo": {
        "dpo.reference_policy_kl_penalty": "algorithm.beta",
        "dpo.preference_average_log_probs": "algorithm.length_normalised",
        "dpo.preference_loss_weight": "algorithm.preference_coef",
        "dpo.sft_loss_weight": "algorithm.sft_coef",
        "dpo.sft_average_log_probs": "algorithm.sft_length_normalised",
    },
    "rm": {},
    "distillation": SAMPLING
    | {
        "distillation.topk_logits_k": "algorithm.divergence.top_k",
        "loss_fn.kl_type": "algorithm.divergence.direction",
        "loss_fn.mixed_kl_weight": "algorithm.divergence.forward_weight",
    },
    "xtoken": {
        "loss_fn.temperature": "algorithm.divergence.temperature",
        "loss_fn.vocab_topk": "algorithm.divergence.vocab_top_k",
        "loss_fn.uncommon_topk": "algorithm.divergence.uncommon_top_k",
        "loss_fn.sum_weights_metric": "algorithm.weigh_by",
        "loss_fn.alpha": "algorithm.sharpness",
        "loss_fn.normalize_teacher_by_vocab": "algorithm.scale_by_vocabulary",
    },
}
# NeMo RL's defaults for mapped keys, where they differ from Pawl's.
DEFAULTS = {
    "ALGO.seed": 42,
    "policy.precision": "bfloat16",
    "ppo.ppo_epochs": 4,
    "dpo.reference_policy_kl_penalty": 0.05,
    "alpha": 32,
}
# These two map keys of `policy.dtensor_cfg` and `policy.megatron_cfg` to keys of `train`.
DTENSOR = {
    "tensor_parallel_size": "backend.tensor_parallel",
    "context_parallel_size": "backend.context_parallel",
    "expert_parallel_size": "backend.expert_parallel",
    "sequence_parallel": "backend.sequence_parallel",
    "dp_replicate_size": "backend.replicas",
    "cpu_offload": "backend.cpu_offload",
    "activation_checkpointing": "activation_checkpointing",
}
MEGATRON = {
    "tensor_model_parallel_size": "backend.tensor_parallel",
    "context_parallel_size": "backend.context_parallel",
    "expert_model_parallel_size": "backend.expert_parallel",
    "expert_tensor_parallel_size": "backend.expert_tensor_parallel",
    "pipeline_model_parallel_size": "backend.pipeline_parallel",
    "num_layers_in_first_pipeline_stage": "backend.first_stage_layers",
    "num_layers_in_last_pipeline_stage": "backend.last_stage_layers",
    "sequence_parallel": "backend.sequence_parallel",
    "distributed_data_parallel_config.overlap_grad_reduce": "backend.overlap",
    "activation_checkpointing": "activation_checkpointing",
}
# These two map keys of `policy.generation` to keys of `rollout.engine`.
ENGINES = {
    "vllm": {
        "vllm_cfg.tensor_parallel_size": "tensor_parallel",
        "vllm_cfg.gpu_memory_utilization": "options.gpu_memory_utilization",
        "vllm_cfg.enforce_eager": "options.enforce_eager",
        "vllm_kwargs.max_num_seqs": "max_sequences",
        "vllm_kwargs.mamba_ssm_cache_dtype": "options.mamba_ssm_cache_dtype",
    },
    "sglang": {
        "sglang_cfg.tp_size": "tensor_parallel",
        "sglang_cfg.mem_fraction_static": "options.mem_fraction_static",
        "sglang_cfg.max_running_requests": "max_sequences",
    },
    "megatron": {},
}
FP8_SAMPLING = {
    "vllm_cfg.num_first_layers_in_bf16": "fp8.first_layers",
    "vllm_cfg.num_last_layers_in_bf16": "fp8.last_layers",
    "vllm_cfg.quantization_ignored_layer_kws": "fp8.exclude_modules",
}
# Each of these keys of `policy.generation` must agree with a key of `policy`.
ENGINE_COPIES = {
    "vllm": {"vllm_cfg.precision": "precision"},
    "sglang": {"sglang_cfg.dtype": "precision", "sglang_cfg.model_path": "model_name"},
    "megatron": {},
}
ENGINE_SECTIONS = {
    "vllm": ("vllm_cfg", "vllm_kwargs"),
    "sglang": ("sglang_cfg", "sglang_kwargs"),
    "megatron": ("mcore_generation_config",),
    "trtllm": ("trtllm_cfg", "trtllm_kwargs"),
    "dynamo": ("dynamo_cfg",),
}
ENGINE_LENGTHS = {
    "vllm": ("vllm_cfg.max_model_len", "vllm_kwargs.max_model_len"),
    "sglang": ("sglang_cfg.context_length",),
    "megatron": ("mcore_generation_config.max_model_len",),
}
MEGATRON_LAYERS = {
    "linear_qkv": ["q_proj", "k_proj", "v_proj"],
    "linear_proj": ["o_proj"],
    "linear_fc1": ["gate_proj", "up_proj"],
    "linear_fc2": ["down_proj"],
}
METRICS = {"val_loss": "loss", "validation-default_loss": "loss", "total_reward/mean": "accuracy"}

_ROWS = rows.__name__
_PICTURES = f"{_ROWS}:picture_problems"
_PROBLEM = {"split": "train", "prompt_key": "problem", "answer_key": "answer"}
# NeMo RL's built-in datasets, by their names in lower case, as Pawl data sources.
DATASETS: dict[str, dict[str, Any]] = {
    "openmathinstruct-2": _PROBLEM
    | {"name": "nvidia/OpenMathInstruct-2", "split": "train_1M", "answer_key": "expected_answer"},
    "deepscaler": _PROBLEM | {"name": "agentica-org/DeepScaleR-Preview-Dataset"},
    "aime2024": _PROBLEM | {"name": "HuggingFaceH4/aime_2024"},
    "dapomath17k": {"name": "BytedTsinghua-SIA/DAPO-Math-17k", "split": "train"},
    "dapomathaime2024": {"name": "BytedTsinghua-SIA/AIME-2024", "split": "train"},
    "gsm8k": {"name": "openai/gsm8k", "subset": "main", "split": "train"},
    "squad": {"name": "rajpurkar/squad", "split": "train", "transform": f"{_ROWS}:squad"},
    "helpsteer3": {
        "name": "nvidia/HelpSteer3",
        "subset": "preference",
        "split": "train",
        "transform": f"{_ROWS}:helpsteer3",
    },
    "tulu3_sft_mixture": {"name": "allenai/tulu-3-sft-mixture", "split": "train"},
    "tulu3preference": {"name": "allenai/llama-3.1-tulu-3-8b-preference-mixture", "split": "train"},
    "clevr-cogent": {"name": "MMInstruction/Clevr_CoGenT_TrainA_70K_Complex", "split": "train", "transform": _PICTURES},
    "geometry3k": {"name": "hiyouga/geometry3k", "split": "train", "transform": _PICTURES},
    "mmpr-tiny": {"name": rows.MMPR_TINY, "subset": "mmpr_tiny.parquet", "transform": f"{_ROWS}:mmpr_tiny"},
    "nemotron-cascade-2-sft-math": {"name": "nvidia/Nemotron-Cascade-2-SFT-Data", "subset": "math", "split": "train"},
    # These take their rows from `data_path` or `data_files`.
    "responsedataset": {"transform": f"{_ROWS}:responses"},
    "openai_format": {},
    "preferencedataset": {},
    "binarypreferencedataset": {},
    "nemogymdataset": {},
    "arrow_text": {"transform": f"{_ROWS}:running_text"},
}
CLEVR_SPLITS = {"valA": "MMInstruction/Clevr_CoGenT_ValA", "valB": "MMInstruction/Clevr_CoGenT_ValB"}
WITH_IMAGES = ("clevr-cogent", "geometry3k", "mmpr-tiny")
# The part of a vision-language model that a key with each ending freezes.
FROZEN_PARTS = {
    "freeze_vision_tower": "tower",
    "freeze_vision_model": "tower",
    "freeze_vision_projection": "connector",
    "freeze_language_model": "language",
}
SPLITTABLE = (
    "openmathinstruct-2",
    "tulu3_sft_mixture",
    "responsedataset",
    "arrow_text",
    "mmpr-tiny",
    "nemotron-cascade-2-sft-math",
)
COLUMNS = {
    "input_key": "prompt_key",
    "chat_key": "prompt_key",
    "prompt_key": "prompt_key",
    "output_key": "answer_key",
    "chosen_key": "chosen_key",
    "rejected_key": "rejected_key",
}
PROCESSORS = (
    None,
    "math_hf_data_processor",
    "sft_processor",
    "nemo_gym_data_processor",
    "kd_data_processor",
    "vlm_hf_data_processor",
)
