"""Compares each kernel with float32, using large queries and keys, on the shapes of several families' layers."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch

from benchmarks.gpu_checks.setting import Metrics, Setting, refusals
from pawl.components.core.hardware import to_device
from pawl.components.engines.native.kv_cache import LOCATION_COLUMNS, RECENT, SLOT
from pawl.components.engines.native.paged_attention import choose_attention
from pawl.components.engines.native.recurrent_layers import choose_recurrence
from pawl.components.engines.native.recurrent_step import PlainRecurrentStep
from pawl.components.engines.native.state_cache import RECENT_TOKENS, StateCache
from pawl.components.kernels import pointwise
from pawl.components.kernels.admission import (
    Kernels,
    Results,
    choose_pass_kernels,
    compare_head,
    compare_pointwise,
    compare_scan,
    compare_tree_attention,
)
from pawl.components.kernels.attention_hook import AttentionShape, LayerRule
from pawl.components.kernels.blocked_attention import BlockedAttention
from pawl.components.kernels.forest_scan import ForestScan
from pawl.components.kernels.fused_head import LogitRule, PlainRows
from pawl.components.kernels.recurrence import RecurrentInputs, RecurrentLayer, RecurrentShape, RecurrentState
from pawl.components.kernels.scan import PLAIN
from pawl.components.packing.forest import Forest

# The attention, the vocabulary, and the cap on logits.
_FAMILIES = {
    "Qwen3 8B": (AttentionShape(32, 8, 128, 128, LayerRule(128**-0.5, None, None)), 151936, None),
    "SmolLM2 135M": (AttentionShape(9, 3, 64, 64, LayerRule(0.125, None, None)), 49152, None),
    "Gemma 2 2B, with a short window": (AttentionShape(8, 4, 256, 256, LayerRule(1 / 16, 200, 50.0)), 256000, 30.0),
    "gpt-oss 20B": (AttentionShape(64, 8, 64, 64, LayerRule(0.125, 128, None), has_sinks=True), 201088, None),
    "Llama 4, with short chunks": (
        AttentionShape(40, 8, 128, 128, LayerRule(128**-0.5, None, None, 200)),
        202048,
        None,
    ),
}
_RECURRENT = {
    "Qwen3.5 9B": RecurrentShape("gated_delta", 32, 16, 128, 128, 4),
    "Nemotron-H 8B": RecurrentShape("mamba2", 128, 8, 128, 64, 4),
}


def check(setting: Setting, metrics: Metrics) -> None:
    """Check the plain kernels too, since a GPU falls back on them. A CPU has no others."""
    device, dtype, notes = setting.device, torch.bfloat16, []
    for name, (shape, vocab, cap) in _FAMILIES.items():
        if device.type == "cpu":  # With fewer heads and a smaller vocabulary, it takes seconds.
            shape, vocab = replace(shape, heads=shape.heads // shape.key_heads, key_heads=1), vocab // 16
        kernels, rule = Kernels(dtype), LogitRule(1.0, cap, 0.7)
        plain = {
            "plain attention": partial(compare_tree_attention, BlockedAttention, shape),
            "plain head": partial(compare_head, PlainRows(), vocab, rule),
            "plain norms and activations": partial(compare_pointwise, pointwise.EAGER, 1024),
        }
        for kernel, compare in plain.items():
            kernels.admit(kernel, partial(compare, dtype, device))
        choose_pass_kernels(kernels, [shape], vocab, 1.0, cap, device)
        choose_attention(kernels, [shape], device)
        metrics[name] = kernels.errors
        notes += [f"{name}: {note}" for note in kernels.notes]
    for name, full in _RECURRENT.items():
        layer, kernels = replace(full, heads=2, key_heads=1) if device.type == "cpu" else full, Kernels(dtype)
        kernels.admit("plain scans", partial(compare_scan, PLAIN, layer, dtype, device))
        kernels.admit("plain recurrent steps", partial(_compare_steps_with_scan, layer, dtype, device))
        choose_recurrence(kernels, [layer], device)
        metrics[name] = kernels.errors
        notes += [f"{name}: {note}" for note in refusals(kernels)]
    assert not notes, " ".join(notes)


@torch.no_grad()
def _compare_steps_with_scan(shape: RecurrentShape, dtype: torch.dtype, device: torch.device) -> Results:
    """Decode tokens one at a time, through two folds of the state cache, and scan the same tokens in float32."""
    tokens, random = 2 * RECENT_TOKENS + 3, torch.Generator().manual_seed(0)
    weight, channels = (
        torch.randn(x, generator=random).to(device, dtype)
        for x in [(shape.channels, shape.taps), (tokens, shape.channels)]
    )
    gates = torch.rand(2, tokens, shape.heads, generator=random).to(device)
    layer = RecurrentLayer(0, shape, weight, None, -torch.logspace(-2, 0, shape.heads, device=device))
    cache, slots, outputs = StateCache([shape], RECENT_TOKENS), np.ones(1, dtype=np.int64), []
    step, locations = PlainRecurrentStep(cache), np.zeros((1, LOCATION_COLUMNS), dtype=np.int64)
    cache.reserve(1)
    cache.write(1, RecurrentState.zeros(shape, 1, dtype, device))
    for inputs in zip(channels.split(1), *(x.split(1) for x in gates), strict=True):
        cache.make_room(slots, np.ones_like(slots))
        locations[:, [RECENT, SLOT]] = cache.recent[1], 1
        step.prepare([1])
        outputs.append(step.at(to_device(locations, device))(layer, RecurrentInputs(*inputs)))
        cache.recent[1] += 1
    expected, state = ForestScan(Forest.of_runs([tokens]))(layer, RecurrentInputs(channels.float(), *gates))
    return [torch.cat(outputs), *cache.read(1)], [expected, *state]
