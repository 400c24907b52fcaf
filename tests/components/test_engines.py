"""The contract of an engine. A new one joins by adding its builder to `ENGINES`."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from pawl.components.engines.base import Request
from pawl.components.engines.builtin import BuiltinEngine
from pawl.components.engines.shared_decoder import SharedDecoder
from pawl.components.errors import PawlError
from pawl.components.models.language_model import LanguageModel
from pawl.components.records import Sampling
from tests.reference import plain_logprobs
from tests.tiny import EOS, NOT_SHARING, SHARING, tiny_module, tiny_tokenizer

ENGINES = {"builtin": lambda module, slots: BuiltinEngine(LanguageModel(module), tiny_tokenizer().decode, slots)}
PROMPTS = [(1, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16), (1, 7, 8, 20), (1, 7, 8), (30,), (1, 9, 9, 9, 9, 9, 9)]


@pytest.fixture(params=ENGINES)
def build(request, device):
    return lambda family="llama", slots=64: ENGINES[request.param](tiny_module(family).to(device), slots)


def requests(sampling=Sampling(), samples=4):  # noqa: B008
    """Budgets differ and the stop tokens are likely, so sequences finish at all times."""
    return [
        Request(prompt, 100 * place + index, 1 + (5 * index + 3 * place) % 14, sampling, frozenset({EOS, 11}))
        for index in range(samples)
        for place, prompt in enumerate(PROMPTS)
    ]


def assert_exact(module, asked, completions):
    for request, completion in zip(asked, completions, strict=True):
        ids = [*request.prompt_ids, *completion.token_ids]
        expected = plain_logprobs(module, ids, np.arange(len(ids)) >= len(request.prompt_ids), request.sampling)
        np.testing.assert_allclose(completion.logprobs, expected.detach(), atol=1e-4)


def tokens(completions):
    return [completion.token_ids.tolist() for completion in completions]


@pytest.mark.parametrize("family", SHARING | NOT_SHARING)
def test_logprobs_match_plain_transformers_while_sequences_leave_and_join(build, family):
    assert_exact(tiny_module(family), requests(), build(family, slots=9).generate(requests()))


def test_logprobs_are_those_of_each_requests_own_distribution(build):
    settings = [Sampling(0.2), Sampling(1.7, top_k=5), Sampling(top_p=0.6), Sampling(0.8, 12, 0.8)]
    asked = [request for sampling in settings for request in requests(sampling, samples=2)]
    assert_exact(tiny_module(), asked, build().generate(asked))


def test_greedy_equals_transformers_generate(build):
    got = build().generate([Request(prompt, 0, 12, Sampling(0), frozenset({EOS})) for prompt in PROMPTS])
    for prompt, ids in zip(PROMPTS, tokens(got), strict=True):
        expected = tiny_module().generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False)
        assert ids == expected[0, len(prompt) :].tolist()


def test_the_seed_decides_the_tokens_whatever_the_batching(build):
    together = tokens(build().generate(requests()))
    assert tokens(build(slots=1).generate(requests())) == together
    assert tokens(build(slots=3).generate(requests()[::-1]))[::-1] == together
    assert tokens(build().generate([replace(request, seed=request.seed + 7) for request in requests()])) != together


def test_a_stop_token_ends_the_completion_and_stays_in_it(build):
    asked = requests(samples=8)
    completions = build().generate(asked)
    assert {completion.finish_reason for completion in completions} == {"stop", "length"}
    for request, completion in zip(asked, completions, strict=True):
        *body, last = completion.token_ids
        assert request.stop_token_ids.isdisjoint(body)
        assert (completion.finish_reason == "stop") == (last in request.stop_token_ids)
        assert completion.finish_reason == "stop" or len(body) + 1 == request.max_new_tokens


def test_a_stop_string_may_span_tokens(build):
    engine, request = build(), Request(PROMPTS[0], 3, 30)
    free = tokens(engine.generate([request]))[0]
    (stopped,) = engine.generate([replace(request, stop_strings=("never", tiny_tokenizer().decode(free[10:14])))])
    assert (stopped.token_ids.tolist(), stopped.finish_reason) == (free[:14], "stop")


def test_new_weights_take_effect_with_their_version_and_survive_sleep(build):
    engine, newer = build("qwen2"), tiny_module("qwen2", seed=1)
    assert not engine.generate(requests())[0].weight_versions.any()
    for name, tensor in newer.named_parameters():
        engine.load_weights({name: tensor.detach()})
    engine.commit_weights(5)
    engine.sleep()
    engine.wake()
    completions = engine.generate(requests())
    assert_exact(newer, requests(), completions)
    assert all(c.weight_versions.tolist() == [5] * len(c.token_ids) for c in completions)


def test_an_incomplete_set_of_weights_is_refused(build):
    engine = build()
    engine.load_weights(dict(list(tiny_module().state_dict().items())[1:]))
    with pytest.raises(PawlError, match="embed_tokens"):
        engine.commit_weights(1)


def test_no_requests_give_no_completions(build):
    assert build().generate([]) == []


def test_builtin_prefills_a_prompt_once_even_if_its_samples_join_at_different_times():
    module, rows = tiny_module(), []
    engine = ENGINES["builtin"](module, 3)
    module.model.norm.register_forward_hook(lambda _, inputs, __: rows.append(inputs[0].shape[1]))
    completions = engine.generate([Request(PROMPTS[0], seed, 2 + seed) for seed in range(8)])
    assert sum(rows) == len(PROMPTS[0]) + sum(len(ids) - 1 for ids in tokens(completions))
    assert max(rows[1:]) == 3


@torch.no_grad()
def test_builtin_keeps_one_copy_of_a_prompts_keys():
    decoder = SharedDecoder(LanguageModel(tiny_module()), [Request(PROMPTS[0], seed, 4) for seed in range(16)], 16)
    decoder.join([PROMPTS[0]] * 16)
    assert decoder._layers[0].prompt_keys.shape[::2] == (1, len(PROMPTS[0]))
    assert decoder._layers[0].own_keys.shape[::2] == (16, 4)


def test_builtin_reports_broken_weights():
    module = tiny_module()
    engine = ENGINES["builtin"](module, 4)
    module.model.norm.weight.data[0] = torch.nan
    with pytest.raises(PawlError, match="not finite"):
        engine.generate(requests())
