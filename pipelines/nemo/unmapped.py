"""Sorts the NeMo RL keys that Pawl lacks into harmless, different and refused. A key in no table is refused.

In patterns `*` stands for any text, and `{a,b}` for either name. In `NO_EFFECT` a `*` stands only for the sections
above a key, so that a misspelt or new key is never taken for a harmless one.
"""

import re
from collections.abc import Iterator, Mapping
from fnmatch import translate
from functools import cache
from typing import Any

from pawl.pipelines.nemo.config import enclosing
from pawl.pipelines.nemo.draft import RecipeDraft
from pawl.pipelines.nemo.table import DTENSOR, FROZEN, MEGATRON, SWITCHED_OFF

_OFF, _AUTO = (None, False, 0), (None, "auto")
_OPTIONS = "policy.generation.{vllm_kwargs,sglang_cfg}"
# Keys that change the result in a way that Pawl lacks, grouped by the reason, each with its harmless values.
REFUSED: dict[str, dict[str, tuple[Any, ...]]] = {
    "Pawl has no quantisation-aware training": {"*.quant_cfg": _OFF},
    "Pawl's KV cache can be FP8 (E4M3) only beside FP8 weights": {"policy.generation.vllm_cfg.kv_cache_dtype": _AUTO},
    "Pawl never crops a vision tower's position embeddings at random": {"*.radio_force_cpe_eval_mode": (None, True)},
    "Pawl has no audio or video": {"policy.tokenizer.video.*": _OFF, "*.limit_mm_per_prompt.audio": _OFF},
    "only the policy's config can be changed: edit it in a copy of the model": {"*.hf_config_overrides.*": ()},
    "Pawl builds Megatron's layers from the model's config: use policy.hf_config_overrides": {
        "*.model_overrides.*": ()
    },
    "Pawl has these penalties only with the servers of NeMo Gym that it starts": {
        "reward_penalties.penalize_* *.{invalid_tool_call,malformed_thinking}_advantage": _OFF,
    },
    "Pawl's output layer computes in the model's precision": {"*.fp32_lm_head": _OFF},
    "Pawl's FSDP2 back end has no pipeline": {"*.dtensor_cfg.pipeline_parallel_size": (None, 1)},
    "Pawl reads datasets as Hugging Face's back end does": {"data.backend": (None, "hf")},
    "export the adapter, and name it in pawl.model.lora.adapter": {"*.restore_from": _OFF},
    "use grpo.use_dynamic_sampling": {"grpo.zero_variance_prompt_filtering": _OFF},
    "Pawl does not stop at a validation metric": {"*.stop_at_validation_*": _OFF},
    "Pawl mixes datasets by weight, with no loader of your own": {"data.use_multiple_dataloader": _OFF},
    "Pawl's adapters begin at zero": {"*.lora_B_init_method": ("zero",)},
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
        f"{_OPTIONS}.{{quantization*,kv_cache_dtype,hf_overrides*,json_model_override_args,rope*,revision,model}} "
        f"{_OPTIONS}.{{*generation_config*,logits_processors,*lora*,preferred_sampling_params*,tokenizer}}": _AUTO,
        "policy.generation.vllm_kwargs.dtype": _AUTO,
        "policy.generation.vllm_cfg.logprobs_mode": (None, "processed_logprobs", "raw_logprobs"),
    },
    "use policy.megatron_cfg.fp8_cfg or pawl.train.backend.fp8": {"*.automodel_kwargs.*fp8*": _OFF},
    "only the policy's routers and layers are trained in this way": {
        "*.megatron_cfg.{mtp_loss_scaling_factor,moe_aux_loss_coeff}": _OFF
    },
    "the routing would be faked": {"*.fake_balanced_gate": _OFF},
}
_VLLM, _SGLANG = "policy.generation.vllm_{cfg,kwargs}", "policy.generation.sglang_cfg"
_MCORE = "policy.generation.mcore_generation_config"
_CHAT = "policy.generation.vllm_cfg.http_server_serving_chat_kwargs"
_UNSET: tuple[Any, ...] = (None, "", [])
_ONE = (None, 1)
# Keys that are reported as differences, grouped by what Pawl does instead, each with the values that need no report.
REPORTED: dict[str, dict[str, tuple[Any, ...]]] = {
    "everything goes into the run directory, which --run-dir names": {
        "checkpointing.checkpoint_dir logger.log_dir logger.{tensorboard.log_dir,wandb.dir}": _UNSET
    },
    "checkpoints are always saved, with the optimiser's state": {
        "checkpointing.{enabled,save_optimizer}": (None, True)
    },
    "only the final model is exported: use `pawl export` for a checkpoint": {
        "*.save_consolidated": (*_OFF, "false", "final")
    },
    "Pawl loads no trackers of your own": {"logger.extra_backends": _UNSET},
    "on a GPU, Pawl's steps are not the same bit for bit": {"*.dtensor_cfg.deterministic": _OFF},
    "the rollouts run as far ahead during a critic's warm-up as after it": {
        "async_rl.sampler.warmup_lookahead_versions": _OFF
    },
    "Pawl does not log to SwanLab": {"logger.swanlab_enabled logger.swanlab.{project,name,workspace}": _OFF},
    "Pawl does not log the GPUs' load": {"logger.monitor_gpus": _OFF},
    "samples are not printed, but written to validation/ in the run directory": {
        "logger.num_val_samples_to_print": _OFF
    },
    "W&B gets Pawl's own run, settings and tables": {
        "logger.wandb.{id,resume,reinit,config,save_code,log_nemo_gym_full_result_tables}": _OFF
    },
    "validation begins with the run": {"*.val_start_at": (None, -1, 0)},
    "it is not set: export it in the job's own environment": {"*.env_vars.*": _UNSET, "*.env_vars": _UNSET},
    "a replica is split by tensor parallelism alone": {
        f"{_VLLM}.expert_parallel_size policy.generation.vllm_cfg.pipeline_parallel_size": _ONE,
        f"{_VLLM}.enable_expert_parallel": _OFF,
        f"{_SGLANG}.{{dp,ep,pp}}_size": _ONE,
    },
    "Megatron samples in the trainer's own layout": {
        f"{_MCORE}.{{tensor_model,pipeline_model,expert_model,expert_tensor,context}}_parallel_size": _ONE,
    },
    "no tokens are drafted unless you set pawl.rollout.engine.speculation": {
        f"{_VLLM}.speculative_config.{{method,model,num_speculative_tokens,draft_tensor_parallel_size}} "
        f"{_VLLM}.speculative_config.prompt_lookup_{{min,max}} {_MCORE}.num_speculative_tokens": _OFF
    },
    "tool calls are read as the model's chat template writes them, with no parser": {
        f"{_CHAT}.tool_parser {_VLLM}.tool_parser_plugin {_MCORE}.parsers": _UNSET
    },
    "the number of images in a prompt is not limited": {f"{_VLLM}.limit_mm_per_prompt.image": (None,)},
    "the model's own config decides how tokens are routed": {f"{_MCORE}.moe_router_{{group_topk,num_groups}}": (None,)},
    "the engine runs without this tuning, which pawl.rollout.engine.options can give it": {
        f"{_VLLM}.{{enable_prefix_caching,enable_chunked_prefill}}": (None, True),
        f"{_VLLM}.{{use_deep_gemm,disable_custom_all_reduce}} {_SGLANG}.disable_{{cuda_graph,radix_cache}}": _OFF,
        f"{_VLLM}.{{max_num_batched_tokens,kv_cache_memory_bytes,attention_backend,moe_backend,mamba_cache_mode}} "
        f"{_VLLM}.{{async_scheduling,block_size,attention_config.backend}} "
        f"{_VLLM}.compilation_config.{{backend,cudagraph_capture_sizes,cudagraph_mode,custom_ops,use_inductor}} "
        f"{_VLLM}.compilation_config.pass_config.fuse_allreduce_rms {_VLLM}.attention_config.use_trtllm_attention "
        f"{_VLLM}.kernel_config.{{enable_flashinfer_autotune,moe_backend}} "
        f"{_SGLANG}.{{disable_piecewise_cuda_graph,attention_backend,chunked_prefill_size}}": (None,),
    },
    "Pawl keeps master weights and Adam's state in float32, on the trainer's devices": {
        "*.kwargs.exp_avg{,_sq}_dtype": (None, "torch.float32"),
        "*.optimizer.optimizer_cpu_offload": _OFF,
    },
    "Pawl divides the model by its own plan": {"*.custom_parallel_plan": _UNSET},
}
# Keys that have no effect on the result at any value, apart from rounding, grouped by the reason.
NO_EFFECT = {
    "they only say what NeMo RL logs about itself": (
        "*.{debug_payload_metrics,should_log_nemo_gym_responses,moe_per_layer_logging,track_moe_metrics} "
        "logger.gpu_monitoring.{collection,flush}_interval "
        f"{_VLLM}.{{enable_vllm_metrics_logger,vllm_metrics_logger_interval,use_tqdm}}"
    ),
    "Pawl keeps checkpoints in its own format": (
        "*.model_save_format *.megatron_cfg.checkpoint.{async_save,ckpt_assume_constant_structure} "
        "*.checkpoint.{parallel_read_threads,single_rank_consolidation,consolidation_timeout_minutes} "
        "*.defer_async_checkpoint_finalize checkpointing.save_data_plane "
        "*.{force_reconvert_from_hf,converter_type,override_opt_param_scheduler}"
    ),
    "Pawl also validates at the start and the end, in batches of its own": (
        "*.{val_at_start,val_at_end,val_batch_size,val_micro_batch_size}"
    ),
    "Pawl packs microbatches its own way": (
        "*.{sequence_packing,dynamic_batching}.{enabled,train_mb_tokens,logprob_mb_tokens,sequence_length_round} "
        "*.sequence_packing.{algorithm,fuse_loss,microbatch_order} "
        "*.{train_micro_batch_size,logprob_batch_size,logprob_chunk_size,generation_batch_size} "
        "*.{make_sequence_length_divisible_by,calculate_per_token_loss}"
    ),
    "Pawl moves data and weights its own way": (
        "data_plane data_plane.{enabled,impl,backend,claim_meta_poll_interval_s,global_segment_size} "
        "data_plane.{local_buffer_size,num_storage_units,storage_capacity} *.num_workers "
        "data_plane.simple.{storage_capacity,num_storage_units} data_plane.observability.{enabled,verify_tensor_hash} "
        "data_plane.mooncake_cpu.{global_segment_size,local_buffer_size,reuse_registered_buffers,staging_buffer_size} "
        "token_capture.{enabled,defer_routed_experts_to_policy} *.lora_refit_mode "
        "*.{offload_policy_before_refit,offload_optimizer_for_refit} *.default_teacher_cfg.moe_shared_expert_overlap "
        "*.refit_cfg.nixl.{backend_init_params,backend_name,device,release_after_refit,shard_expert_weights} "
        "*.refit_cfg.nixl.update_weights_bucket_memory_ratio *.refit_transport "
        "*.refit_cfg.sparse.{baseline.in_memory,delta_compression.encoding,verify_samples_per_payload} "
        "*.{,master_}port_range_{low,high} cluster.segment_size "
        "*.deduplicate_{multimodal_data,shared_teacher_checkpoints} *.{calculate_advantages_on_gpu,use_async_rollouts} "
        "*.{skip_reference_policy_logprobs_calculation,real_quant_export_cpu_offload,use_fastokens} policy.is_vlm "
        "*.non_colocated_teachers.enabled *.default_teacher_cfg.{gpus_per_node,num_nodes,micro_batch_size,precision} "
        "*.default_teacher_cfg.{context,expert_model,pipeline_model,tensor_model}_parallel_size"
    ),
    "Pawl handles failures and queues its own way": (
        "async_rl.{diagnostics,max_buffered_rollouts,max_inflight_prompts,min_groups_for_streaming_train} "
        "async_rl.generation_fleet_health.{enabled,healthy_threshold,unhealthy_threshold,min_healthy_shards,selection} "
        "async_rl.generation_fleet_health.{max_restart_attempts_per_shard,on_dead_shard} "
        "async_rl.generation_fleet_health.probe_{interval,timeout}_s "
        "async_rl.generation_fleet_health.refit_timeout_s *.distributed_timeout_minutes "
        "async_rl.generation_router.{enabled,backend_timeout_s,connect_timeout_s,no_healthy_backend_status} "
        "async_rl.rollout_failure.{backoff_base_s,max_backoff_s,min_step_batch_fraction,on_dropped_prompt} "
        "async_rl.rollout_failure.max_{consecutive_dropped_prompts,replacement_attempts,skipped_prompts} "
        "async_rl.rollout_failure.{max_data_attempts_per_prompt,max_infra_attempts_per_prompt} "
        "async_rl.rollout_failure.{replacement_reserve_prompts,native.env_timeout_s,native.generation_timeout_s} "
        "async_rl.rollout_failure.nemo_gym.{max_row_attempts,rollout_timeout_s} "
        "async_rl.stall_watchdog.{gym_subprocess_check,interval_s,stall_action,stall_timeout_s} "
        "*.{max_generation_failures,drop_incomplete_targets_on_restore,warmup_generation_lead_steps}"
    ),
    "they choose kernels, or trade memory for time": (
        "*.automodel_kwargs.backend.{_target_,attn,dispatcher,enable_deepep,enable_fsdp_optimizations,experts} "
        "*.automodel_kwargs.backend.{enable_hf_state_dict_adapter,gate_precision,linear,rms_norm,rope_fusion} "
        "*.{_v2,attn_implementation,automodel_kwargs.force_hf,use_liger_kernel,use_sdpa_patching,use_triton} "
        "*.{clear_cache_every_n_steps,moe_parallelizer.ignore_router_for_ac,a2a_experimental,lora_dtype} "
        "*.moe_parallelizer.reshard_after_forward *.megatron_cfg.{manual_gc,manual_gc_interval,cp_comm_type} "
        "*.megatron_cfg.{flash_attention_version,reuse_logits_storage} loss_fn.seq_logprob_error_in_loss "
        "*.{offload_optimizer_for_logprob,activation_checkpointing_enabled,attention_backend} "
        "*.{apply_rope,bias_activation,gradient_accumulation,moe_permute,cross_entropy_loss}_fusion "
        "*.megatron_cfg.{fused_linear_logprobs_chunk_size,use_fused_linear_logprobs,use_fused_weighted_squared_relu} "
        "*.{clear_memory_caches_before_refit,defer_fp32_logits} *.cuda_graph_{impl,modules,warmup_steps} "
        "*.distributed_data_parallel_config.{average_in_collective,data_parallel_sharding_strategy,use_custom_fsdp} "
        "*.distributed_data_parallel_config.{grad_reduce_in_fp32,overlap_param_gather} "
        "*.{empty_unused_memory_level,fine_grained_activation_offloading,offload_modules} "
        "*.recompute_{granularity,modules} *.{pipeline_dtype,use_gloo_process_groups,use_distributed_optimizer} "
        "*.moe_{enable_deepep,flex_dispatcher_backend,grouped_gemm,hybridep_num_sms,router_dtype} "
        "*.moe_{shared_expert_overlap,token_dispatcher_type} *.kwargs.{foreach,fused} *.fp8_param "
        "*.optimizer.{optimizer_offload_fraction,overlap_cpu_optimizer_d2h_h2d}"
    ),
    "Pawl keeps master weights and Adam's state in float32": (
        "*.optimizer.{bf16,params_dtype,use_precision_aware_optimizer} *.kwargs.{master_weights,store_param_remainders}"
    ),
    FROZEN: ("teacher*.{train_global_batch_size,max_grad_norm,max_total_sequence_length}"),
    "Pawl loads no audio tower": "*.freeze_{audio_tower,sound_encoder,sound_projection}",
    "Pawl dequantises a quantised release unasked": "*.dequantize_base_checkpoint",
    "NeMo RL does not read them either": (
        "grpo.{invalid_tool_call_strategy,penalize_invalid_tool_call,penalize_malformed_thinking} "
        f"{_VLLM}.enable_thinking"
    ),
    "they are for the HTTP server, which only NeMo Gym calls": (
        f"{_CHAT}.{{chat_template,reasoning_parser,default_chat_template_kwargs.*}} {_VLLM}.reasoning_parser_plugin"
    ),
    "Pawl starts, feeds and serves the engine its own way": (
        f"{_VLLM}.{{async_engine,distributed_executor_backend,skip_tokenizer_init,load_format,expose_http_server}} "
        f"{_VLLM}.{{http_refit_api_key_env_var,http_refit_server_port,zmq_refit_server_port,enforce_monotonicity}} "
        f"{_VLLM}.{{reset_encoder_cache_after_weight_update,language_model_only,mm_processor_cache_gb}} "
        f"{_VLLM}.{{skip_mm_profiling,cap_max_tokens_to_context}} "
        f"{_CHAT}.{{enable_auto_tools,chat_template_content_format}} "
        f"{_SGLANG}.{{allow_auto_truncate,random_seed,skip_server_warmup}} "
        f"{_SGLANG}.sglang_router_config.{{use_distributed_post,use_external_router}} "
        f"{_SGLANG}.sglang_server_config.{{cpu_weight_backup,needs_offload,num_gpus,num_gpus_per_engine}} "
        f"{_SGLANG}.sglang_server_config.{{pause_generation_mode,sglang_server_concurrency}} "
        f"{_MCORE}.{{activation_checkpointing,block_size_tokens,buffer_guaranteed_fraction,buffer_size_gb}} "
        f"{_MCORE}.{{enable_chunked_prefill,enable_prefix_caching,expose_http_server,kv_cache_management_mode}} "
        f"{_MCORE}.inference_{{cuda_graph_scope,grouped_gemm_backend,moe_token_dispatcher_type}} "
        f"{_MCORE}.{{materialize_only_last_token_logits,max_tokens,num_cuda_graphs,refit_backend,sequence_parallel}} "
        f"{_MCORE}.{{transformer_impl,unified_memory_level,use_cuda_graphs_for_non_decode_steps}} "
        f"{_MCORE}.mamba_inference_ssm_states_dtype"
    ),
    SWITCHED_OFF: (
        "policy.quant_{batch_size,calib_data,calib_size,sequence_length} policy.disable_modelopt_layer_spec "
        "*.megatron_cfg.mtp_{detach_heads,use_repeated_layer} *.sgd_momentum reward_penalties.token_ids "
        "*.megatron_cfg.{mtp_num_layers,moe_router_enable_expert_bias} policy.router_replay.enabled "
        "data.{num_prompts_per_dataloader,custom_dataloader} on_policy_distillation teacher"
    ),
}
# A critic, a teacher and a reward model have sections like the policy's, in which Pawl lays them out its own way.
OTHER_LAYOUTS = "{value,teacher*,env.reward_model}.{dtensor,megatron}_cfg.*"
LAYOUT_KEYS = (
    f"*.dtensor_cfg.{{enabled,{','.join(DTENSOR)}}} *.megatron_cfg.{{enabled,{','.join(MEGATRON)}}} "
    "*.megatron_cfg.{freeze_moe_router,train_iters,moe_router_bias_update_rate,moe_router_load_balancing_type} "
    "*.{lora_cfg,peft,fp8_cfg,optimizer,scheduler}.*"
)
_HARMLESS = "they are at a value that changes nothing"


