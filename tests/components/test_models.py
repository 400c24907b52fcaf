"""Logprobs and gradients against plain transformers, one sequence at a time."""

import numpy as np
import pytest
import torch

from pawl.components.models import token_outputs as outputs_module
from pawl.components.models import tree_attention
from pawl.components.models.distribution import draw, log_distribution
from pawl.components.models.hardware import choose_dtype, has_native_bfloat16
from pawl.components.models.language_model import LanguageModel
from pawl.components.models.token_outputs import token_outputs
from pawl.components.packing.microbatches import model_input
from pawl.components.records import Sampling
from tests.reference import plain_distribution, plain_logprobs, uneven_samples
from tests.tiny import NOT_SHARING, SHARING, VOCAB_SIZE, tiny_module


def outputs_of(model, samples, sampling, wanted):
    return token_outputs(model, *model.features([model_input(x) for x in samples]), samples, sampling, wanted)


@pytest.mark.parametrize("small_pieces", [False, True], ids=["whole", "in blocks and chunks"])
@pytest.mark.parametrize("family", SHARING | NOT_SHARING)
def test_logprobs_and_gradients_match_plain_transformers(family, small_pieces, device, monkeypatch):
    if small_pieces:
        monkeypatch.setitem(tree_attention._SMALLEST_BLOCK, device.type, 3)
        monkeypatch.setitem(outputs_module.LOGITS_PER_CHUNK, device.type, 7 * VOCAB_SIZE)
    plain, model = tiny_module(family).to(device), LanguageModel(tiny_module(family).to(device))
    assert (model.slow_reason is None) == (family in SHARING), model.slow_reason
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


def test_precision_follows_the_hardware_unless_named(device):
    assert (choose_dtype("auto", device) == torch.bfloat16) == has_native_bfloat16(device)
    assert [choose_dtype(name, device) for name in ("float32", "bfloat16")] == [torch.float32, torch.bfloat16]
