"""What becomes of each setting of TRL's configs and trainers, and of peft's `LoraConfig`, in a Pawl recipe."""

from typing import NamedTuple


class Counterpart(NamedTuple):
    """The Pawl key for some of TRL's names, which are separated by spaces."""

    names: str
    key: str
    note: str = ""  # How the units or the meaning differ. A note that names the key is the whole answer.
    types: str = ""  # The values of `algorithm.type` that this is for. Unset: all that have the key.


_BATCH = "per_device_train_batch_size gradient_accumulation_steps"
_PRODUCT = "per_device_train_batch_size x gradient_accumulation_steps x devices"
_MEMORY = "Only train.microbatch_tokens sets the memory"

# For the algorithms that sample. Where a name has several rows, the first that suits the algorithm holds.
SAMPLING = [
    Counterpart(
        _BATCH,
        "train.batch_size",
        f"It counts an update's completions on all devices: {_PRODUCT}. Unset, it is the whole rollout of "
        f"rollout.prompts_per_step x rollout.samples_per_prompt. {_MEMORY}",
    ),
    Counterpart("generation_batch_size", "rollout.prompts_per_step", "It counts prompts, so divide by num_generations"),
    Counterpart(
        "steps_per_generation",
        "rollout.prompts_per_step",
        "It counts a rollout's prompts, and train.batch_size splits their completions into updates",
    ),
    Counterpart("max_steps", "train.steps", "It counts rollouts, each of which may give several updates"),
    Counterpart("num_generations", "rollout.samples_per_prompt"),
    Counterpart("num_generations_eval", "validation.samples_per_prompt", "Above 1 it needs a validation.temperature"),
    Counterpart("max_completion_length", "rollout.max_new_tokens"),
    Counterpart("max_prompt_length", "data.max_prompt_length", "A longer prompt is dropped, not cut"),
    Counterpart("temperature", "rollout.temperature"),
    Counterpart("top_p", "rollout.top_p"),
    Counterpart("top_k", "rollout.top_k", "Write null for TRL's 0"),
    Counterpart("generation_kwargs", "rollout", "Each option that Pawl has is a key of that section"),
    Counterpart("eos_token", "rollout.stop_token_ids", "It takes ids, besides the model's own"),
    Counterpart("num_iterations", "train.passes"),
    Counterpart("max_tool_calling_iterations", "rollout.episodes.max_turns", "It counts the final reply too"),
    Counterpart("tools", "environment.tools"),
    Counterpart("environment_factory", "environment.episode", "It names a class, with environment.type episode"),
    Counterpart("rollout_func", "environment.function", "It names an agent, with environment.type agent"),
    Counterpart("reward_funcs", "environment.rewards", "It is a list of {name, function, weight, options}"),
    Counterpart("reward_weights", "environment.rewards", "Each item of that list has its own weight"),
    Counterpart("reward_model_name_or_path", "environment.model", "It needs environment.type reward_model"),
    Counterpart("use_vllm", "rollout.engine.type", "Set it to vllm"),
    Counterpart("vllm_mode", "resources.colocate", "Write true for colocate. With false, Pawl starts the servers"),
    Counterpart("vllm_tensor_parallel_size", "rollout.engine.tensor_parallel"),
    Counterpart("vllm_server_timeout", "rollout.engine.timeout", "It counts seconds without progress"),
    Counterpart("vllm_max_model_length", "model.max_length"),
    Counterpart("vllm_gpu_memory_utilization", "rollout.engine.options", "Write {gpu_memory_utilization: FRACTION}"),
    Counterpart(
        "vllm_importance_sampling_correction vllm_importance_sampling_mode",
        "algorithm.loss.correction.type",
        "TRL's token_truncate is tis, and token_mask is icepop. The nearest to sequence_mask is seq-mask-tis, which "
        "bounds a geometric mean and not a product",
    ),
    Counterpart("vllm_importance_sampling_clip_max vllm_importance_sampling_cap", "algorithm.loss.correction.high"),
    Counterpart("vllm_importance_sampling_clip_min", "algorithm.loss.correction.low"),
    Counterpart("beta", "algorithm.kl_coef", "the weight of the KL penalty is algorithm.kl_coef"),
    Counterpart("use_bias_correction_kl", "algorithm.kl", "In the loss, the KL's gradient is always the unbiased one"),
    Counterpart("epsilon", "algorithm.loss.clip_low", "Set algorithm.loss.clip_high too, which does not follow it"),
    Counterpart("epsilon_high", "algorithm.loss.clip_high", "The bound is 1 plus this, so subtract 1", "cispo"),
    Counterpart("epsilon_high", "algorithm.loss.clip_high"),
    Counterpart("delta", "algorithm.loss.dual_clip"),
    Counterpart("entropy_coef", "algorithm.loss.entropy_coef"),
    Counterpart("importance_sampling_level", "algorithm.loss.ratio", "For sequence, choose algorithm.type gspo"),
    Counterpart(
        "loss_type",
        "algorithm.loss.average",
        "TRL's dapo and bnpo are token, grpo is sequence, and dr_grpo is fixed. For cispo, choose that "
        "algorithm.type. Any other needs your own algorithm.loss.function",
    ),
    Counterpart(
        "scale_rewards",
        "algorithm.advantage.scale",
        "TRL's group is group_std. The nearest to batch is none with algorithm.advantage.whiten",
    ),
    Counterpart("normalize_advantages", "algorithm.advantage.whiten"),
    Counterpart(
        "multi_objective_aggregation", "algorithm.advantage.per_component", "Write true for normalize_then_sum"
    ),
    Counterpart("reward_clip_range", "algorithm.shaping.scale_from", "Give algorithm.shaping.scale_to the same range"),
    Counterpart("mask_truncated_completions", "algorithm.shaping.truncated", "Set it to mask"),
    Counterpart(
        "log_completions num_completions_to_print",
        "logging.sample_rollouts",
        "It counts the rollouts in the trackers' table. All of them are always written to the run's rollouts folder",
    ),
]

