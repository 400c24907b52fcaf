"""Paged attention against float64: the plain path, and the kernel in Triton's interpreter or on a GPU."""

import importlib.util
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from pawl.components.engines.native import paged_attention
from pawl.components.engines.native.kv_cache import PAGE_TOKENS, Pages, pages_for
from pawl.components.engines.native.paged_attention import KernelPagedAttention, PlainPagedAttention, choose_attention
from pawl.components.kernels.admission import Kernels, largest_error
from pawl.components.kernels.attention_hook import AttentionShape, LayerRule
from tests.fake_device import in_fresh_process

CPU = torch.device("cpu")
SHAPES = {
    "grouped": AttentionShape(6, 2, 64, 64, LayerRule(0.125, None, None)),
    "window": AttentionShape(2, 2, 32, 32, LayerRule(0.2, 70, None)),
    "capped": AttentionShape(2, 1, 16, 16, LayerRule(0.25, 3, 5.0)),
    "odd widths": AttentionShape(7, 1, 24, 40, LayerRule(0.2, None, None)),
    "chunks": AttentionShape(2, 1, 16, 16, LayerRule(0.25, None, None, chunk=97)),  # One token begins its chunk.
    "sinks": AttentionShape(4, 2, 16, 16, LayerRule(0.25, 70, None), has_sinks=True),
}
SEQUENCES = [(1, 0), (64, 0), (70, 63), (130, 64), (5, 200)]  # The prompt's length, and the new token's age.
LIMITS = {torch.float32: 1e-3, torch.float16: 2e-3, torch.bfloat16: 6e-3}  # Rounded scores would give about 1.

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


