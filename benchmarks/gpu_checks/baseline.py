"""Times the same GRPO steps in plain transformers: `generate`, padded batches and autocast over float32 weights."""

import math
import time
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, StoppingCriteriaList

from benchmarks.gpu_checks.setting import Metrics, Setting, ragged_step
from benchmarks.workload import Workload


def check(setting: Setting, metrics: Metrics) -> None:
    """Report the faster of two kinds of attention. Sampling uses a bfloat16 copy, which is faster than autocast."""
    device, workload = setting.device, setting.workload()
    policy, reference, sampler = (
        AutoModelForCausalLM.from_pretrained(workload.model, dtype=dtype).to(device)
        for dtype in (torch.float32, torch.bfloat16, torch.bfloat16)
    )
    optimizer = torch.optim.AdamW(policy.parameters(), workload.lr, fused=True)

    def step(prompts: list[list[int]], lengths: list[int], patience: float = math.inf) -> dict[str, float]:
        times = [_now(device)]
        sampler.load_state_dict(policy.state_dict())
        rows = _sample(sampler, [ids for ids in prompts for _ in range(workload.samples)], lengths, patience)
        times.append(_now(device))
        if times[1] - times[0] > patience:
            return {"seconds": times[1] - times[0], "given_up_while_sampling": True}
        _update(policy, reference, optimizer, rows, lengths, workload)
        times.append(_now(device))
        stages = dict(zip(("generate", "logprob and train"), (b - a for a, b in pairwise(times)), strict=True))
        return {"seconds": times[-1] - times[0], "trained_tokens": sum(lengths), **stages}

    prompts, lengths = ragged_step(workload, 1)
    steps = metrics["steps"] = {}
    torch.backends.cuda.enable_cudnn_sdp(False)
    step(prompts[:2], [4] * 2 * workload.samples)
    for has_cudnn in (False, True)[: 1 + (device.type == "cuda")]:
        torch.backends.cuda.enable_cudnn_sdp(has_cudnn)
        steps[f"cuDNN attention {'on' if has_cudnn else 'off'}"] = step(
            prompts, lengths, metrics.get("seconds_a_step", math.inf)
        )
        metrics["seconds_a_step"] = min(x["seconds"] for x in steps.values())
    assert all(x.isfinite().all() for x in policy.parameters()), "The baseline's weights are not finite."


def _now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def _sample(model: Any, prompts: list[list[int]], lengths: list[int], patience: float) -> list[list[int]]:
    """Return each prompt with its completion. No id in a prompt is 0, which pads them."""
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(row)) + row for row in prompts], device=model.device)
    ends = width + torch.tensor(lengths, device=model.device)
    stops = StoppingCriteriaList([lambda sampled, *_, **__: sampled.shape[1] >= ends])
    options = {"do_sample": True, "top_k": 0, "max_new_tokens": max(lengths), "pad_token_id": 0}
    sampled = model.generate(
        ids, attention_mask=ids != 0, stopping_criteria=stops, max_time=patience, **options
    ).tolist()
    return [x + row[width : width + length] for x, row, length in zip(prompts, sampled, lengths, strict=True)]


def _update(
    policy: Any, reference: Any, optimizer: Any, rows: list[list[int]], lengths: list[int], workload: Workload
) -> None:
    rewards = np.random.default_rng(0).random((len(rows) // workload.samples, workload.samples))
    normalised = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, keepdims=True) + 1e-6)
    advantages = torch.tensor(normalised.flatten(), device=policy.device, dtype=torch.float32)
    # Half of Pawl's budget with padding, as whole float32 logits and autocast's copies take the rest of the memory.
    size = max(1, workload.microbatch_tokens // 2 // max(map(len, rows)))
    for start in range(0, len(rows), size):
        own = slice(start, start + size)
        ends = torch.tensor([len(row) for row in rows[own]], device=policy.device)[:, None]
        width = max(map(len, rows[own]))
        ids = torch.tensor([row + [0] * (width - len(row)) for row in rows[own]], device=policy.device)
        places = torch.arange(1, width, device=policy.device)
        is_trained = (places < ends) & (places >= ends - ends.new_tensor(lengths[own])[:, None])
        with torch.no_grad():
            anchor = _logprobs(reference, ids)
        logprobs = _logprobs(policy, ids)
        ratio, drift, gains = (logprobs - logprobs.detach()).exp(), anchor - logprobs, advantages[own, None]
        terms = workload.kl_coef * (drift.expm1() - drift) - torch.min(ratio * gains, ratio.clamp(0.8, 1.2) * gains)
        ((terms * is_trained).sum() / sum(lengths)).backward()
    torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


def _logprobs(model: Any, ids: Tensor) -> Tensor:
    with torch.autocast(ids.device.type, torch.bfloat16):
        logits = model(input_ids=ids[:, :-1], use_cache=False).logits
    losses = torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), ids[:, 1:].flatten(), reduction="none")
    return -losses.view(len(ids), -1)