OFFLINE = [
    Counterpart(_BATCH, "train.batch_size", f"It counts an update's rows on all devices: {_PRODUCT}. {_MEMORY}"),
    Counterpart("max_steps", "train.steps"),
    Counterpart("max_prompt_length max_completion_length", "model.max_length", "It limits prompt and answer together"),
    Counterpart("truncation_mode", "data.overlong", "Its value truncate is TRL's keep_start, and there is no keep_end"),
    Counterpart("dataset_text_field", "data.train.transform", "Give a function that renames the column to text"),
    Counterpart("beta", "algorithm.beta"),
    Counterpart("desirable_weight", "algorithm.desirable_weight"),
    Counterpart("undesirable_weight", "algorithm.undesirable_weight"),
    Counterpart("simpo_gamma", "algorithm.gamma"),
    Counterpart("cpo_alpha", "algorithm.sft_coef", "Its default is 0, where TRL's is 1", "simpo"),
    Counterpart("alpha", "algorithm.alpha"),
    Counterpart("label_smoothing", "algorithm.label_smoothing"),
    Counterpart("label_smoothing", "algorithm.loss.function", "No key smooths labels, but your own loss can", "dpo"),
    Counterpart(
        "loss_weights rpo_alpha",
        "algorithm.sft_coef",
        "It weights the chosen answer's likelihood, and algorithm.preference_coef the preference loss",
        "dpo",
    ),
    Counterpart(
        "center_rewards_coefficient",
        "algorithm.loss.function",
        "No key centres the scores, but your own loss can",
        "reward_model",
    ),
    Counterpart("loss_type", "algorithm.reference_point", "TRL's kto is kl, and apo_zero_unpaired is zero"),
    Counterpart("loss_type", "algorithm.loss.function", "Unset, it is TRL's nll. Any other needs your own", "sft"),
    Counterpart("loss_type", "algorithm.loss.function", "Unset, it is TRL's sigmoid. Any other needs your own", "dpo"),
    Counterpart(
        "loss_type",
        "algorithm.type",
        "algorithm.type simpo is TRL's simpo, and alphapo too with algorithm.alpha. Pawl has no other CPO loss",
        "simpo",
    ),
    Counterpart(
        "completion_only_loss assistant_only_loss",
        "algorithm.turns",
        "Only the assistant's turns are ever trained, and this chooses all of them or the last",
    ),
]

