"""Pawl's additions to each of SGLang's ranks, installed through its hooks for samplers and weight loaders."""

import pickle
from typing import Any

import torch
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.distributed.parallel_state import get_tp_group
from sglang.srt.layers.sampler import Sampler, register_sampler_backend, sampling_from_probs_torch
from sglang.srt.lora import lora
from sglang.srt.managers.scheduler import Scheduler, run_scheduler_process
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.models.registry import ModelRegistry
from torch import Tensor

from .buckets import read_bucket
from .sglang_idefics import Idefics3Decoder

_JOINED: dict[str, tuple[Any, ...]] = {f"{part}_proj": ("qkv_proj", part) for part in "qkv"}
_JOINED |= {"gate_proj": ("gate_up_proj", 0), "up_proj": ("gate_up_proj", 1)}
_LATENT_HALVES = ("q_a_proj", "kv_a_proj_with_mqa")


class FilteringSampler(Sampler):
    """A sampler that filters first. SGLang's reports logprobs from before top-k and top-p, and top-p ignores top-k."""

    def forward(self, logits_output: Any, sampling_info: Any, *rest: Any, **named: Any) -> Tensor:
        if sampling_info.facts.truncates and not sampling_info.facts.all_greedy:
            _filter(logits_output.next_token_logits, sampling_info)
        return super().forward(logits_output, sampling_info, *rest, **named)

    def _sample_from_probs(self, probs: Tensor, sampling_info: Any, positions: Tensor, _: bool) -> tuple[Tensor, None]:
        """Draw in the same way for every batch, or a request's tokens would depend on the other requests' settings."""
        tokens = sampling_from_probs_torch(probs, sampling_info.sampling_seeds, positions)
        if sampling_info.facts.any_greedy:
            tokens = torch.where(sampling_info.top_ks == 1, probs.argmax(-1).to(tokens.dtype), tokens)
        return tokens, None


class AdapterLoader(DefaultModelLoader):
    """A loader that reads an adapter's files, even if the model was started with random weights."""

    def __init__(self, _: Any) -> None:
        super().__init__(LoadConfig())


def _filter(logits: Tensor, sampling_info: Any) -> None:
    """Apply top-k and top-p in place. Equal logits stay or go together, as in the trainer. Top-k 1 means greedy."""
    size, top_ks, top_ps = logits.shape[-1], sampling_info.top_ks[:, None].long(), sampling_info.top_ps[:, None]
    ranked = logits.sort(descending=True).values
    floor = ranked.gather(1, torch.where(top_ks == 1, size, top_ks.clamp(max=size)) - 1)
    if sampling_info.facts.need_top_p:
        probabilities = (ranked.masked_fill(ranked < floor, -torch.inf) / sampling_info.temperatures).softmax(-1)
        short_of_mass = (probabilities.cumsum(-1, dtype=torch.float64) < top_ps).sum(-1, keepdim=True)
        floor = torch.where(top_ps < 1, floor.maximum(ranked.gather(1, short_of_mass.clamp(max=size - 1))), floor)
    logits.masked_fill_(logits < floor, -torch.inf)


def load_bucket(model: Any, named_tensors: list[tuple[str, Tensor]]) -> None:
    """Load a bucket of weights. SGLang passes one empty tensor, whose name encodes where the real tensors are."""
    ((description, _),) = named_tensors
    tensors = dict(read_bucket(pickle.loads(bytes.fromhex(description)), get_tp_group()))
    if any(kind.__name__ == "LlamaForCausalLM" for kind in type(model).__mro__):
        for name in [name for name in tensors if name.endswith(".weight_scale_inv")]:
            _load_scales(model, name, tensors.pop(name))
    if type(model).__name__ == "Glm4MoeLiteForCausalLM" and model.config.q_lora_rank:
        for name in [name for name in tensors if name.split(".")[-2] in _LATENT_HALVES]:
            _load_latent_half(model, name, tensors.pop(name))
    model.load_weights(list(tensors.items()))
    if any(name.endswith(".router.scale") for name in tensors):
        for module in model.modules():
            if hasattr(module, "fuse_scale"):  # Gemma 4's routers would keep the scale of their first pass.
                module.fuse_scale()


def _load_latent_half(model: Any, name: str, tensor: Tensor) -> None:
    """Load one of two joined projections directly, since GLM 4.7 Flash's loader drops one that comes alone."""
    parent, layer, leaf = name.rsplit(".", 2)
    joined = model.get_parameter(f"{parent}.fused_qkv_a_proj_with_mqa.{leaf}").data
    joined.narrow(0, 0 if layer == _LATENT_HALVES[0] else -len(tensor), len(tensor)).copy_(tensor)


def _load_scales(model: Any, name: str, scales: Tensor) -> None:
    """Load FP8 block scales directly, since SGLang's Llama loader misnames them and then skips them."""
    parent, layer, leaf = name.rsplit(".", 2)
    joined, *part = _JOINED.get(layer, (layer,))
    parameter = model.get_parameter(f"{parent}.{joined}.{leaf}")
    parameter.weight_loader(parameter, scales, *part)


def _state_with_gpu_peak(scheduler: Any, request: Any) -> Any:
    """Add the peak GPU memory to a rank's internal state, since SGLang allows no new calls to its ranks."""
    answer = scheduler.internal_state.get_internal_state(request)
    if torch.cuda.is_initialized():
        answer.internal_state["pawl_gpu_peak"] = torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
    return answer


def run(*arguments: Any, **named: Any) -> None:
    register_sampler_backend("pytorch", FilteringSampler)  # The name that its deterministic mode insists on.
    ModelRegistry.models |= {f"{name}ForConditionalGeneration": Idefics3Decoder for name in ("Idefics3", "SmolVLM")}
    Scheduler.get_internal_state = _state_with_gpu_peak
    lora.DefaultModelLoader = AdapterLoader
    run_scheduler_process(*arguments, **named)
