"""What becomes of each of NeMo RL's keys. The other modules here work out the values that take more than one key.

In patterns `*` stands for any text. A key that nothing here covers is refused.
"""

from typing import Any

# Reasons for having no effect that depend on other keys too.
SWITCHED_OFF = "they belong to something that is off"
FROZEN = "a teacher is frozen, and Pawl lays it out its own way"

# NeMo RL's key, with ALGO for the algorithm's section, and Pawl's.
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
SAMPLING = {
    "ALGO.num_prompts_per_step": "rollout.prompts_per_step",
    "ALGO.num_generations_per_prompt": "rollout.samples_per_prompt",
    "policy.generation.max_new_tokens": "rollout.max_new_tokens",
    "policy.generation.temperature": "rollout.temperature",
    "policy.generation.top_p": "rollout.top_p",
    "policy.generation.stop_token_ids": "rollout.stop_token_ids",
    "policy.generation.stop_strings": "rollout.stop_strings",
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
# Of those, the ones whose default in NeMo RL is not Pawl's.
DEFAULTS = {
    "ALGO.seed": 42,
    "policy.precision": "bfloat16",
    "ppo.ppo_epochs": 4,
    "dpo.reference_policy_kl_penalty": 0.05,
    "alpha": 32,
}
# Within `policy.dtensor_cfg` or `policy.megatron_cfg`, and within `train`.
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
# Within `policy.generation`, and within `rollout.engine`.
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
# Within `policy.generation`, what must agree with one of the policy's own keys.
ENGINE_COPIES = {
    "vllm": {"vllm_cfg.precision": "precision"},
    "sglang": {"sglang_cfg.dtype": "precision", "sglang_cfg.model_path": "model_name"},
    "megatron": {},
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

_ROWS = "pawl.pipelines.nemo.rows"
_PICTURES = f"{_ROWS}:picture_problems"
_PROBLEM = {"split": "train", "prompt_key": "problem", "answer_key": "answer"}
# The built-in datasets, in lower case, as Pawl's sources.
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
    # These take their rows from `data_path` or `data_files`.
    "responsedataset": {"transform": f"{_ROWS}:responses"},
    "openai_format": {},
    "preferencedataset": {},
    "binarypreferencedataset": {},
    "nemogymdataset": {},
    "arrow_text": {"transform": f"{_ROWS}:running_text"},
}
CLEVR_SPLITS = {"valA": "MMInstruction/Clevr_CoGenT_ValA", "valB": "MMInstruction/Clevr_CoGenT_ValB"}
WITH_IMAGES = ("clevr-cogent", "geometry3k")
# The ends of keys, and the part of a vision-language model that each freezes.
FROZEN_PARTS = {
    "freeze_vision_tower": "tower",
    "freeze_vision_model": "tower",
    "freeze_vision_projection": "connector",
    "freeze_language_model": "language",
}
SPLITTABLE = ("openmathinstruct-2", "tulu3_sft_mixture", "responsedataset", "arrow_text")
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

_OFF = (None, False, 0)
# By reason: the keys that change the result in a way that Pawl does not have, and the values at which they do not.
REFUSED: dict[str, dict[str, tuple[Any, ...]]] = {
    "Pawl has no quantisation-aware training": {"*.quant_cfg": _OFF},
    "Pawl does not train from quantised checkpoints": {"*.dequantize_base_checkpoint": _OFF},
    "Pawl's FP8 weights are scaled by blocks of 128 x 128": {"policy.generation.vllm_cfg.is_mx": _OFF},
    "Pawl does not calibrate a quantised KV cache": {"policy.generation.vllm_cfg.kv_cache_dtype": (None, "auto")},
    "Pawl has no RADIO vision tower": {"*.radio_force_cpe_eval_mode": _OFF},
    "Pawl does not train a drafter": {"policy.draft.enabled": _OFF},
    "Pawl does not train multi-token prediction": {"policy.megatron_cfg.mtp_loss_scaling_factor": _OFF},
    "Pawl's trainer routes tokens itself": {"policy.router_replay.enabled": _OFF},
    "Pawl samples from the policy's own distribution": {"policy.generation.bad_words": (None, [])},
    "Pawl has no audio or video": {"policy.tokenizer.video.*": _OFF, "*.limit_mm_per_prompt.audio": _OFF},
    "Pawl reads a model's config as it is: edit it in a copy of the model": {
        "*.hf_config_overrides.*": (),
        "*.model_overrides.*": (),
    },
    "Pawl has no penalties of this kind: put them in the reward": {
        "reward_penalties.penalize_*": _OFF,
        "grpo.penalize_*": _OFF,
        "grpo.invalid_tool_call_*": _OFF,
        "grpo.malformed_thinking_advantage": _OFF,
    },
    "use grpo.use_dynamic_sampling": {"grpo.zero_variance_prompt_filtering": _OFF},
    "Pawl does not stop at a validation figure": {"*.stop_at_validation_*": _OFF},
    "Pawl mixes datasets by weight, with no loader of your own": {
        "data.use_multiple_dataloader": _OFF,
    },
    "Pawl's adapters have no dropout, and begin at zero": {"*.dropout": _OFF, "*.lora_B_init_method": ("zero",)},
    "Pawl averages the loss over all the tokens of an update": {
        "*.megatron_cfg.do_not_average_loss": _OFF,
        "*.megatron_cfg.cp_normalize": _OFF,
        "*.megatron_cfg.scale_loss_by_dp_cp_size": _OFF,
    },
    "Pawl computes in float32 or bfloat16": {"*.optimizer.fp16": _OFF},
    "Pawl's reward models are Bradley-Terry models": {
        "*.reward_model_type": ("bradley_terry",),
        "policy.reward_model_cfg.enabled": (True,),
    },
    "Pawl makes a row's messages from its own columns": {"data.add_system_prompt": _OFF},
    "it changes what the engine samples from, and Pawl's engines hold the trainer's model as it is": {
        **{
            f"policy.generation.{section}.{name}": (None, "auto")
            for section in ("vllm_kwargs", "sglang_cfg")
            for name in (
                *("quantization*", "kv_cache_dtype", "hf_overrides*", "json_model_override_args", "rope*", "revision"),
                *(
                    "*generation_config*",
                    "logits_processors",
                    "*lora*",
                    "preferred_sampling_params*",
                    "model",
                    "tokenizer",
                ),
            )
        },
        "policy.generation.vllm_kwargs.dtype": (None, "auto"),
        "policy.generation.vllm_cfg.logprobs_mode": (None, "processed_logprobs", "raw_logprobs"),
    },
    "use policy.megatron_cfg.fp8_cfg or pawl.train.backend.fp8": {"*.automodel_kwargs.*fp8*": _OFF},
    "the routing would be faked": {"*.fake_balanced_gate": _OFF},
}
# The same, for what only a mixture of experts has. They are checked once the model is known.
REFUSED_WITH_EXPERTS: dict[str, dict[str, tuple[Any, ...]]] = {
    "Pawl does not balance the experts' load": {
        "*.megatron_cfg.moe_router_bias_update_rate": _OFF,
        "*.megatron_cfg.moe_aux_loss_coeff": _OFF,
        "*.megatron_cfg.moe_router_load_balancing_type": (None, "none"),
        "*.router_aux_loss_coef": _OFF,
    }
}
# By reason: the keys that have no effect on the result, apart from rounding.
NO_EFFECT = {
    "they only say where and what to log": (
        "logger.* *.debug_payload_metrics *.should_log_* *.moe_per_layer_logging *.track_moe_metrics"
    ),
    "Pawl keeps checkpoints in its run directory, always and in its own format": (
        "checkpointing.checkpoint_dir checkpointing.enabled checkpointing.model_save_format "
        "checkpointing.save_consolidated checkpointing.save_optimizer *.megatron_cfg.checkpoint.* "
        "*.force_reconvert_from_hf *.converter_type *.override_opt_param_scheduler"
    ),
    "Pawl also validates at the start and the end, in batches of its own": (
        "*.val_at_start *.val_at_end *.val_start_at *.val_batch_size *.val_micro_batch_size "
        "grpo.num_val_generations_per_prompt"
    ),
    "Pawl packs microbatches its own way": (
        "*.sequence_packing.* *.dynamic_batching.* *.train_micro_batch_size *.logprob_batch_size "
        "*.logprob_chunk_size *.generation_batch_size *.make_sequence_length_divisible_by "
        "*.calculate_per_token_loss"
    ),
    "Pawl moves data and weights its own way": (
        "data_plane data_plane.* data.num_workers *.refit_cfg.* *.refit_transport *port_range_* "
        "cluster.segment_size *.deduplicate_* *.calculate_advantages_on_gpu *.use_async_rollouts "
        "*.skip_reference_policy_logprobs_calculation *.real_quant_export_cpu_offload *.use_fastokens "
        "env.*.num_workers *.non_colocated_teachers.* policy.is_vlm"
    ),
    "Pawl handles failures and queues its own way": (
        "async_rl.diagnostics async_rl.generation_* async_rl.max_* async_rl.min_groups_* "
        "async_rl.rollout_failure.* async_rl.stall_watchdog.* *.max_generation_failures "
        "*.drop_incomplete_targets_on_restore *.warmup_generation_lead_steps"
    ),
    "set variables in the job's own environment": ("*.env_vars *.env_vars.*"),
    "they choose kernels, or trade memory for time": (
        "*._v2 *.automodel_kwargs.backend.* *.attn_implementation *.automodel_kwargs.force_hf *.use_liger_kernel "
        "*.use_sdpa_patching *.clear_cache_every_n_steps *.custom_parallel_plan *.moe_parallelizer.* *.use_triton "
        "*.a2a_experimental *.lora_dtype *.dropout_position *.offload_optimizer_for_logprob "
        "*.activation_checkpointing_enabled *_fusion *.megatron_cfg.*fused* *.attention_backend "
        "*.clear_memory_caches_before_refit *.cuda_graph_* *.defer_fp32_logits "
        "*.distributed_data_parallel_config.* *.empty_unused_memory_level *.fine_grained_activation_offloading "
        "*.offload_modules *.recompute_granularity *.recompute_modules *.moe_enable_deepep *.moe_flex_* "
        "*.moe_grouped_gemm *.moe_hybridep_* *.moe_router_dtype *.moe_shared_expert_overlap "
        "*.moe_token_dispatcher_type *.pipeline_dtype *.use_gloo_process_groups *.optimizer.*offload* "
        "*.optimizer.overlap_* *.use_distributed_optimizer *.kwargs.foreach *.kwargs.fused *.fp8_param"
    ),
    "Pawl keeps master weights and Adam's state in float32": (
        "*.optimizer.bf16 *.optimizer.params_dtype *.use_precision_aware_optimizer *.kwargs.exp_avg_*dtype "
        "*.kwargs.master_weights *.kwargs.store_param_remainders"
    ),
    FROZEN: (
        "teacher*.dtensor_cfg.* teacher*.megatron_cfg.* teacher*.optimizer* teacher*.scheduler* teacher*.generation.* "
        "teacher*.tokenizer.* teacher*.train_global_batch_size teacher*.max_grad_norm "
        "teacher*.max_total_sequence_length"
    ),
    "Pawl loads no audio tower": ("*.freeze_audio_tower *.freeze_sound_*"),
    "the model's own config decides this": ("*.moe_router_enable_expert_bias"),
    "they tune the engine, which samples from the same distribution": (
        "policy.generation.*_cfg.* policy.generation.*_kwargs.* policy.generation.mcore_generation_config.*"
    ),
    SWITCHED_OFF: (
        "policy.draft.* policy.quant_* policy.disable_modelopt_layer_spec *.megatron_cfg.mtp_* *.sgd_momentum "
        "reward_penalties.token_ids data.num_prompts_per_dataloader data.custom_dataloader on_policy_distillation "
        "teacher"
    ),
}