ANY = [
    Counterpart("model_name_or_path base_model_name_or_path", "model.name"),
    Counterpart("model_revision revision", "model.revision"),
    Counterpart("trust_remote_code", "model.trust_remote_code"),
    Counterpart("processing_class", "model.tokenizer", "It takes a Hub id or a folder"),
    Counterpart("model_init_kwargs", "model", "See model.precision, model.revision and model.config_overrides"),
    Counterpart("dtype torch_dtype bf16", "model.precision", "It is bfloat16 or float32. Master weights stay float32"),
    Counterpart("fp16", "model.precision", "It is bfloat16 or float32, and there is no float16"),
    Counterpart("max_length max_seq_length", "model.max_length", "A longer row is dropped, not cut: see data.overlong"),
    Counterpart("chat_template_path", "model.chat_template", "It takes a Jinja template or its file"),
    Counterpart("chat_template_kwargs", "model.chat_template_kwargs"),
    Counterpart("router_aux_loss_coef", "model.load_balancing_coef", "It is per sample, and summed over the routers"),
    Counterpart("peft_config use_peft", "model.lora", "It is a section, and {} switches it on"),
    Counterpart("r lora_r", "model.lora.rank"),
    Counterpart("lora_alpha", "model.lora.alpha"),
    Counterpart("lora_dropout", "model.lora.dropout"),
    Counterpart("target_modules lora_target_modules", "model.lora.target_modules"),
    Counterpart("target_parameters lora_target_parameters", "model.lora.target_modules", "It names layers"),
    Counterpart("exclude_modules", "model.lora.exclude_modules"),
    Counterpart(
        "modules_to_save lora_modules_to_save",
        "model.lora.train_embeddings",
        "It is true or false, and no other layer can be trained in full",
    ),
    Counterpart("trainable_token_indices", "model.lora.new_tokens", "It takes new tokens as text, not ids"),
    Counterpart("init_lora_weights", "model.lora.init", "Its default is peft's, and xavier is the only other"),
    Counterpart("use_rslora", "model.lora.alpha", "For rsLoRA's scaling, multiply it by the square root of the rank"),
    Counterpart(
        "load_in_4bit load_in_8bit bnb_4bit_quant_type quantization_config",
        "model.lora.base",
        "Its value nf4 is the only quantised form",
    ),
    Counterpart("dataset_name train_dataset datasets", "data.train"),
    Counterpart("eval_dataset do_eval eval_strategy", "data.validation", "A run validates if it has this dataset"),
    Counterpart("dataset_config", "data.train.subset"),
    Counterpart("dataset_train_split", "data.train.split"),
    Counterpart("dataset_test_split", "data.validation.split"),
    Counterpart("test_split_size", "data.validation_split"),
    Counterpart("formatting_func", "data.train.transform", "It names a function that reshapes the rows"),
    Counterpart("shuffle_dataset train_sampling_strategy", "data.shuffle", "It is true or false"),
    Counterpart("seed data_seed", "seed", "That is a top-level key, for the data order and the samples alike"),
    Counterpart("num_train_epochs", "train.epochs", "It is a whole number"),
    Counterpart("learning_rate", "train.optimizer.lr"),
    Counterpart("optim", "train.optimizer.name", "It is adamw, muon or the import path of a class"),
    Counterpart("optim_args", "train.optimizer.options", "It is a mapping"),
    Counterpart("weight_decay", "train.optimizer.weight_decay", "TRL's also needs train.optimizer.decay_vectors false"),
    Counterpart("adam_beta1 adam_beta2", "train.optimizer.betas", "It is a list of both"),
    Counterpart("adam_epsilon", "train.optimizer.eps"),
    Counterpart("max_grad_norm", "train.max_grad_norm"),
    Counterpart("lr_scheduler_type", "train.schedule.decay", "It is constant by default, or linear or cosine"),
    Counterpart("lr_scheduler_kwargs", "train.schedule", "TRL's min_lr_rate is train.schedule.final_factor"),
    Counterpart("warmup_steps", "train.schedule.warmup", "It is a whole number of updates"),
    Counterpart("warmup_ratio", "train.schedule.warmup", "It counts updates, so multiply the ratio by their total"),
    Counterpart(
        "gradient_checkpointing activation_checkpointing", "train.activation_checkpointing", "It is off by default"
    ),
    Counterpart(
        "auto_find_batch_size", "train.microbatch_tokens", "It sets the memory, and does not change the result"
    ),
    Counterpart(
        "per_device_eval_batch_size eval_accumulation_steps precompute_ref_batch_size",
        "train.logprob_tokens",
        "It counts tokens, not rows, and does not change the result",
    ),
    Counterpart("torch_compile", "train.backend.compile"),
    Counterpart(
        "fsdp fsdp_config deepspeed parallelism_config accelerator_config",
        "train.backend",
        "Several ranks use FSDP2 with no setting, and there is no DeepSpeed",
    ),
    Counterpart("use_cpu", "resources.gpus_per_node", "Set it to 0"),
    Counterpart("eval_steps", "validation.every"),
    Counterpart("save_steps save_strategy", "checkpoint.every", "It counts steps"),
    Counterpart("save_total_limit", "checkpoint.keep"),
    Counterpart("load_best_model_at_end", "checkpoint.keep_best", "It counts the best checkpoints to keep for export"),
    Counterpart("metric_for_best_model", "checkpoint.metric", "It takes a name such as validation/loss"),
    Counterpart("greater_is_better", "checkpoint.higher_is_better"),
    Counterpart("early_stopping_patience", "train.early_stopping.patience"),
    Counterpart("early_stopping_threshold", "train.early_stopping.min_delta"),
    Counterpart("report_to", "logging", "MLflow is always on. Set logging.wandb or logging.tensorboard to true"),
    Counterpart("run_name", "logging.mlflow_run_name", "For W&B it is logging.wandb_name"),
    Counterpart("project", "logging.experiment", "For W&B it is logging.wandb_project"),
]

