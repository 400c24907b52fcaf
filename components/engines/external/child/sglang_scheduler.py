"""What Pawl adds to each of SGLang's ranks, through its hooks for samplers and weight loaders."""

import pickle
from typing import Any

import torch
from sglang.srt.layers.sampler import Sampler, register_sampler_backend, sampling_from_probs_torch
from sglang.srt.managers.scheduler import run_scheduler_process
from sglang.srt.models.registry import ModelRegistry
from torch import Tensor

from .buckets import read_bucket
from .sglang_idefics import Idefics3Decoder

_JOINED: dict[str, tuple[Any, ...]] = {f"{part}_proj": ("qkv_proj", part) for part in "qkv"}
_JOINED |= {"gate_proj": ("gate_up_proj", 0), "up_proj": ("gate_up_proj", 1)}


class FilteringSampler(Sampler):
    """SGLang's own reports logprobs from before top-k and top-p, and takes top-p from before top-k."""

    def forward(self, logits_output: Any, sampling_info: Any, *rest: Any, **named: Any) -> Tensor:
        if sampling_info.facts.truncates and not sampling_info.facts.all_greedy:
            _filter(logits_output.next_token_logits, sampling_info)
        return super().forward(logits_output, sampling_info, *rest, **named)

    def _sample_from_probs(self, probs: Tensor, sampling_info: Any, positions: Tensor, _: bool) -> tuple[Tensor, None]:
        """One way to draw for every batch, or a request's tokens would depend on its neighbours' settings."""
        tokens = sampling_from_probs_torch(probs, sampling_info.sampling_seeds, positions)
        if sampling_info.facts.any_greedy:
            tokens = torch.where(sampling_info.top_ks == 1, probs.argmax(-1).to(tokens.dtype), tokens)
        return tokens, None


def _filter(logits: Tensor, sampling_info: Any) -> None:
    """In place. As in the trainer, equal logits are kept or removed together. A top-k of 1 is SGLang's greedy."""
    size, top_ks, top_ps = logits.shape[-1], sampling_info.top_ks[:, None].long(), sampling_info.top_ps[:, None]
    ranked = logits.sort(descending=True).values
    floor = ranked.gather(1, torch.where(top_ks == 1, size, top_ks.clamp(max=size)) - 1)
    if sampling_info.facts.need_top_p:
        probabilities = (ranked.masked_fill(ranked < floor, -torch.inf) / sampling_info.temperatures).softmax(-1)
        short_of_mass = (probabilities.cumsum(-1, dtype=torch.float64) < top_ps).sum(-1, keepdim=True)
        floor = torch.where(top_ps < 1, floor.maximum(ranked.gather(1, short_of_mass.clamp(max=size - 1))), floor)
    logits.masked_fill_(logits < floor, -torch.inf)


def load_bucket(model: Any, named_tensors: list[tuple[str, Tensor]]) -> None:
    """The one name says where the real tensors are."""
    ((description, _),) = named_tensors
    tensors = dict(read_bucket(pickle.loads(bytes.fromhex(description))))
    if any(kind.__name__ == "LlamaForCausalLM" for kind in type(model).__mro__):
        for name in [name for name in tensors if name.endswith(".weight_scale_inv")]:
            _load_scales(model, name, tensors.pop(name))
    model.load_weights(list(tensors.items()))


def _load_scales(model: Any, name: str, scales: Tensor) -> None:
    """Llama's loader gives the scales of FP8 blocks a name that its layers lack, and then passes over them."""
    parent, layer, leaf = name.rsplit(".", 2)
    joined, *part = _JOINED.get(layer, (layer,))
    parameter = model.get_parameter(f"{parent}.{joined}.{leaf}")
    parameter.weight_loader(parameter, scales, *part)


def run(*arguments: Any, **named: Any) -> None:
    register_sampler_backend("pytorch", FilteringSampler)  # The name that its deterministic mode insists on.
    ModelRegistry.models |= {f"{name}ForConditionalGeneration": Idefics3Decoder for name in ("Idefics3", "SmolVLM")}
    run_scheduler_process(*arguments, **named)