def account(draft: RecipeDraft) -> list[str]:
    """Classify each key that nothing has read, and return all of the draft's refusals."""
    config = draft.config
    for key in config.leaves():
        if config.was_read(key):
            continue
        if reason := _left_because(draft, key):
            if reason != SWITCHED_OFF and _matches(key, OTHER_LAYOUTS) and config.has(key):
                _account_for_layout(draft, key)
            continue
        if found := _row_of(key, REFUSED):
            if config.peek(key) in found[1]:
                draft.leave(_HARMLESS, key)
            else:
                draft.refuse(key, found[0])
        elif found := _row_of(key, REPORTED):
            if config.is_one_of(key, found[1]):
                draft.leave(_HARMLESS, key)
            else:
                draft.leave("each has a line of its own", key)
                draft.differ(key, found[0])
        elif reason := _why_no_effect(key):
            draft.leave(reason, key)
        elif not config.has(key):
            draft.leave("it is null", key)
        else:
            _refuse_unknown(draft, key)
    return draft.refusals


def _account_for_layout(draft: RecipeDraft, key: str) -> None:
    """Classify a key of a critic's, teacher's or reward model's back end. Pawl ignores only the layout there."""
    section = key[: key.index("_cfg.") + len("_cfg")]
    if not draft.config.peek(f"{section}.enabled"):
        return
    refused = None if _matches(key, LAYOUT_KEYS) else _row_of(key, REFUSED)
    if found := refused or _row_of(key, REPORTED):
        if not draft.config.is_one_of(key, found[1]):
            draft.differ(key, found[0])
    elif not (_matches(key, LAYOUT_KEYS) or _why_no_effect(key)):
        _refuse_unknown(draft, key)  # Not even the policy's back end could have this key.


