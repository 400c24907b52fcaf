"""The spec of vLLM. Its arguments are those of vLLM's `EngineArgs`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from pawl.components.config.engine import EngineSettings
from pawl.components.engines import spec
from pawl.components.engines.spec import CHILD_PACKAGE, Arguments, EngineLaunch, EngineSpec, ExternalSpec
from pawl.components.errors import InputError

if TYPE_CHECKING:
    from pawl.components.config.schema import Recipe

_CPU_CACHE_BYTES = 1 << 30
_REFUSED_OPTIONS = {
    "use model.name": "model model_weights hf_config_path revision",
    "use model.precision": "dtype",
    "use model.max_length": "max_model_len",
    "use model.trust_remote_code": "trust_remote_code",
    "use model.lora": "*lora*",
    "use rollout.engine.max_sequences": "max_num_seqs max_num_queued_*",
    "use rollout.engine.tensor_parallel": "tensor_parallel_size pipeline_parallel_size *_context_parallel_size",
    "use rollout.engine.replicas": "data_parallel_*",
    "use rollout.engine.fp8": "quantization*",
    "use rollout.engine.speculation": "speculative_config spec_*",
    "each request has a seed of its own": "seed",
    spec.SETS_DISTRIBUTION: "logprobs_mode *generation_config logits_processors masked_token_ids watermark_config "
    "hf_overrides disable_sliding_window diffusion_config",
    spec.DRIVES_ENGINE: "*tokenizer* worker_cls worker_extension_cls disable_log_stats stream_interval runner "
    "convert device_ids enable_sleep_mode sleep_preserve_* weight_transfer_config *mm_embeds limit_mm_* "
    "mm_processor_* language_model_only",
    spec.USES_NETWORK: "distributed_executor_backend nnodes node_rank master_* *_transfer_config *_events_config "
    "otlp_* kv_offloading_*",
}


def _arguments(settings: EngineSettings, launch: EngineLaunch) -> tuple[Arguments, Arguments]:
    defaults: Arguments = {"enable_prefix_caching": True, "use_tqdm_on_load": False}
    defaults["load_format"] = "dummy" if launch.awaits_weights else "auto"
    defaults["mamba_ssm_cache_dtype"] = "float32"  # In bfloat16 a recurrent state drifts from the trainer's.
    if not launch.on_gpu:
        defaults |= {"enforce_eager": True, "kv_cache_memory_bytes": _CPU_CACHE_BYTES}
        defaults |= {"kernel_config": {"enable_jit_warmup": False}}
    fixed: Arguments = {
        "model": launch.folder,
        "dtype": launch.dtype,
        "trust_remote_code": launch.trust_remote_code,
        "skip_tokenizer_init": not launch.reads_images,  # A vision-language model does not start without a tokenizer.
        "hf_overrides": launch.config_changes,
        "max_model_len": launch.max_length,
        "max_num_seqs": settings.max_sequences,
        "tensor_parallel_size": settings.tensor_parallel,
        "distributed_executor_backend": "mp" if settings.tensor_parallel > 1 else "uni",
        "logprobs_mode": "processed_logprobs",
        "generation_config": "vllm",
        "worker_extension_cls": f"{CHILD_PACKAGE}.vllm_worker.WeightReceiver",
        "enable_sleep_mode": launch.on_gpu,
        "disable_log_stats": settings.speculation is None,  # vLLM counts draft tokens only in these statistics.
    }
    if launch.returns_routes:
        fixed["enable_return_routed_experts"] = True
    if (tuning := "attn_temperature_tuning") in launch.text_config:  # vLLM would let the length decide it for Llama 4.
        fixed["override_generation_config"] = {tuning: launch.text_config[tuning]}
    if launch.adapter_rank:
        fixed |= {"enable_lora": True, "max_lora_rank": launch.adapter_rank}
        fixed["lora_target_modules"] = list(launch.adapter_targets)
    if launch.has_unused_towers:
        fixed["language_model_only"] = True
    if settings.fp8 and settings.fp8.kv_cache:  # Scales for a whole layer would go stale as the weights change.
        fixed["kv_cache_dtype"] = "fp8_per_token_head"
    if launch.reads_images:  # Images arrive as features, so vLLM builds no vision tower.
        limits = dict.fromkeys(("image", "video", "audio"), 0)
        fixed |= {"enable_mm_embeds": True, "limit_mm_per_prompt": limits, "mm_processor_cache_gb": 0}
        if launch.has_two_way_images:  # An image that was read in two passes would not see its own end.
            fixed["disable_chunked_mm_input"] = True
            defaults["max_num_batched_tokens"] = 8192  # vLLM then wants room for a whole video in one pass.
        fixed["worker_extension_cls"] = f"{CHILD_PACKAGE}.vllm_vision_worker.WeightReceiver"
    if speculation := settings.speculation:
        config: dict[str, Any] = {"method": speculation.method, "num_speculative_tokens": speculation.tokens}
        if speculation.method == "ngram":
            config |= {"prompt_lookup_min": speculation.ngram_min, "prompt_lookup_max": speculation.ngram_max}
        else:  # By default the draft model would inherit the policy's dummy weights.
            config |= {"model": launch.drafter, "draft_load_config": {"load_format": "auto"}}
            fixed["sleep_preserve_parameter_names"] = ["draft.*"]  # No weight update restores these after a sleep.
        fixed["speculative_config"] = config
    return defaults, fixed


def _validate(recipe: "Recipe") -> Iterator[str]:
    for section, sampling in (("rollout", recipe.rollout.sampling), ("validation", recipe.validation.sampling)):
        if sampling.temperature and not 0.01 <= sampling.temperature <= 2:
            yield f"{section}.temperature is outside the range that vLLM samples with, 0.01 to 2"
    fp8, options = recipe.rollout.engine.fp8, recipe.rollout.engine.options
    if fp8 and fp8.kv_cache and "kv_cache_dtype" in options:
        yield "rollout.engine.options.kv_cache_dtype cannot be set with rollout.engine.fp8.kv_cache"
    if recipe.model.router_replay:
        for name in sorted(options.keys() & {"enable_return_routed_experts", "aux_output_config"}):
            yield f"rollout.engine.options.{name} cannot be set with model.router_replay"
        if not options.get("enable_prefix_caching", True):
            yield "model.router_replay needs vLLM's enable_prefix_caching, since it keeps the routes with its prefixes"


def _check_device(settings: EngineSettings, capability: tuple[int, int] | None) -> None:
    if settings.fp8 and settings.fp8.kv_cache and capability and capability < (8, 9):
        raise InputError("vLLM's kernel for it needs an Ada GPU or a later one", key="rollout.engine.fp8.kv_cache")


VLLM = EngineSpec(
    name="vllm",
    build=spec.build_external,
    validate=_validate,
    supports_images=True,
    supports_two_way_images=True,
    returns_routes=True,
    fp8_scalings=("block", "mx"),
    supports_fp8_cache=True,
    speculation_methods=("ngram", "draft_model", "eagle", "eagle3"),
    external=ExternalSpec(
        title="vLLM",
        version="0.35.0",
        driver_module="vllm_driver",
        arguments=_arguments,
        refused_options=_REFUSED_OPTIONS,
        memory_option="gpu_memory_utilization",
        check_device=_check_device,
        variables={
            "VLLM_HOST_IP": "127.0.0.1",  # Otherwise it finds its address by routing a socket to a public DNS server.
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # The child is already a separate process.
            "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
        },
        default_variables={"VLLM_LOGGING_LEVEL": "WARNING"},
        extra_packages=("num2words",),  # vLLM loads SmolVLM's processor, which needs it.
        cpu_driver_module="cpu.vllm_stand_ins",
        cpu_variables={"VLLM_TARGET_DEVICE": "cpu", "VLLM_CPU_OMP_THREADS_BIND": "nobind"},
        cpu_skipped_packages=("fastsafetensors", "instanttensor", "tokenspeed"),
    ),
)
