"""The spec of SGLang. Its arguments are those of SGLang's `ServerArgs`."""

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from pawl.components.config.engine import EngineSettings, SpeculationSettings
from pawl.components.engines import spec
from pawl.components.engines.spec import CHILD_PACKAGE, Arguments, EngineLaunch, EngineSpec, ExternalSpec
from pawl.components.errors import InputError

if TYPE_CHECKING:
    from pawl.components.config.schema import Recipe

_CPU_CACHE_TOKENS = 16384
_CPU_STATES = 5  # The recurrent states that SGLang reserves for each running sequence.
_SPARE_TOKENS = 8  # SGLang refuses a prompt that comes within six tokens of its context length.
_SPECULATION = "rollout.engine.speculation"
_METHODS = {"ngram": "NGRAM", "draft_model": "STANDALONE", "eagle": "EAGLE", "eagle3": "EAGLE3"}
_ALIASES = {"n_groups": "mamba_n_groups", "top_k_experts": "num_experts_per_tok"}  # In Nemotron-H and Gemma 4.
_REFUSED_OPTIONS = {
    "use model.name": "model_path revision",
    "use model.precision": "dtype",
    "use model.max_length": "context_length allow_auto_truncate",
    "use model.trust_remote_code": "trust_remote_code",
    "use model.lora": "*lora*",
    "use rollout.engine.max_sequences": "max_running_requests max_queued_requests",
    "use rollout.engine.tensor_parallel": "tp_size pp_size",
    "use rollout.engine.replicas": "dp_size",
    "use rollout.engine.fp8": "quantization* modelopt_* quantize_and_serve rl_quant_profile",
    "use rollout.engine.speculation": "speculative_algorithm speculative_num_* speculative_draft_model_path "
    "speculative_draft_load_format speculative_ngram_max_trie_depth",
    "each request has a seed of its own": "random_seed",
    spec.SETS_DISTRIBUTION: "sampling_backend sampling_defaults preferred_sampling_params *watermark* "
    "json_model_override_args speculative_accept_threshold_* rl_on_policy_target dllm_*",
    spec.DRIVES_ENGINE: "*tokenizer* device base_gpu_id gpu_id_step custom_weight_loader stream_interval "
    "incremental_streaming_output enable_memory_saver enable_*weights_cpu_backup is_embedding server_args "
    "weight_cache_* enable_multimodal language_*only",
    spec.USES_NETWORK: "use_ray nnodes node_rank dist_init_addr host *port disaggregation_* remote_instance_* "
    "kv_events_config enable_trace otlp_* hicache_storage_* enable_lmcache enable_flexkv",
}


def _arguments(settings: EngineSettings, launch: EngineLaunch) -> tuple[Arguments, Arguments]:
    speculation = settings.speculation
    context = launch.max_length + _SPARE_TOKENS + (2 * (speculation.tokens + 1) if speculation else 0)
    defaults: Arguments = {"log_level": "warning", "grammar_backend": "none", "sleep_on_idle": True}
    defaults["load_format"] = "dummy" if launch.awaits_weights else "auto"
    defaults["watchdog_timeout"] = 2 * settings.timeout  # Pawl's timeout must expire first.
    defaults["mamba_ssm_dtype"] = "float32"  # In bfloat16 a recurrent state drifts from the trainer's.
    if not launch.on_gpu:
        defaults |= {"attention_backend": "torch_native", "max_total_tokens": max(_CPU_CACHE_TOKENS, 2 * context)}
        defaults["max_mamba_cache_size"] = _CPU_STATES * settings.max_sequences  # Or it fills the machine's memory.
        defaults |= {f"disable_{x}": True for x in ("overlap_schedule", "decode_cuda_graph", "prefill_cuda_graph")}
    fixed: Arguments = {
        "model_path": launch.folder,
        "dtype": launch.dtype,
        "trust_remote_code": launch.trust_remote_code,
        "skip_tokenizer_init": True,
        "json_model_override_args": json.dumps(_config_changes(launch)),
        "device": "cuda" if launch.on_gpu else "cpu",
        "context_length": context,
        "max_running_requests": settings.max_sequences,
        "tp_size": settings.tensor_parallel,
        "sampling_backend": "pytorch",
        "sampling_defaults": "openai",
        "incremental_streaming_output": True,
        "custom_weight_loader": [f"{CHILD_PACKAGE}.sglang_scheduler.load_bucket"],
        "enable_memory_saver": launch.on_gpu,
        # With FP8, attention has scale parameters that no weight update restores after a sleep. Nor does an
        # adapter bring its base.
        "enable_weights_cpu_backup": launch.on_gpu and bool(settings.fp8 or launch.adapter_rank),
    }
    if launch.returns_routes:
        fixed["enable_return_routed_experts"] = True
    if launch.adapter_rank:
        fixed |= {"enable_lora": True, "max_lora_rank": launch.adapter_rank, "max_device_loras": 1}
        fixed |= {"lora_target_modules": list(launch.adapter_targets), "lora_strict_loading": True}
        fixed |= {} if launch.on_gpu else {"lora_backend": "torch_native"}
    if launch.has_unused_towers:
        fixed["enable_multimodal"] = False
    if speculation:
        fixed |= {
            "speculative_algorithm": _METHODS[speculation.method],
            "speculative_num_steps": speculation.tokens,
            "speculative_num_draft_tokens": speculation.tokens + 1,  # SGLang counts the last sampled token too.
            "enable_deterministic_inference": True,  # Otherwise seeds do not apply to draft tokens.
        }
        if speculation.method == "ngram":  # The trie must hold an n-gram and the tokens that follow it.
            defaults["speculative_ngram_max_bfs_breadth"] = 1
            fixed["speculative_ngram_max_trie_depth"] = speculation.ngram_max + speculation.tokens
        else:
            defaults["speculative_eagle_topk"] = 1
            fixed |= {"speculative_draft_model_path": launch.drafter, "speculative_draft_load_format": "auto"}
            fixed["enable_draft_weights_cpu_backup"] = launch.on_gpu
    return defaults, fixed


