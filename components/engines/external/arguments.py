"""From a recipe to the arguments of vLLM's `EngineArgs` and SGLang's `ServerArgs`."""

import json
from dataclasses import dataclass, field
from typing import Any

from pawl.components.recipe.engine import EngineSettings

CHILD_PACKAGE = "pawl_engine"  # What the folder `child` is called in the engine's process.
_SHARED_GPU_FRACTION = 0.6  # Both engines would otherwise ask for more than a resting trainer leaves.
_CPU_CACHE_BYTES = 1 << 30
_CPU_CACHE_TOKENS = 16384
_SGLANG_SPARE_TOKENS = 8  # It refuses a prompt that comes within six tokens of its context.
_SGLANG_METHODS = {"ngram": "NGRAM", "draft_model": "STANDALONE", "eagle": "EAGLE", "eagle3": "EAGLE3"}


@dataclass(frozen=True, kw_only=True)
class Launch:
    """What an engine must know besides its own settings."""

    folder: str
    dtype: str
    max_length: int
    on_gpu: bool
    blank: bool = False
    shares_gpu: bool = False
    trust_remote_code: bool = False
    reads_images: bool = False
    drafter: str | None = None
    config_changes: dict[str, Any] = field(default_factory=dict)


def engine_arguments(settings: EngineSettings, launch: Launch) -> dict[str, Any]:
    """The user's options replace defaults, and never what Pawl depends on."""
    defaults, fixed = (_vllm if settings.type == "vllm" else _sglang)(settings, launch)
    fixed |= {"dtype": launch.dtype, "trust_remote_code": launch.trust_remote_code}
    fixed["skip_tokenizer_init"] = not (launch.reads_images and settings.type == "vllm")  # It would not start.
    return defaults | {"load_format": "dummy" if launch.blank else "auto"} | settings.options | fixed


def _vllm(settings: EngineSettings, launch: Launch) -> tuple[dict[str, Any], dict[str, Any]]:
    defaults: dict[str, Any] = {"enable_prefix_caching": True, "use_tqdm_on_load": False}
    if not launch.on_gpu:
        defaults |= {"enforce_eager": True, "kv_cache_memory_bytes": _CPU_CACHE_BYTES}
        defaults |= {"kernel_config": {"enable_jit_warmup": False}}
    elif launch.shares_gpu:
        defaults["gpu_memory_utilization"] = _SHARED_GPU_FRACTION
    fixed: dict[str, Any] = {
        "model": launch.folder,
        "hf_overrides": launch.config_changes,
        "max_model_len": launch.max_length,
        "max_num_seqs": settings.max_sequences,
        "tensor_parallel_size": settings.tensor_parallel,
        "distributed_executor_backend": "mp" if settings.tensor_parallel > 1 else "uni",
        "logprobs_mode": "processed_logprobs",
        "generation_config": "vllm",
        "worker_extension_cls": f"{CHILD_PACKAGE}.vllm_worker.WeightReceiver",
        "enable_sleep_mode": launch.on_gpu,
        "disable_log_stats": settings.speculation is None,  # They are where it counts drafts.
    }
    if launch.reads_images:  # Only as features, so it builds no tower.
        fixed |= {"enable_mm_embeds": True, "limit_mm_per_prompt": {"image": 0, "video": 0}, "mm_processor_cache_gb": 0}
        fixed["worker_extension_cls"] = f"{CHILD_PACKAGE}.vllm_vision_worker.WeightReceiver"
    if speculation := settings.speculation:
        config: dict[str, Any] = {"method": speculation.method, "num_speculative_tokens": speculation.tokens}
        if speculation.method == "ngram":
            config |= {"prompt_lookup_min": speculation.ngram_min, "prompt_lookup_max": speculation.ngram_max}
        else:  # Left alone, the drafter would be as blank as the policy.
            config |= {"model": launch.drafter, "draft_load_config": {"load_format": "auto"}}
        fixed["speculative_config"] = config
    return defaults, fixed


def _sglang(settings: EngineSettings, launch: Launch) -> tuple[dict[str, Any], dict[str, Any]]:
    speculation = settings.speculation
    context = launch.max_length + _SGLANG_SPARE_TOKENS + (2 * (speculation.tokens + 1) if speculation else 0)
    defaults: dict[str, Any] = {"log_level": "warning", "grammar_backend": "none", "sleep_on_idle": True}
    defaults["watchdog_timeout"] = 2 * settings.timeout  # So that Pawl's own comes first.
    if not launch.on_gpu:
        defaults |= {"attention_backend": "torch_native", "max_total_tokens": max(_CPU_CACHE_TOKENS, 2 * context)}
        defaults |= dict.fromkeys(
            ["disable_overlap_schedule", "disable_decode_cuda_graph", "disable_prefill_cuda_graph"], True
        )
    elif launch.shares_gpu:
        defaults["mem_fraction_static"] = _SHARED_GPU_FRACTION
    fixed: dict[str, Any] = {
        "model_path": launch.folder,
        "json_model_override_args": json.dumps(launch.config_changes),
        "device": "cuda" if launch.on_gpu else "cpu",
        "context_length": context,
        "max_running_requests": settings.max_sequences,
        "tp_size": settings.tensor_parallel,
        "sampling_backend": "pytorch",
        "sampling_defaults": "openai",
        "incremental_streaming_output": True,
        "custom_weight_loader": [f"{CHILD_PACKAGE}.sglang_scheduler.load_bucket"],
        "enable_memory_saver": launch.on_gpu,
        "enable_weights_cpu_backup": launch.on_gpu,
    }
    if speculation:
        fixed |= {
            "speculative_algorithm": _SGLANG_METHODS[speculation.method],
            "speculative_num_steps": speculation.tokens,
            "speculative_num_draft_tokens": speculation.tokens + 1,  # It counts the last sampled token too.
            "enable_deterministic_inference": True,  # Only then do seeds apply to drafts.
        }
        if speculation.method == "ngram":  # Its trie holds a run and what follows it.
            defaults["speculative_ngram_max_bfs_breadth"] = 1
            fixed["speculative_ngram_max_trie_depth"] = speculation.ngram_max + speculation.tokens
        else:
            defaults["speculative_eagle_topk"] = 1
            fixed |= {"speculative_draft_model_path": launch.drafter, "speculative_draft_load_format": "auto"}
            fixed["enable_draft_weights_cpu_backup"] = launch.on_gpu
    return defaults, fixed
