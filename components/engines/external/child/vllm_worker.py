"""The worker extension that vLLM adds to each rank: vLLM's `reload_weights`, split up to load bucket by bucket."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed.parallel_state import get_tp_group
from vllm.model_executor.model_loader.reload import finish_reload, start_reload
from vllm.v1.worker.extensible_kv_cache import kv_cache_lent_for_weight_update

from .buckets import read_bucket

_GPT_OSS = "GptOssForCausalLM"
_GPT_OSS_EXPERTS = {
    "gate_up_proj": "w13_weight",
    "gate_up_proj_bias": "w13_bias",
    "down_proj": "w2_weight",
    "down_proj_bias": "w2_bias",
}


class WeightReceiver:
    """Methods for weight updates, during which each layer repacks a checkpoint's tensors into its existing memory."""

    @torch.no_grad()
    def pawl_begin_update(self: Any) -> None:
        model = self.model_runner.get_model()
        with set_current_vllm_config(self.vllm_config):
            start_reload(model)
        # The cache holds nothing to keep: no request is running, and the update ends by forgetting all prefixes.
        loan = kv_cache_lent_for_weight_update(_extensible_cache(self), model, reclaimable=True, fail_if_short=False)
        self._weight_update_kv_cache_loan.enter_context(loan)

    @torch.no_grad()
    def pawl_load(self: Any, bucket: dict[str, Any]) -> None:
        with set_current_vllm_config(self.vllm_config):
            model, tensors = self.model_runner.get_model(), read_bucket(bucket, get_tp_group())
            model.load_weights(_one_expert_at_a_time(tensors) if type(model).__name__ == _GPT_OSS else tensors)

    @torch.no_grad()
    def pawl_end_update(self: Any) -> None:
        with self._weight_update_kv_cache_loan, set_current_vllm_config(self.vllm_config):
            finish_reload(self.model_runner.get_model(), self.model_config, self.device)
        self.model_runner.on_target_weights_replaced()

    def pawl_take_gpu_peak(self: Any) -> int:
        peak, cache = torch.cuda.max_memory_allocated(self.device), _extensible_cache(self)
        torch.cuda.reset_peak_memory_stats(self.device)
        return peak + (0 if cache is None else cache.physical_bytes)


def _one_expert_at_a_time(tensors: Iterable[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
    """Split gpt-oss's stacked experts. vLLM copies a stack straight into a parameter that an update has set aside."""
    for name, tensor in tensors:
        parent, _, leaf = name.rpartition(".")
        if leaf in _GPT_OSS_EXPERTS:
            yield from ((f"{parent}.{number}.{_GPT_OSS_EXPERTS[leaf]}", x) for number, x in enumerate(tensor))
        else:
            yield name, tensor


def _extensible_cache(worker: Any) -> Any:
    """Return the KV cache that vLLM maps outside torch's allocator, or None if the cache is an ordinary one."""
    return getattr(worker.model_runner, "extensible_kv_cache", None)
