"""Settings that vLLM or SGLang cannot honour. Nothing here needs torch or the engine."""

from collections.abc import Iterator
from fnmatch import fnmatchcase

from pawl.components.recipe.engine import SpeculationSettings
from pawl.components.recipe.keys import is_json
from pawl.components.recipe.schema import Recipe

_DISTRIBUTION = "the engine must sample from the trainer's distribution, and report it"
_DRIVING = "Pawl sets it to drive the engine"
_NETWORK = "a replica keeps to its own processes on one machine"
# For each reason, the patterns of vLLM's names and those of SGLang's.
_REFUSED = {
    "use model.name": ("model model_weights hf_config_path revision", "model_path revision"),
    "use model.precision": ("dtype", "dtype"),
    "use model.max_length": ("max_model_len", "context_length allow_auto_truncate"),
    "use model.trust_remote_code": ("trust_remote_code", "trust_remote_code"),
    "use model.lora, which reaches the engine merged": ("*lora*", "*lora*"),
    "use rollout.engine.max_sequences": ("max_num_seqs max_num_queued_*", "max_running_requests max_queued_requests"),
    "use rollout.engine.tensor_parallel": (
        "tensor_parallel_size pipeline_parallel_size *_context_parallel_size",
        "tp_size pp_size",
    ),
    "use rollout.engine.replicas": ("data_parallel_*", "dp_size"),
    "use rollout.engine.fp8": ("quantization*", "quantization* modelopt_* quantize_and_serve rl_quant_profile"),
    "use rollout.engine.speculation": (
        "speculative_config spec_*",
        "speculative_algorithm speculative_num_* speculative_draft_model_path speculative_draft_load_format "
        "speculative_ngram_max_trie_depth",
    ),
    "each request has a seed of its own": ("seed", "random_seed"),
    _DISTRIBUTION: (
        "logprobs_mode *generation_config logits_processors masked_token_ids watermark_config hf_overrides "
        "disable_sliding_window diffusion_config",
        "sampling_backend sampling_defaults preferred_sampling_params *watermark* json_model_override_args "
        "speculative_accept_threshold_* rl_on_policy_target dllm_*",
    ),
    _DRIVING: (
        "*tokenizer* worker_cls worker_extension_cls disable_log_stats stream_interval runner convert device_ids "
        "enable_sleep_mode weight_transfer_config *mm_embeds limit_mm_* mm_processor_* language_model_only",
        "*tokenizer* device base_gpu_id gpu_id_step custom_weight_loader stream_interval incremental_streaming_output "
        "enable_memory_saver enable_*weights_cpu_backup is_embedding server_args weight_cache_* "
        "enable_multimodal language_*only",
    ),
    _NETWORK: (
        "distributed_executor_backend nnodes node_rank master_* *_transfer_config *_events_config otlp_* "
        "kv_offloading_*",
        "use_ray nnodes node_rank dist_init_addr host *port disaggregation_* remote_instance_* kv_events_config "
        "enable_trace otlp_* hicache_storage_* enable_lmcache enable_flexkv",
    ),
}


def external_conflicts(recipe: Recipe) -> Iterator[str]:
    """Nothing for Pawl's other engines."""
    settings = recipe.rollout.engine
    if not settings.is_external:
        return
    if not is_json(settings.options):
        yield "rollout.engine.options may hold only JSON values"
    for name in settings.options:
        for reason, patterns in _REFUSED.items():
            if any(fnmatchcase(name, pattern) for pattern in patterns[settings.type == "sglang"].split()):
                yield f"rollout.engine.options.{name} cannot be set: {reason}"
                break
    for section, sampling in (("rollout", recipe.rollout.sampling), ("validation", recipe.validation.sampling)):
        if settings.type == "vllm" and sampling.temperature and not 0.01 <= sampling.temperature <= 2:
            yield f"{section}.temperature is outside the range that vLLM samples with, 0.01 to 2"
    if settings.fp8 and "load_format" in settings.options:
        yield "rollout.engine.options.load_format cannot be set with fp8: only the trainer has weights to quantise"
    if settings.speculation and settings.type == "sglang":
        yield from _sglang_speculation_conflicts(recipe, settings.speculation)


def _sglang_speculation_conflicts(recipe: Recipe, speculation: SpeculationSettings) -> Iterator[str]:
    key = "rollout.engine.speculation"
    if recipe.rollout.sampling.filters or recipe.validation.sampling.filters:
        yield f"{key} in SGLang cannot go with top_k or top_p: it would report logprobs from before the filter"
    if speculation.ngram_min != SpeculationSettings().ngram_min:
        yield f"{key}.ngram_min has no counterpart in SGLang"
    if recipe.rollout.engine.options.get("enable_deterministic_inference", True) is not True:
        yield f"{key} in SGLang needs enable_deterministic_inference, or it ignores the seeds"