# The usual values of `loss_type`, by the algorithm that a config with one of them is for.
LOSS_TYPES = {
    "grpo": "grpo dapo bnpo dr_grpo cispo sapo vespo",
    "sft": "nll dft",
    "dpo": "sigmoid hinge ipo robust apo_zero apo_down",
    "kto": "kto apo_zero_unpaired",
    "simpo": "simpo alphapo",
}

# The settings that are no key of a recipe, but something that the user does.
ELSEWHERE = {
    "output_dir logging_dir": "name the directory with --run-dir",
    "resume_from_checkpoint overwrite_output_dir": "the same command continues a run, and another --run-dir begins one",
    "push_to_hub hub_model_id hub_private_repo hub_strategy hub_always_push hub_revision": (
        "upload the result with pawl export --push-to-hub REPO"
    ),
    "hub_token": "a recipe is stored with its run, so give the token in the variable HF_TOKEN",
    "callbacks": "in Python, train() takes a callback. To stop early, see train.early_stopping",
    "save_only_model": "a checkpoint always has the optimiser, and pawl export writes the model alone",
    "generate_during_eval": "pawl eval and pawl chat show what a model writes",
    "env": "set variables in the shell that runs pawl",
}

# The settings that Pawl has no need of, by the reason.
NEEDLESS = {
    "it always packs without padding, and keeps the rows apart": (
        "packing packing_strategy eval_packing padding_free pad_to_multiple_of pad_token padding_value "
        "length_column_name group_by_length data_collator"
    ),
    "it chooses its own kernels and caches": (
        "attn_implementation use_liger_kernel liger_kernel_config use_cache cache_implementation vllm_model_impl "
        "use_transformers_paged use_transformers_continuous_batching transformers_continuous_batching_config "
        "torch_empty_cache_steps"
    ),
    "it starts and connects its own processes": (
        "vllm_server_base_url vllm_server_host vllm_server_port vllm_group_port vllm_enable_sleep_mode local_rank "
        "ds3_gather_for_generation ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers "
        "ddp_static_graph ddp_backend ddp_timeout ignore_bias_buffers save_on_each_node log_on_each_node"
    ),
    "its workers read and tokenise each step's rows, with all their columns": (
        "dataset_num_proc dataset_kwargs remove_unused_columns label_names dataloader_num_workers "
        "dataloader_pin_memory dataloader_persistent_workers dataloader_prefetch_factor "
        "dataloader_multiprocessing_context dataloader_in_order"
    ),
    "it logs every metric at every step": (
        "logging_steps logging_strategy logging_first_step logging_nan_inf_filter include_num_input_tokens_seen"
    ),
    "it validates on every held-out row, at the start too": (
        "eval_on_start prediction_loss_only eval_do_concat_batches eval_use_gather_object batch_eval_metrics"
    ),
    "a run reproduces, and continues exactly where it ended": (
        "full_determinism ignore_data_skip enable_jit_checkpoint restore_callback_states_from_checkpoint"
    ),
    "the command says what to do": "do_train do_predict",
    "a mean always covers the whole update": "average_tokens_across_devices",
    "only adapters can have dropout, and by default they have none": "disable_dropout",
    "the reference is always the starting model, and each step computes its logprobs once": (
        "ref_model precompute_ref_log_probs"
    ),
    "it works that out from the model": (
        "task_type lora_task_type peft_type peft_version auto_mapping inference_mode fan_in_fan_out runtime_config "
        "megatron_config megatron_core ensure_weight_tying bnb_4bit_quant_storage"
    ),
}

