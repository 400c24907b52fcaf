"""The kernels of a training pass against float64: plain, in Triton's interpreter, compiled for an H100 or on a GPU."""

import copy
import importlib.util
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import create_mask, flex_attention

from pawl.components.kernels import blocked_attention, flex_tree, fused_head, pointwise
from pawl.components.kernels.admission import (
    Kernels,
    choose_pass_kernels,
    compare_head,
    compare_pointwise,
    compare_tree_attention,
    largest_error,
    use_pointwise_kernels,
)
from pawl.components.kernels.attention_hook import AttentionShape, LayerRule
from pawl.components.kernels.blocked_attention import BlockedAttention
from pawl.components.kernels.flex_tree import FlexTreeAttention
from pawl.components.kernels.fused_head import LogitRule, PlainRows, logprobs_and_entropy
from pawl.components.packing.tree import TreeRow, build_tree
from tests.fake_device import in_fresh_process
from tests.tiny import SHARING, tiny_module

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
SHAPES = {
    "grouped": AttentionShape(6, 2, 64, 64, LayerRule(0.125, None, None)),
    "window": AttentionShape(2, 2, 32, 16, LayerRule(0.2, 70, None)),
    "capped": AttentionShape(2, 1, 16, 16, LayerRule(0.25, 200, 5.0)),
    "chunks": AttentionShape(2, 1, 16, 16, LayerRule(0.25, None, None, chunk=50)),
    "sinks": AttentionShape(4, 2, 16, 16, LayerRule(0.25, 20, None), has_sinks=True),
}
RULES = [LogitRule(), LogitRule(0.5, 7.0, 0.6), LogitRule(temperature=0.01)]
LIMITS = {torch.float32: 1e-3, torch.bfloat16: 1.5e-2}

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


@pytest.fixture
def eager_flex(monkeypatch):
    """On a CPU FlexAttention has a backward pass only uncompiled, where it reads the mask's function and no tiles."""
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)
    monkeypatch.setattr(flex_tree, "compiled_flex_attention", lambda: flex_attention)
    monkeypatch.setattr(flex_tree, "SHORTEST", flex_tree.TILE)


def random_row(seed, longest=150, is_divided=False):
    """If it `is_divided`, the row is that of the second of two ranks that divide the context."""
    random = np.random.default_rng(seed)
    prompts = [np.append(np.arange(40), random.integers(9, size=random.integers(1, 2 * longest))) for _ in range(2)]
    tree = build_tree([np.append(x, random.integers(9, size=random.integers(1, longest))) for x in prompts * 2])
    if not is_divided:
        return TreeRow.whole(tree, start=30)
    first, second, third, fourth = np.array_split(np.arange(len(tree.token_ids)), 4)
    return TreeRow(tree, [second, third], np.argsort(np.concatenate([first, fourth, second, third])))


def with_images(row):
    """Let nodes see ahead to the end of a chain, as an image's tokens do: in the shared opening, and in each leaf."""
    lookahead = np.zeros_like(row.places)
    for nodes in (np.arange(32, 39), *(path[-40:] for path in row.tree.paths)):
        nodes = nodes[row.tree.subtree_end[nodes] == row.tree.subtree_end[nodes[-1]]]
        nodes = nodes[nodes == np.arange(nodes[-1] - len(nodes) + 1, nodes[-1] + 1)]
        lookahead[nodes] = nodes[-1] - nodes
    return replace(row, lookahead=lookahead)


def visibility(row, rule):
    """[queries, keys], from the paths alone."""
    sees = np.zeros((len(row.places),) * 2, dtype=bool)
    for path in row.tree.paths:
        for position, node in enumerate(path):
            first = position // rule.chunk * rule.chunk if rule.chunk else position + 1 - (rule.window or len(path))
            ahead = 0 if row.lookahead is None else row.lookahead[node]
            sees[node, row.places[path[max(first, 0) : position + 1 + ahead]]] = True
    return torch.from_numpy(sees[np.concatenate(row.runs)])


def with_gradients(function, inputs, dtype, device):
    leaves = [x.to(device, dtype, copy=True).requires_grad_() for x in inputs]
    outputs = function(*leaves)
    weights = [torch.randn(x.shape, generator=torch.manual_seed(1)).bfloat16().to(x) for x in outputs]
    return [x.cpu() for x in (*outputs, *torch.autograd.grad(outputs, leaves, weights))]


