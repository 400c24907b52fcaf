"""The products and gradients that Pawl computes in ways of its own, against plain torch in float64."""

import copy
import platform
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from pawl.components.core.hardware import has_native_bfloat16
from pawl.components.engines.native.builtin import BuiltinEngine
from pawl.components.models import cpu_linear
from pawl.components.models.language_model import LanguageModel
from tests.engine_contract import assert_exact, drain, install, requests
from tests.tiny import tiny_module

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="oneDNN is used only on x86")


@pytest.fixture
def products(monkeypatch):
    """Makes tiny layers go through oneDNN too, and lists for each product whether its weights were packed."""

    def product(left, right, bias=None):
        calls.append(right.is_mkldnn)
        return real(left, right, bias)

    calls, real = [], cpu_linear._product
    monkeypatch.setattr(cpu_linear, "SMALLEST_WEIGHT", 0)
    monkeypatch.setattr(cpu_linear, "_product", product)
    return calls


@on_x86
@pytest.mark.parametrize("capability", ["AVX2", "AVX512"])
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("frozen", [None, "0.weight", "2.weight", "2.bias"])
def test_gradients_add_up_over_passes_and_uses_of_one_weight(products, monkeypatch, capability, recompute, frozen):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)  # One machine has only one.
    torch.manual_seed(0)
    tied = torch.nn.Linear(24, 24, bias=False)
    ours = torch.nn.Sequential(tied, torch.nn.Tanh(), torch.nn.Linear(24, 24), torch.nn.Tanh(), tied)
    if frozen:
        ours.get_parameter(frozen).requires_grad_(False)
    plain = copy.deepcopy(ours).double()
    cpu_linear.speed_up_linear_layers(ours)
    run = partial(checkpoint, ours, use_reentrant=False) if recompute else ours
    for inputs in (torch.randn(1, 5, 24), torch.randn(24, 7).T, torch.randn(3, 2, 48)[..., ::2], torch.randn(0, 24)):
        mine, theirs = inputs.detach().requires_grad_(), inputs.double().requires_grad_()
        outputs, expected = run(mine), plain(theirs)
        (outputs.sum() + expected.sum()).backward()
        torch.testing.assert_close(outputs, expected.float())
        torch.testing.assert_close(mine.grad, theirs.grad.float())
    for mine, theirs in zip(ours.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(mine.grad, theirs.grad, check_dtype=False, atol=1e-5, rtol=1e-5)
    assert products


@on_x86
@pytest.mark.skipif(not has_native_bfloat16(torch.device("cpu")), reason="oneDNN may lack bfloat16 here")
def test_packed_bfloat16_weights_give_the_plain_product(products):
    torch.manual_seed(0)
    layer, inputs = torch.nn.Linear(70, 50).bfloat16(), torch.randn(1, 5, 70).bfloat16()
    expected = copy.deepcopy(layer).double()(inputs.double())
    cpu_linear.speed_up_linear_layers(layer)
    cpu_linear.PackedWeights(layer).make()
    with torch.no_grad():
        torch.testing.assert_close(layer(inputs), expected.bfloat16())
    assert products == [True]


@on_x86
@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe", "lfm2"])
def test_packed_weights_follow_an_update_in_mid_generation_and_go_with_sleep(products, family):
    own, module = tiny_module(family), tiny_module(family)
    engine = BuiltinEngine(LanguageModel(own), str, 9)
    products.clear()
    engine.submit(dict(enumerate(requests())))
    finished = {index: completion for _ in range(6) for index, completion in engine.step().items()}
    install(engine, module)
    finished |= drain(engine)
    assert products and all(products)
    assert_exact(module, requests(), [finished[index] for index in sorted(finished)])
    engine.sleep()
    assert own.lm_head.forward.packed is None
