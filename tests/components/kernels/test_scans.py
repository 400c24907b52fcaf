"""Recurrent layers over trees, against the rule for one token in float64."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.functional import silu

from pawl.components.kernels import admission, library_scans, scan
from pawl.components.kernels.admission import Kernels, choose_scan_kernels, largest_error
from pawl.components.kernels.forest_scan import ForestScan
from pawl.components.kernels.library_scans import LibraryKernel
from pawl.components.kernels.recurrence import RecurrentInputs, RecurrentLayer, RecurrentShape, RecurrentState
from pawl.components.packing import forest as planning
from pawl.components.packing.forest import Forest, schedule
from pawl.components.packing.tree import build_tree

CPU = torch.device("cpu")
SHAPES = {"delta": RecurrentShape("gated_delta", 4, 2, 8, 6, 4), "mamba": RecurrentShape("mamba2", 6, 2, 8, 5, 3)}


def random_forest(seed, size=90):
    """Runs from three initial states that fork anywhere, with ends at leaves, at forks and within runs."""
    random = np.random.default_rng(seed)
    forks = (random.random(size) * (np.arange(size) + 3)).astype(int) - 3
    return Forest(np.where(random.random(size) < 0.12, forks, np.arange(size) - 1), random.integers(size, size=5))


def random_tensors(shape, tokens, dtype):
    torch.manual_seed(0)
    rounded = [torch.randn(tokens, shape.channels), torch.randn(3, shape.taps - 1, shape.channels)]
    rounded += [torch.randn(shape.channels, shape.taps) / 2, torch.randn(shape.channels), torch.randn(shape.heads)]
    state, rates = torch.randn(3, shape.heads, shape.key_width, shape.value_width), torch.linspace(-5, 4, shape.heads)
    return [*(x.to(dtype) for x in rounded), state, -rates.exp(), *torch.rand(2, tokens, shape.heads)]


def as_arguments(shape, channels, conv, weight, bias, skip, state, rates, time_step, strength):
    layer = RecurrentLayer(0, shape, weight, bias, rates, skip)
    return layer, RecurrentInputs(channels, time_step, strength), RecurrentState(conv, state)


def token_by_token(forest, layer, inputs, initial):
    shape, outputs, states = layer.shape, [], []
    for token, parent in enumerate(forest.parents):
        recent, state = states[parent] if parent >= 0 else (x[~parent] for x in initial)
        window = torch.cat([recent, inputs.channels[token, None]])
        query, key, value = shape.split(silu((window.T * layer.conv_weight).sum(1) + layer.conv_bias))
        query, key = (x.repeat_interleave(shape.heads // shape.key_heads, 0) for x in (query, key))
        state, error = state * (layer.decay_rate * inputs.time_step[token]).exp()[:, None, None], value
        if shape.is_delta:
            query, key = (x / (x.square().sum(1, keepdim=True) + 1e-6).sqrt() for x in (query, key))
            query, error = query / shape.key_width**0.5, value - (key[:, :, None] * state).sum(1)
        state = state + key[:, :, None] * (inputs.strength[token, :, None] * error)[:, None]
        outputs.append((query[:, :, None] * state).sum(1) + layer.skip[:, None] * value)
        states.append((window[1:], state))
    return torch.stack(outputs), RecurrentState(*map(torch.stack, zip(*(states[x] for x in forest.ends), strict=True)))


def with_gradients(function, shape, tensors):
    leaves = [x.detach().requires_grad_() for x in tensors]
    output, state = function(*as_arguments(shape, *leaves))
    weights = [torch.randn(x.shape, generator=torch.manual_seed(1)).bfloat16().to(x) for x in (output, *state)]
    return [x.cpu() for x in (output, *state, *torch.autograd.grad([output, *state], leaves, weights))]


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-5), (torch.bfloat16, 3e-2)])
@pytest.mark.parametrize("in_small_pieces", [False, True])
@pytest.mark.parametrize("name", SHAPES)
def test_outputs_states_and_all_gradients_follow_the_rule(name, in_small_pieces, dtype, limit, device, monkeypatch):
    if in_small_pieces:
        monkeypatch.setattr(planning, "CHUNK", 8)
        monkeypatch.setattr(planning, "SHORTEST_FORKED_RUN", 3)
        monkeypatch.setattr(scan, "_CHUNKS_AT_ONCE", 2)
    shape, forest = SHAPES[name], Forest.of_runs([37, 1, 20]) if dtype == torch.bfloat16 else random_forest(0)
    tensors = random_tensors(shape, len(forest.parents), dtype)
    got = with_gradients(ForestScan(forest), shape, [x.to(device) for x in tensors])
    expected = with_gradients(lambda *x: token_by_token(forest, *x), shape, [x.double() for x in tensors])
    assert largest_error(got, expected) < limit


@pytest.mark.parametrize("name", SHAPES)
def test_the_tiny_gradient_of_a_fast_decay_is_not_lost_in_rounding(name):
    shape, forest = SHAPES[name], Forest.of_runs([70])
    *others, rates, time_step, strength = random_tensors(shape, 70, torch.float32)
    tensors = [*others, torch.full_like(rates, -10), time_step / 4 + 1, strength]
    expected = with_gradients(lambda *x: token_by_token(forest, *x), shape, [x.double() for x in tensors])
    assert largest_error(with_gradients(ForestScan(forest), shape, tensors), expected) < 1e-4


@pytest.mark.families
@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-4), (torch.bfloat16, 5e-2)])
@pytest.mark.parametrize("name", SHAPES)
def test_a_long_run_with_repeated_tokens_is_exact_in_heads_that_forget_at_once_or_never(name, dtype, limit):
    shape, forest = SHAPES[name], Forest.of_runs([2500])
    channels, *others, rates, time_step, strength = random_tensors(shape, 2500, dtype)
    channels[1000:1500], strength[1000:1500] = channels[0], 0.999  # Equal keys are the delta rule's hardest case.
    tensors = [channels, *others, -torch.logspace(-6, 4, len(rates)), time_step, strength]
    output, state = ForestScan(forest)(*as_arguments(shape, *tensors))
    expected, expected_state = token_by_token(forest, *as_arguments(shape, *(x.double() for x in tensors)))
    by_head = [[*x.unbind(1), *final.scan[0]] for x, final in ((output, state), (expected, expected_state))]
    assert largest_error(*by_head) < limit


@pytest.mark.parametrize("seed", range(5))
def test_any_forest_is_read_rightly(seed):
    forest, shape = random_forest(seed, 40 * seed) if seed else Forest.of_runs([150, 3, 70]), SHAPES["delta"]
    arguments = as_arguments(shape, *random_tensors(shape, len(forest.parents), torch.float32))
    (output, state), (expected, expected_state) = ForestScan(forest)(*arguments), token_by_token(forest, *arguments)
    assert largest_error([output, *state], [expected, *expected_state]) < 1e-5


def test_worked_examples_prompts_and_samples_are_each_read_in_one_batch():
    random = np.random.default_rng(0)
    prompts = [np.append(np.arange(300), np.full(length, length)) for length in (60, 64, 70, 72)]
    samples = [np.append(x, random.integers(3, size=64)) for x in prompts for _ in range(8)]  # Some begin alike.
    depths = schedule(Forest.of_tree(build_tree(samples))).depths
    assert [[batch.tokens.shape for batch in depth] for depth in depths] == [[(1, 320)], [(4, 80)], [(32, 64)]]


def test_runs_of_very_unequal_length_are_little_padded():
    lengths = np.geomspace(10, 8000, 64).astype(int)
    (batches,) = schedule(Forest.of_runs(lengths)).depths
    assert len(batches) < 16 and sum(batch.tokens.size for batch in batches) < 1.3 * lengths.sum()


def test_a_scan_keeps_little_more_than_its_inputs_for_the_backward_pass():
    shape, kept = RecurrentShape("gated_delta", 2, 2, 64, 64, 4), {}
    tensors = [x.requires_grad_() for x in random_tensors(shape, 1024, torch.bfloat16)]

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        output, _ = ForestScan(Forest.of_runs([1024]))(*as_arguments(shape, *tensors))
    assert output.requires_grad and sum(kept.values()) < 3.3 * tensors[0].nbytes


def _with_no_gradient_for_the_first_state(layer, inputs, state):
    return scan.chunked_scan(layer, inputs, state.detach() + 0 * state)


def _with_no_gradient_from_the_final_state(layer, inputs, state):
    output, final = scan.chunked_scan(layer, inputs, state)
    return output, final.detach() + 0 * final


@pytest.mark.parametrize("name", SHAPES)
def test_the_first_right_kernel_is_chosen_and_those_that_break_a_fork_are_refused(name, monkeypatch):
    def right(layer, inputs, state):
        return scan.chunked_scan(layer, inputs, state)

    offered = [LibraryKernel("no_such_module", "absent", right)]
    offered += [LibraryKernel("torch", "a", _with_no_gradient_for_the_first_state)]
    offered += [LibraryKernel("torch", "b", _with_no_gradient_from_the_final_state), LibraryKernel("torch", "c", right)]
    flipped = LibraryKernel("torch", "d", lambda window, weight, bias: scan.convolve(window, weight.flip(1), bias))
    monkeypatch.setattr(admission, "_has_library_kernels", lambda _: True)
    monkeypatch.setitem(library_scans.SCANS, SHAPES[name].rule, offered)
    monkeypatch.setattr(library_scans, "CONVOLUTIONS", [flipped])
    kernels = Kernels(torch.bfloat16)
    assert choose_scan_kernels(kernels, [SHAPES[name]] * 2, CPU) == scan.PLAIN._replace(scan=right)
    assert [note.split(" from ")[1][0] for note in kernels.notes if "its result differs" in note] == ["d", "a", "b"]

    monkeypatch.setitem(library_scans.SCANS, SHAPES[name].rule, offered[:1])
    assert choose_scan_kernels(kernels, [SHAPES[name]], CPU) == scan.PLAIN
    assert any("pawl-rl[hybrid]" in note for note in kernels.notes)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("name", SHAPES)
def test_the_installed_kernels_on_cuda_are_admitted(name):
    pytest.importorskip("fla")
    kernels, shape = Kernels(torch.bfloat16), replace(SHAPES[name], key_width=128, value_width=64, taps=4)
    assert not set(choose_scan_kernels(kernels, [shape], torch.device("cuda"))) & set(scan.PLAIN)
    assert not kernels.notes