def error_against_float64(attention, shape, dtype, device):
    """Without a cap or sinks, q.k is above 10,000, as in Qwen2's first layers. Unused slots hold large values."""
    random, rule = np.random.default_rng(0), shape.rule
    capacity = 1 + sum(pages_for(length) + pages_for(age + 1) for length, age in SEQUENCES)
    is_small = rule.softcap or shape.has_sinks
    if shape.has_sinks:
        rule = replace(rule, sinks=torch.tensor([-200, 2, 5, 7]).to(device, dtype))
    bias = 0 if is_small else 25 * random.choice([-1, 1], shape.key_width)
    keys = torch.full((capacity, PAGE_TOKENS, shape.key_heads, shape.key_width), 99, dtype=dtype)
    values = torch.full((capacity, PAGE_TOKENS, shape.key_heads, shape.value_width), 99, dtype=dtype)
    table, places, inputs, expected = [0, *random.permutation(capacity - 1) + 1], [], [], []
    start = 1
    for length, age in SEQUENCES:
        query = torch.tensor(random.normal(size=(shape.heads, shape.key_width)) + bias).to(dtype)
        spread = 1 if is_small else 0.05
        key = torch.tensor(random.normal(size=(length + age + 1, *keys.shape[2:])) * spread + bias).to(dtype)
        value = torch.tensor(random.normal(size=(length + age + 1, *values.shape[2:]))).to(dtype)
        slots = np.concatenate([np.arange(length), pages_for(length) * PAGE_TOKENS + np.arange(age)])
        cells = np.array(table)[start + slots // PAGE_TOKENS], slots % PAGE_TOKENS
        keys[cells], values[cells] = key[:-1], value[:-1]
        places.append((start, length, age, length + age))
        inputs.append((query, key[-1], value[-1]))
        start += pages_for(length) + pages_for(age + 1)

        reach = 1 + (length + age) % rule.chunk if rule.chunk else rule.window or len(key)
        seen = (x[-reach:].double() for x in (key, value))
        key, value = (x.repeat_interleave(shape.heads // shape.key_heads, 1) for x in seen)
        scores = rule.capped(torch.einsum("hd,thd->ht", query.double(), key) * rule.scale)
        total = scores.logsumexp(-1) if rule.sinks is None else scores.logsumexp(-1).logaddexp(rule.sinks.cpu())
        expected.append(torch.einsum("ht,thd->hd", (scores - total[:, None]).exp(), value))

    attention.cache.reserve(capacity - 1)
    stored = Pages(keys.permute(0, 2, 3, 1).to(device), values.transpose(1, 2).to(device))
    attention.cache.write(0, torch.arange(capacity, device=device), stored)
    attention.prepare(torch.tensor(table, device=device), 5 * PAGE_TOKENS)
    query, key, value = (torch.stack(part, 1).to(device) for part in zip(*inputs, strict=True))
    output = attention.at(torch.tensor(places, device=device))(query, key, value, rule)
    assert output.dtype == dtype
    return largest_error(output.cpu(), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", SHAPES)
def test_the_plain_path_keeps_large_scores_exact(name, dtype, device):
    assert error_against_float64(PlainPagedAttention(), SHAPES[name], dtype, device) < LIMITS[dtype]


def _check_in_the_interpreter():
    from pawl.components.kernels import paged_decoding

    for dtype, splits in ((torch.float32, 1), (torch.float16, 4)):  # The interpreter cannot multiply bfloat16.
        for name, shape in SHAPES.items():
            with mock.patch.object(paged_decoding, "_MOST_SPLITS", splits):
                assert error_against_float64(KernelPagedAttention(1, CPU), shape, dtype, CPU) < LIMITS[dtype], name

    def choose(kernels, name="window"):
        return choose_attention(kernels, [SHAPES[name]] * 2, CPU)

    def with_the_plainest_rule(query, key, value, rule, *rest):
        return store_and_attend(query, key, value, LayerRule(rule.scale, None, None), *rest)

    def without_sinks(query, key, value, rule, *rest):
        return store_and_attend(query, key, value, replace(rule, sinks=None), *rest)

    store_and_attend, paged_attention.has_kernels = paged_decoding.store_and_attend, lambda _: True
    paged_decoding._MOST_SPLITS = 2
    for name, fault in {
        "window": with_the_plainest_rule,
        "chunks": with_the_plainest_rule,
        "sinks": without_sinks,
    }.items():
        kernels = Kernels(torch.float32)
        assert isinstance(choose(kernels, name), KernelPagedAttention) and not kernels.notes
        kernels._tolerance = Kernels(torch.bfloat16)._tolerance
        with mock.patch.object(paged_decoding, "store_and_attend", fault):
            assert isinstance(choose(kernels, name), PlainPagedAttention)
        assert len(kernels.notes) == 1 and "attention in decoding is not used, because its result" in kernels.notes[0]
    failing = mock.patch.object(paged_decoding, "store_and_attend", side_effect=torch.OutOfMemoryError("out of memory"))
    with failing, pytest.raises(torch.OutOfMemoryError):
        choose(kernels)


@pytest.mark.gpu_path
def test_the_interpreted_kernel_is_exact_and_a_wrong_one_is_not_admitted(monkeypatch):
    pytest.importorskip("triton", "3.7", "an older interpreter cannot run a loop whose bounds are computed")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    in_fresh_process(_check_in_the_interpreter)


@needs_triton
@pytest.mark.parametrize(("dtype", "width", "cap"), [(torch.bfloat16, 128, None), (torch.float32, 32, 50.0)])
def test_the_kernels_compile_for_an_h100(dtype, width, cap, compiled_for_h100):
    built = compiled_for_h100
    query, key = (torch.zeros(8, heads, width, dtype=dtype).transpose(0, 1) for heads in (12, 2))
    rule = LayerRule(0.1, None, cap, sinks=None if cap else torch.zeros(12, dtype=dtype))
    KernelPagedAttention(1, CPU).at(torch.zeros(8, 9, dtype=torch.int64))(query, key, key, rule)
    _, attend, _ = built
    assert all(x.asm["cubin"] and x.metadata.shared <= 227 << 10 for x in built)
    if dtype == torch.bfloat16:  # Tensor cores, and pages that are fetched ahead, 16 bytes at a time.
        assert "mma.sync" in attend.asm["ptx"] and "cp.async.cg" in attend.asm["ptx"]
        assert attend.metadata.shared <= 99 << 10  # What the smaller GPUs since Ampere have.


@needs_cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", SHAPES)
def test_the_kernel_on_cuda_keeps_large_scores_exact_and_is_admitted(name, dtype):
    device, shape = torch.device("cuda"), SHAPES[name]
    assert error_against_float64(KernelPagedAttention(1, device), shape, dtype, device) < LIMITS[dtype]
    assert isinstance(choose_attention(Kernels(dtype), [shape], device), KernelPagedAttention)
