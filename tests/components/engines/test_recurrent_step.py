"""The recurrent step against float64: the plain path, and the kernels in Triton's interpreter or on a GPU."""

import importlib.util
import weakref
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from pawl.components.engines.native import paged_attention, state_cache
from pawl.components.engines.native.kv_cache import LOCATION_COLUMNS, RECENT, SLOT, offsets_in_runs
from pawl.components.engines.native.recurrent_step import KernelRecurrentStep, PlainRecurrentStep, choose_step
from pawl.components.engines.native.state_cache import StateCache, state_bytes
from pawl.components.kernels.admission import Kernels, largest_error
from pawl.components.kernels.recurrence import RecurrentInputs, RecurrentLayer, RecurrentShape, RecurrentState
from tests.fake_device import in_fresh_process

CPU = torch.device("cpu")
SHAPES = {"delta": RecurrentShape("gated_delta", 4, 2, 12, 6, 4), "mamba": RecurrentShape("mamba2", 2, 1, 8, 20, 3)}
REAL_SHAPES = [RecurrentShape("gated_delta", 32, 16, 128, 128, 4), RecurrentShape("mamba2", 128, 8, 128, 64, 4)]
SLOTS, MOST_RECENT = np.array([3, 1]), 5
# The tokens that each of two sequences reads in a pass, and how many of them it keeps.
PASSES = [((1, 1), (1, 1)), ((3, 1), (1, 0)), ((2, 5), (2, 4)), ((1, 1), (1, 1)), ((4, 2), (4, 1)), ((1, 3), (1, 3))]
LIMITS = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