def _config_changes(launch: EngineLaunch) -> dict[str, Any]:
    """Return the overrides of config.json, with the settings that SGLang reads under other names."""
    changes = {alias: launch.text_config[name] for name, alias in _ALIASES.items() if launch.text_config.get(name)}
    if changes and (launch.has_unused_towers or launch.reads_images):
        changes = {launch.text_config_key: changes}
    if launch.has_unused_towers:  # The option of this name takes fewer architectures than honour the key.
        changes["language_model_only"] = True
    return launch.config_changes | changes


def _validate(recipe: "Recipe") -> Iterator[str]:
    settings = recipe.rollout.engine
    if recipe.model.router_replay and "enable_return_routed_experts" in settings.options:
        yield "rollout.engine.options.enable_return_routed_experts cannot be set with model.router_replay"
    if not settings.speculation:
        return
    if recipe.rollout.sampling.filters or recipe.validation.sampling.filters:
        yield f"{_SPECULATION} in SGLang cannot go with top_k or top_p: it would report logprobs from before the filter"
    if settings.speculation.ngram_min != SpeculationSettings().ngram_min:
        yield f"{_SPECULATION}.ngram_min has no counterpart in SGLang"
    if settings.options.get("enable_deterministic_inference", True) is not True:
        yield f"{_SPECULATION} in SGLang needs enable_deterministic_inference, or it ignores the seeds"


def _check_device(settings: EngineSettings, capability: tuple[int, int] | None) -> None:
    if settings.speculation and capability is None:
        raise InputError("on a CPU SGLang checks drafts greedily, whatever the temperature", key=_SPECULATION)
    if settings.fp8 and capability and not (8, 9) <= capability < (10, 0):
        reason = "except on Ada and Hopper GPUs, SGLang repacks FP8 weights and cannot load them again"
        raise InputError(reason, key="rollout.engine.fp8", hint="Use vllm.")


SGLANG = EngineSpec(
    name="sglang",
    build=spec.build_external,
    validate=_validate,
    supports_images=True,
    returns_routes=True,
    fp8_scalings=("block",),
    speculation_methods=tuple(_METHODS),
    external=ExternalSpec(
        title="SGLang",
        version="1.0.1",
        driver_module="sglang_driver",
        arguments=_arguments,
        refused_options=_REFUSED_OPTIONS,
        memory_option="mem_fraction_static",
        memory_includes_activations=False,
        check_device=_check_device,
        variables={
            "SGLANG_HOST_IP": "127.0.0.1",  # Otherwise it finds its address by routing a socket to a public DNS server.
            "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1",
            "SGLANG_RETURN_ORIGINAL_LOGPROB": None,
        },
        # With these dumps, SGLang takes a minute to report a crash and buries the error.
        default_variables={"SGLANG_PYSPY_DUMP_BEFORE_CRASH": "0", "SGLANG_CUDA_COREDUMP_BEFORE_CRASH": "0"},
        cpu_driver_module="cpu.sglang_stand_ins",
        cpu_variables={"SGLANG_USE_CPU_ENGINE": "1", "SGLANG_MAMBA_CONV_DTYPE": "float32"},
        cpu_skipped_packages=("sgl-", "sglang-kernel", "timm", "tml", "modelscope", "py-spy", "outlines"),
    ),
)