# The settings that Pawl lacks.
MISSING = """
    min_p repetition_penalty vllm_structured_outputs_regex cast_lm_head_to_fp32 sync_ref_model ref_model_mixup_alpha
    ref_model_sync_steps sapo_temperature_neg sapo_temperature_pos vespo_k_pos vespo_lambda_pos vespo_k_neg
    vespo_lambda_neg top_entropy_quantile use_adaptive_entropy entropy_coef_min entropy_coef_max entropy_coef_delta
    entropy_target off_policy_mask_threshold log_multimodal log_unique_prompts log_completions_hub_repo eos_token
    activation_offloading ld_alpha f_divergence_type f_alpha_divergence_coef use_weighting discopop_tau
    is_encoder_decoder label_smoothing_factor neftune_noise_alpha optim_target_modules bf16_full_eval fp16_full_eval
    tf32 activation_checkpointing_kwargs gradient_checkpointing_kwargs torch_compile_backend torch_compile_mode
    log_level log_level_replica disable_tqdm trackio_space_id trackio_bucket_id trackio_static_space_id eval_delay
    include_for_metrics compute_metrics dataloader_drop_last debug skip_memory_metrics dataset_streaming streaming
    use_bnb_nested_quant use_dora bias lora_bias layers_to_transform layers_pattern rank_pattern alpha_pattern
    loftq_config eva_config corda_config astra_config lora_ga_config velora_config alora_invocation_tokens use_qalora
    qalora_group_size monteclora_config layer_replication use_bdlora arrow_config kasa_config
"""