def one_token(layer, state, channels, time_step, strength):
    """Return the output and the next state of one sequence, as the papers write them."""
    shape, window = layer.shape, torch.cat([state.conv, channels[None]]).double()
    mixed = (window * layer.conv_weight.T).sum(0) + (0 if layer.conv_bias is None else layer.conv_bias)
    query, key, value = shape.split(mixed * mixed.sigmoid())
    query, key = (x.repeat_interleave(shape.heads // shape.key_heads, 0) for x in (query, key))
    memory, written = state.scan * (layer.decay_rate * time_step).double().exp()[:, None, None], value
    if shape.is_delta:
        query, key = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (query, key))
        query, written = query / shape.key_width**0.5, value - torch.einsum("hk,hkv->hv", key, memory)
    memory = memory + torch.einsum("hk,hv->hkv", key, written * strength[:, None])
    skipped = 0 if layer.skip is None else layer.skip[:, None] * value
    return torch.einsum("hk,hkv->hv", query, memory) + skipped, RecurrentState(window[1:], memory)


def error_against_float64(build, shape, dtype, device):
    """Each pass runs twice, as the capture of a graph does, and has an idle lane at its end."""
    cache, random = StateCache([shape] * 2, MOST_RECENT), torch.Generator().manual_seed(0)

    def normal(*size, dtype=dtype):
        return torch.randn(size, generator=random).to(device, dtype)

    bias, skip = (None, None) if shape.is_delta else (normal(shape.channels), normal(shape.heads))
    decay_rate = -torch.logspace(-2, 1.5, shape.heads, device=device)
    layer, step = RecurrentLayer(1, shape, normal(shape.channels, shape.taps), bias, decay_rate, skip), build(cache)
    states, results, expected = [], [], []
    for slot in SLOTS[::-1].tolist():  # The cache grows in between.
        cache.reserve(slot)
        scan = normal(2, shape.heads, shape.key_width, shape.value_width, dtype=torch.float32)
        cache.write(slot, state := RecurrentState(normal(2, shape.taps - 1, shape.channels), scan))
        states.insert(0, RecurrentState(*(x[1] for x in state)))
    for counts, kept in PASSES:
        cache.make_room(SLOTS, np.array(counts))
        locations = np.zeros((sum(counts) + 1, LOCATION_COLUMNS), dtype=np.int64)
        locations[:-1, SLOT] = SLOTS.repeat(counts)
        locations[:-1, RECENT] = cache.recent[SLOTS].repeat(counts) + offsets_in_runs(counts)
        gates = normal(2, len(locations), shape.heads, dtype=torch.float32).sigmoid()
        inputs = RecurrentInputs(normal(len(locations), shape.channels + 3)[:, 3:], *gates)
        step.prepare([*counts, 1])
        for _ in range(2):
            output = step.at(torch.tensor(locations, device=device))(layer, inputs)
        assert output.dtype == dtype and output.isfinite().all()
        results += output[:-1]
        tokens = zip(*inputs, strict=True)
        for row, state in enumerate(states):
            for number in range(1, counts[row] + 1):
                output, state = one_token(layer, state, *next(tokens))
                expected.append(output)
                states[row] = state if number == kept[row] else states[row]
        cache.recent[SLOTS] += kept
    results += [part[1] for slot in SLOTS for part in cache.read(slot)]
    return largest_error(results, [*expected, *(part for state in states for part in state)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", SHAPES)
def test_the_plain_step_is_exact_through_drafts_repeats_and_folds(name, dtype, device, monkeypatch):
    if dtype == torch.float32:  # Each slot is then folded by itself.
        monkeypatch.setitem(state_cache.FOLDED_BYTES, device.type, 1)
    assert error_against_float64(PlainRecurrentStep, SHAPES[name], dtype, device) < LIMITS[dtype]


def test_the_estimate_of_a_slot_is_its_size():
    cache, state = StateCache([SHAPES["delta"]] * 3, 16), RecurrentState.zeros(SHAPES["delta"], 3, torch.bfloat16, CPU)
    cache.reserve(4)
    cache.write(1, state)
    assert sum(x.nbytes for x in cache.slots) == 5 * state_bytes([SHAPES["delta"]] * 3, 2, 16)
    assert sum(x.nbytes for x in cache.read(1)) == pytest.approx(state_bytes([SHAPES["delta"]] * 3, 2), rel=0.02)


def test_a_growing_cache_frees_each_layer_before_it_copies_the_next(monkeypatch):
    cache, state = StateCache([SHAPES["delta"]] * 3, 16), RecurrentState.zeros(SHAPES["delta"], 3, torch.bfloat16, CPU)
    cache.reserve(1)
    cache.write(1, state)
    old, alive, cat = [weakref.ref(layer.memory) for layer in cache.slots], set(), torch.cat
    monkeypatch.setattr(torch, "cat", lambda parts: alive.add(sum(x() is not None for x in old)) or cat(parts))
    cache.reserve(2)
    assert alive == {3, 2, 1}


def _check_in_the_interpreter():
    from pawl.components.kernels import recurrent_decoding

    recurrent_decoding._STATE_CELLS, recurrent_decoding._CHANNEL_BLOCK = 128, 64  # Both are then split.
    for name, dtype in (("delta", torch.float32), ("mamba", torch.float32), ("mamba", torch.float16)):
        error = error_against_float64(lambda cache: KernelRecurrentStep(cache, CPU), SHAPES[name], dtype, CPU)
        assert error < LIMITS[dtype], (name, error)

    def without_decay(layer, *rest):
        return list_and_read(replace(layer, decay_rate=0 * layer.decay_rate), *rest)

    list_and_read, paged_attention.has_kernels = recurrent_decoding.list_and_read, lambda _: True
    kernels, cache = Kernels(torch.float32), StateCache([SHAPES["delta"]], MOST_RECENT)
    assert isinstance(choose_step(kernels, cache, CPU), KernelRecurrentStep) and not kernels.notes
    with mock.patch.object(recurrent_decoding, "list_and_read", without_decay):
        assert isinstance(choose_step(kernels, cache, CPU), PlainRecurrentStep)
    assert (
        len(kernels.notes) == 1 and "recurrent layers in decoding is not used, because its result" in kernels.notes[0]
    )


@pytest.mark.gpu_path
def test_the_interpreted_kernels_are_exact_and_wrong_ones_are_not_admitted(monkeypatch):
    pytest.importorskip("triton", "3.7", "an older interpreter cannot run a loop whose bounds are computed")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    in_fresh_process(_check_in_the_interpreter)


@needs_triton
@pytest.mark.gpu_path
@pytest.mark.parametrize("shape", REAL_SHAPES, ids=lambda shape: shape.rule)
def test_the_kernels_compile_for_an_h100(shape, compiled_for_h100):
    def zeros(*size):
        return torch.zeros(size, dtype=torch.bfloat16)

    bias, skip = (None, None) if shape.is_delta else (zeros(shape.channels), zeros(shape.heads))
    layer = RecurrentLayer(0, shape, zeros(shape.channels, shape.taps), bias, torch.zeros(shape.heads), skip)
    step = KernelRecurrentStep(StateCache([shape], 16), CPU).at(torch.zeros(8, 9, dtype=torch.int64))
    step(layer, RecurrentInputs(zeros(8, shape.channels), *torch.zeros(2, 8, shape.heads)))
    convolve, scan = compiled_for_h100
    assert convolve.asm["cubin"] and scan.asm["cubin"]
    assert "ld.global.v4.b32" in scan.asm["ptx"]  # The state is read 16 bytes at a time.


@needs_cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [*SHAPES.values(), *REAL_SHAPES], ids=str)
def test_the_kernels_on_cuda_are_exact_and_are_admitted(shape, dtype):
    device = torch.device("cuda")
    assert error_against_float64(lambda cache: KernelRecurrentStep(cache, device), shape, dtype, device) < LIMITS[dtype]
    assert isinstance(choose_step(Kernels(dtype), StateCache([shape], 16), device), KernelRecurrentStep)
