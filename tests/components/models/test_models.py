"""Logprobs and gradients against plain transformers, one sequence at a time."""

import numpy as np
import pytest
import torch

from pawl.components.core.hardware import choose_dtype, has_native_bfloat16
from pawl.components.kernels import blocked_attention
from pawl.components.kernels.distribution import _filtered, draw, log_distribution
from pawl.components.models import token_outputs as outputs_module
from pawl.components.models.language_model import LanguageModel
from pawl.components.models.token_outputs import token_outputs
from pawl.components.packing import forest
from pawl.components.packing.microbatches import model_input
from pawl.components.records import Sampling
from tests.reference import plain_distribution, plain_logprobs, uneven_samples
from tests.tiny import NOT_SHARING, SHARING, SPECIAL_LAYERS, VOCAB_SIZE, tiny_module

_EACH_KIND_OF_LAYER = ("qwen3_5_text", "nemotron_h", "gpt_oss", "llama4_text")
_MORE_FAMILIES = [pytest.param(x, marks=pytest.mark.families) for x in SPECIAL_LAYERS if x not in _EACH_KIND_OF_LAYER]


def outputs_of(model, samples, sampling, wanted):
    return token_outputs(model, *model.features([model_input(x) for x in samples]), samples, sampling, wanted)


@pytest.mark.parametrize("small_pieces", [False, True], ids=["whole", "in blocks and chunks"])
@pytest.mark.parametrize("family", [*SHARING, *NOT_SHARING, *_EACH_KIND_OF_LAYER, *_MORE_FAMILIES])
def test_logprobs_and_gradients_match_plain_transformers(family, small_pieces, device, monkeypatch):
    if small_pieces:
        monkeypatch.setitem(blocked_attention.BLOCK_QUERIES, device.type, 3)
        monkeypatch.setitem(outputs_module.LOGITS_PER_CHUNK, device.type, 2 * VOCAB_SIZE)
        monkeypatch.setattr(forest, "CHUNK", 8)
        monkeypatch.setattr(forest, "SHORTEST_FORKED_RUN", 1)
    plain, model = tiny_module(family).to(device), LanguageModel(tiny_module(family).to(device))
    assert (model.slow_reason is None) == (family not in NOT_SHARING), model.slow_reason
    samples, sampling = uneven_samples(), Sampling(0.7)

    expected = torch.cat([plain_logprobs(plain, s.token_ids, s.loss_mask, sampling) for s in samples])
    got = outputs_of(model, samples, sampling, ["logprobs"])["logprobs"]
    torch.testing.assert_close(got, expected.float(), atol=5e-5, rtol=0)

    weights = torch.randn(len(got), device=device)
    (got * weights).mean().backward()
    (expected * weights).mean().backward()
    for ours, theirs in zip(model.module.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-5, rtol=1e-3)


def test_shared_tokens_are_computed_once_and_logits_only_where_trained():
    model, samples, rows = LanguageModel(tiny_module()), uneven_samples(), {}
    model.module.model.norm.register_forward_hook(lambda _, inputs, __: rows.update(body=inputs[0].shape[1]))
    model.module.lm_head.register_forward_hook(lambda _, inputs, __: rows.update(head=len(inputs[0])))
    outputs_of(model, samples, Sampling(), ["logprobs"])
    assert rows == {
        "body": len({tuple(s.token_ids[:end]) for s in samples for end in range(1, len(s.token_ids))}),
        "head": len({tuple(s.token_ids[:end]) for s in samples for end in np.flatnonzero(s.loss_mask)}),
    }


def test_entropy_and_unfiltered_logprobs_ignore_the_filter():
    plain, sample = tiny_module(), uneven_samples()[5]
    wanted = ["logprobs", "unfiltered_logprobs", "entropy"]
    got = outputs_of(LanguageModel(tiny_module()), [sample], Sampling(0.5, top_k=9), wanted)
    for name, sampling in (("logprobs", Sampling(0.5, top_k=9)), ("unfiltered_logprobs", Sampling(0.5))):
        torch.testing.assert_close(
            got[name], plain_logprobs(plain, sample.token_ids, sample.loss_mask, sampling).float()
        )
    logits = plain(torch.tensor(sample.token_ids)[None]).logits[0, np.flatnonzero(sample.loss_mask) - 1]
    torch.testing.assert_close(got["entropy"], torch.distributions.Categorical(logits=logits / 0.5).entropy())