def _refuse_unknown(draft: RecipeDraft, key: str) -> None:
    advice = f"If it cannot change the result, remove it: '~{key}'"
    if _matches(key, "policy.generation.{vllm,sglang}_*"):
        advice += ". The engine's own arguments go under pawl.rollout.engine.options"
    draft.refuse(key, f"Pawl does not know this key. {advice}")


def _left_because(draft: RecipeDraft, key: str) -> str | None:
    """Return the reason recorded for ignoring a key or its nearest enclosing section."""
    return next((draft.unused[section] for section in enclosing(key) if section in draft.unused), None)


def reason_of(draft: RecipeDraft, key: str) -> str | None:
    """Return why a key has no effect, or None if it is mapped."""
    if key in draft.idle:
        return draft.unused.get(key)
    return None if draft.config.was_read(key) else _left_because(draft, key)


def _matches(key: str, patterns: str) -> bool:
    """Return whether a key fits any of the space-separated patterns."""
    return bool(_compiled(patterns).match(key))


def _row_of(key: str, table: Mapping[str, Mapping[str, tuple[Any, ...]]]) -> tuple[str, tuple[Any, ...]] | None:
    """Return the reason that a table gives for the key, and the values at which the key changes nothing."""
    rows = ((reason, patterns, values) for reason, some in table.items() for patterns, values in some.items())
    return next(((reason, values) for reason, patterns, values in rows if _matches(key, patterns)), None)


def _why_no_effect(key: str) -> str | None:
    return next((reason for reason, patterns in NO_EFFECT.items() if _matches(key, patterns)), None)


def expanded(patterns: str) -> Iterator[str]:
    """Yield the patterns with their braces multiplied out."""
    for pattern in patterns.split():
        if found := re.search(r"\{(.*?)\}", pattern):
            for name in found[1].split(","):
                yield from expanded(pattern[: found.start()] + name + pattern[found.end() :])
        else:
            yield pattern


@cache
def _compiled(patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(map(translate, expanded(patterns))))