def attention_errors(kind, shape, row, dtype, device, bias=0):
    """Of the output, and of the gradients of query, key, value and any sinks."""
    torch.manual_seed(0)
    rule, sees = shape.rule, visibility(row, shape.rule)
    offset, spread = bias * torch.randn(shape.key_width).sign(), 0.05 if bias else 1
    query = torch.randn(shape.heads, len(sees), shape.key_width) + offset
    key = torch.randn(shape.key_heads, sees.shape[1], shape.key_width) * spread + offset
    inputs = [x.to(dtype) for x in (query, key, torch.randn(*key.shape[:2], shape.value_width))]
    inputs += [(2 + torch.randn(shape.heads)).to(dtype)] * shape.has_sinks

    def plain(query, key, value, *sinks):
        key, value = (x.repeat_interleave(shape.heads // shape.key_heads, 0) for x in (key, value))
        scores = rule.capped(query @ key.mT * rule.scale).masked_fill(~sees, -torch.inf)
        weights = torch.cat([scores, *(x[:, None, None].expand(-1, len(sees), 1) for x in sinks)], -1).softmax(-1)
        return [(weights[..., : sees.shape[1]] @ value).transpose(0, 1)]

    def attend(query, key, value, sinks=None):
        own = replace(rule, sinks=sinks)
        return [kind(row, own, device)(query, key, value, own)]

    got = with_gradients(attend, inputs, dtype, device)
    return [
        largest_error([a], [b]) for a, b in zip(got, with_gradients(plain, inputs, torch.float64, CPU), strict=True)
    ]


@pytest.mark.parametrize("is_divided", [False, True])
@pytest.mark.parametrize("dtype", LIMITS)
@pytest.mark.parametrize("name", SHAPES)
def test_blocked_attention_and_its_gradients(name, dtype, is_divided, device, monkeypatch):
    monkeypatch.setitem(blocked_attention.BLOCK_QUERIES, device.type, 128)
    row = random_row(0, is_divided=is_divided)
    assert max(attention_errors(BlockedAttention, SHAPES[name], row, dtype, device)) < LIMITS[dtype]


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("kind", [BlockedAttention, FlexTreeAttention])
def test_tokens_that_look_ahead_see_the_rest_of_their_image(kind, eager_flex, monkeypatch):
    monkeypatch.setitem(blocked_attention.BLOCK_QUERIES, "cpu", 16)
    row = with_images(random_row(1, longest=60, is_divided=True))
    assert row.lookahead.max() > 16
    assert max(attention_errors(kind, SHAPES["window"], row, torch.float32, CPU)) < 1e-4


def test_scores_stay_float32_when_queries_and_keys_are_large(device):
    """q.k is 40,000, which bfloat16 would round to a multiple of 256."""
    errors = attention_errors(BlockedAttention, SHAPES["grouped"], random_row(0), torch.bfloat16, device, bias=25)
    output, _, of_key, of_value = errors
    assert max(output, of_key, of_value) < LIMITS[torch.bfloat16]


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("name", SHAPES)
def test_flex_attention_and_its_gradients(name, eager_flex):
    row = random_row(1, longest=60, is_divided=name == "window")
    assert max(attention_errors(FlexTreeAttention, SHAPES[name], row, torch.float32, CPU)) < 1e-4


@pytest.mark.parametrize(("window", "chunk"), [(None, None), (100, None), (300, None), (None, 384)])
def test_the_tiles_of_a_flex_mask_hide_and_show_nothing_wrongly(window, chunk):
    kinds, rule = np.zeros(3, dtype=int), LayerRule(1.0, window, None, chunk)
    for seed in range(8):
        row = random_row(seed, 350, is_divided=seed % 2)
        mask = flex_tree.tree_mask(row := with_images(row) if seed > 5 else row, rule, CPU)
        sees, expected = torch.zeros(mask.seq_lengths, dtype=torch.bool), visibility(row, rule)
        sees[: len(expected), : expected.shape[1]] = expected
        assert torch.equal(create_mask(mask.mask_mod, 1, 1, *mask.seq_lengths, CPU)[0, 0], sees)

        tiles = sees.unflatten(1, (-1, flex_tree.TILE)).unflatten(0, (-1, flex_tree.TILE))
        some, every = tiles.any((1, 3)), tiles.all((1, 3))
        partly, full = (
            torch.zeros_like(some).scatter(1, indices[0, 0].long(), torch.arange(some.shape[1]) < counts[0, 0, :, None])
            for counts, indices in (
                (mask.kv_num_blocks, mask.kv_indices),
                (mask.full_kv_num_blocks, mask.full_kv_indices),
            )
        )
        assert not (some & ~(partly | full)).any() and not (full & ~every).any() and not (partly & full).any()
        kinds += [int(x.sum()) for x in (some, partly | full, full)]
    needed, computed, unmasked = kinds
    assert computed < 1.4 * needed and (unmasked > 0) == (window != 100)


def head_error(kernels, rule, with_entropy, dtype, device):
    """One row is not asked, one has two tokens, one has a nearly certain token, and one has barred tokens."""
    raw = torch.randn(5, 300, generator=torch.manual_seed(0)) * 3
    raw[3, 2], raw[4, :70] = 20, -torch.inf
    rows, tokens = torch.tensor([[0, 1, 1, 3, 4], [299, 0, 4, 2, 77]])

    def plain(raw):
        logits = raw * rule.scale
        logits = (torch.tanh(logits / rule.cap) * rule.cap if rule.cap else logits) / rule.temperature
        logprobs = logits.log_softmax(-1)
        entropy = -(logprobs.exp() * logprobs.clamp(min=-1e9)).sum(-1)
        return [logprobs[rows, tokens], entropy][: 1 + with_entropy]

    def fused(raw):
        cells = rows.to(device), tokens.to(device)
        return logprobs_and_entropy(raw.clone(), *cells, rule, with_entropy, kernels)[: 1 + with_entropy]

    got, expected = (
        with_gradients(f, [raw.to(dtype)], *x) for f, x in ((fused, (dtype, device)), (plain, (torch.float64, CPU)))
    )
    torch.testing.assert_close(got[:-1], expected[:-1], check_dtype=False, atol=2e-4, rtol=1e-5)
    return largest_error(got[-1:], expected[-1:])


@pytest.mark.parametrize("with_entropy", [False, True])
@pytest.mark.parametrize("dtype", LIMITS)
@pytest.mark.parametrize("rule", RULES)
def test_the_plain_fused_head_and_its_gradient(rule, dtype, with_entropy, device, monkeypatch):
    monkeypatch.setitem(fused_head._TILE, device.type, 600)
    assert head_error(PlainRows(), rule, with_entropy, dtype, device) < LIMITS[dtype] / 3


def _check_the_head_in_the_interpreter():
    from pawl.components.kernels import triton_head

    triton_head.BLOCK, kernels = 64, triton_head.TritonRows()
    for rule in RULES:
        for with_entropy, dtype in ((False, torch.float32), (True, torch.float32), (True, torch.float16)):
            assert head_error(kernels, rule, with_entropy, dtype, CPU) < 1e-3, (rule, with_entropy, dtype)
    admitted = Kernels(torch.float32)
    assert admitted.admit("head", partial(compare_head, kernels, 200, RULES[1], torch.float32, CPU))


@needs_triton
@pytest.mark.gpu_path
def test_the_triton_head_in_the_interpreter(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    in_fresh_process(_check_the_head_in_the_interpreter)


@needs_triton
def test_the_triton_head_compiles_for_an_h100(compiled_for_h100):
    from pawl.components.kernels.triton_head import TritonRows

    raw = torch.zeros(3, 151936, dtype=torch.bfloat16)
    for rule, with_entropy in ((RULES[0], False), (RULES[1], True)):
        statistics = TritonRows().statistics(raw, rule, with_entropy)
        TritonRows().write_gradient(raw, rule, statistics, statistics[:2], with_entropy)
    assert len(compiled_for_h100) == 4
    assert all(x.asm["cubin"] and "ld.global.v4" in x.asm["ptx"] for x in compiled_for_h100)  # 16 bytes at a time.


@pytest.mark.parametrize("dtype", LIMITS)
@pytest.mark.parametrize("family", ["llama", "qwen3", "qwen3_moe", "granite"])
def test_norms_and_swiglu_equal_the_layers_that_they_replace(family, dtype, device):
    torch.manual_seed(0)
    layers = pointwise.replaceable_layers(tiny_module(family).model.layers[0])
    assert len(layers) == {"qwen3": 5, "qwen3_moe": 4}.get(family, 3)
    for layer in layers:
        for parameter in layer.parameters():
            parameter.data = (parameter.data + 0.1 * torch.randn_like(parameter)).to(dtype)
        stock, hidden = (
            copy.deepcopy(layer).double(),
            5 * torch.randn(1, 9, next(layer.parameters()).shape[-1]).to(dtype),
        )
        pointwise.replace_layers(layer.to(device), pointwise.EAGER)
        results = []
        for each, given in ((layer, hidden.to(device)), (stock, hidden.double())):
            output = each(given.requires_grad_())
            gradients = torch.autograd.grad(output, [given, *each.parameters()], hidden.to(output))
            results.append([x.cpu() for x in (output, *gradients)])
        assert largest_error(*results) < 2 * LIMITS[dtype]


def test_layers_with_other_code_are_left_alone():
    assert not pointwise.replaceable_layers(tiny_module("gemma2"))
    assert (
        len(pointwise.replaceable_layers(tiny_module(hidden_act="gelu")))
        == 2 * SHARING["llama"]["num_hidden_layers"] + 1
    )


def test_the_pointwise_functions_are_traced_whole_and_once_for_all_lengths():
    graphs = []
    traced = partial(
        torch.compile, dynamic=True, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    kernels = pointwise.Pointwise(*map(traced, pointwise.EAGER))
    for width in (48, 64):
        assert largest_error(*compare_pointwise(kernels, width, torch.bfloat16, CPU)) < 0.01
    assert len(graphs) == len(kernels)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_right_kernels_are_admitted_and_wrong_ones_are_refused_with_a_note(eager_flex):
    def ignoring(**changes):
        def prepare(row, rule, device):
            return BlockedAttention(row, replace(rule, **changes), device)

        return prepare

    def scaling_sinks(row, rule, device):
        attend = BlockedAttention(row, rule, device)
        return lambda *inputs: attend(*inputs[:3], replace(rule, sinks=rule.sinks * rule.scale))

    def rounding_scores(row, _, device):
        def attend(query, key, value, rule):
            with mock.patch.object(blocked_attention, "float32_product", lambda a, b: (a @ b.mT).float()):
                return BlockedAttention(row, rule, device)(query, key, value, rule)

        return attend

    class IgnoringTheCap(PlainRows):
        def write_gradient(self, raw, rule, *rest):
            super().write_gradient(raw, replace(rule, cap=None), *rest)

    def admits(compare, *arguments):
        kernels = Kernels(torch.bfloat16)
        is_admitted = kernels.admit("this", partial(compare, *arguments, torch.bfloat16, CPU))
        assert is_admitted != any("this is not used, because its result differs" in note for note in kernels.notes)
        return is_admitted

    assert all(admits(compare_tree_attention, BlockedAttention, shape) for shape in SHAPES.values())
    for long in ({"window": 4096}, {"window": None, "chunk": 8192}):
        shape = replace(SHAPES["window"], rule=replace(SHAPES["window"].rule, **long))
        assert not admits(compare_tree_attention, ignoring(window=None, chunk=None), shape)
    assert not admits(compare_tree_attention, scaling_sinks, SHAPES["sinks"])
    assert not admits(compare_tree_attention, rounding_scores, SHAPES["grouped"])
    assert admits(compare_head, PlainRows(), 200, RULES[1])
    assert not admits(compare_head, IgnoringTheCap(), 200, RULES[1])
    assert not admits(compare_pointwise, pointwise.Pointwise(swiglu=torch.mul), 32)
    flex = compare_tree_attention(FlexTreeAttention, SHAPES["capped"], torch.float32, CPU)
    assert largest_error(*flex) < 1e-3


@needs_cuda
@pytest.mark.parametrize("name", ["grouped", "capped", "chunks", "sinks"])
def test_flex_attention_on_cuda(name):
    errors = attention_errors(FlexTreeAttention, SHAPES[name], random_row(0, 350), torch.bfloat16, CUDA)
    assert max(errors) < LIMITS[torch.bfloat16]


@needs_cuda
def test_the_kernels_on_cuda_are_admitted():
    kernels = Kernels(torch.bfloat16)
    use_pointwise_kernels(tiny_module(), 32, kernels, CUDA)
    chosen = choose_pass_kernels(kernels, [SHAPES["grouped"]], 50_000, 1.0, None, CUDA)
    assert not kernels.notes and len(kernels.errors) == 3
    assert all(head_error(chosen.head, rule, True, torch.bfloat16, CUDA) < 5e-3 for rule in RULES)