def test_a_model_with_an_unknown_twist_falls_back_and_says_why():
    module = tiny_module()
    module.register_forward_hook(lambda _, __, output: type(output)(logits=output.logits * 2))
    assert "logits change" in LanguageModel(module).slow_reason


def test_what_a_short_probe_would_miss_is_found_from_the_architecture(monkeypatch):
    def every_other_token(window):
        return lambda batch, head, query, key: (query - key < window) | (key % 2 == 0)

    own_code = tiny_module("llama4_text")
    for layer in own_code.model.layers:
        layer.__class__ = type(type(layer).__name__, (type(layer),), {})
    assert "temperature depends" in LanguageModel(own_code).slow_reason
    monkeypatch.setattr("transformers.masking_utils.sliding_window_overlay", every_other_token)
    assert "unknown kind of local attention" in LanguageModel(tiny_module("mistral", sliding_window=100)).slow_reason


def test_recurrent_layers_that_pawl_cannot_fork_take_the_slow_path():
    own_code = tiny_module("qwen3_5_text")
    layer = own_code.model.layers[0].linear_attn
    layer.__class__ = type(type(layer).__name__, (type(layer),), {})
    assert LanguageModel(own_code).slow_reason == "it has linear_attention layers"
    other_activation = LanguageModel(tiny_module("nemotron_h", mamba_hidden_act="relu"))
    assert "logits change" in other_activation.slow_reason and not other_activation.recurrent_shapes


@pytest.mark.parametrize("sampling", [Sampling(1, None, 0.5), Sampling(3, None, 0.99), Sampling(2, 900, 0.9)])
def test_small_and_large_nuclei_match_a_full_sort(sampling, device):
    logits = (torch.randn(6, 3000, generator=torch.manual_seed(0)) * torch.arange(1, 7)[:, None]).to(device)
    torch.testing.assert_close(log_distribution(logits, sampling), plain_distribution(logits, sampling).float())


def test_draws_follow_the_distribution_and_never_pick_a_removed_token(device):
    logits, sampling = torch.tensor([[-9.0, 1, 0, -9, 2, -9]], device=device), Sampling(1.5, top_k=3)
    uniforms = torch.linspace(0, 1 - 2**-53, 10_000, dtype=torch.float64, device=device)
    shares = draw(logits.expand(10_000, -1), sampling, uniforms)[0].bincount(minlength=6) / 10_000
    torch.testing.assert_close(shares, plain_distribution(logits, sampling)[0].exp().float(), atol=2e-4, rtol=0)
    assert not shares[[0, 3, 5]].any()


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(2, None, 0.9), Sampling(0.5, 700, 0.99), Sampling(1, 3)])
@pytest.mark.parametrize("vocab", [1024, 3001])
def test_a_draw_inverts_the_cumulative_distribution_of_a_large_vocabulary(sampling, vocab, device):
    logits = (torch.randn(200, vocab, generator=torch.manual_seed(0)) * 2).to(device)
    uniforms = torch.linspace(0, 1 - 2**-53, 200, dtype=torch.float64, device=device)
    tokens, logprobs = draw(logits, sampling, uniforms)
    expected = log_distribution(logits, sampling).double()
    chosen, ends = (x.gather(1, tokens[:, None])[:, 0] for x in (expected, expected.exp().cumsum(1)))
    torch.testing.assert_close(logprobs, chosen.float())
    assert (ends - chosen.exp() - 1e-6 <= uniforms).all() and (uniforms <= ends + 1e-6).all()
    assert _filtered(logits, sampling, may_read=False).equal(_filtered(logits, sampling))


def test_precision_follows_the_hardware_unless_named(device):
    assert (choose_dtype("auto", device) == torch.bfloat16) == has_native_bfloat16(device)
    assert [choose_dtype(name, device) for name in ("float32", "bfloat16")] == [torch.float32, torch.bfloat16]
