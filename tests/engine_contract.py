"""The tests that every engine must pass. A suite inherits one of these classes and defines a fixture `subject`.

The engine may live as long as the suite: a test leaves it idle and awake, with the weights that it found.
"""

import copy
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import pytest
import torch

from pawl.components.engines.base import Engine, Request
from pawl.components.errors import PawlError
from pawl.components.models.named_weights import weight_slots
from pawl.components.records import Sampling
from tests.reference import plain_logprobs
from tests.tiny import EOS, tiny_tokenizer

PROMPTS = [(1, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16), (1, 7, 8, 20), (1, 7, 8), (30,), (1, 9, 9, 9, 9, 9, 9)]
_versions = itertools.count(5)


@dataclass(frozen=True)
class Subject:
    engine: Engine  # With fewer than 20 sequences at once, some tests also make requests wait.
    module: torch.nn.Module  # Plain transformers with the same weights, in tensors that the engine does not use.
    decode: Callable = field(default_factory=lambda: tiny_tokenizer().decode)
    tolerance: float = 1e-4


def requests(sampling=Sampling(), samples=4):  # noqa: B008
    """Return requests whose budgets differ and whose stop tokens are likely, so sequences finish at every step."""
    return [
        Request(prompt, 100 * number + index, 1 + (5 * index + 3 * number) % 14, sampling, frozenset({EOS, 11}))
        for index in range(samples)
        for number, prompt in enumerate(PROMPTS)
    ]


def expected_logprobs(module, request, completion):
    ids = [*request.prompt_ids, *completion.token_ids]
    with torch.no_grad():
        return plain_logprobs(module, ids, np.arange(len(ids)) >= len(request.prompt_ids), request.sampling).cpu()


def assert_exact(module, asked, completions, tolerance=1e-4):
    for request, completion in zip(asked, completions, strict=True):
        np.testing.assert_allclose(completion.logprobs, expected_logprobs(module, request, completion), atol=tolerance)


def stock_routes(module, request, completion):
    """Return the experts with the highest router logits in plain transformers, in increasing order."""
    ids = torch.tensor([[*request.prompt_ids, *completion.token_ids[:-1]]])
    with torch.no_grad():
        logits = torch.stack(module(ids, output_router_logits=True).router_logits, 1)
    return np.sort(logits.topk(module.config.num_experts_per_tok).indices)


def assert_routes(module, asked, completions):
    for request, completion in zip(asked, completions, strict=True):
        assert completion.routes.dtype == np.int16
        np.testing.assert_array_equal(np.sort(completion.routes), stock_routes(module, request, completion))


def tokens(completions):
    return [completion.token_ids.tolist() for completion in completions]


def drain(engine):
    finished = {}
    while engine.is_busy:
        finished |= engine.step()
    return finished


def changed(module, seed):
    """Return a copy of the module in which every weight is different."""
    other, random = copy.deepcopy(module), torch.Generator().manual_seed(seed)
    for parameter in other.parameters():
        parameter.data += 0.05 * torch.randn(parameter.shape, generator=random).to(parameter)
    return other


def install(engine, module):
    """Load the module's weights into the engine under a new version, and return that version."""
    for name, slot in weight_slots(module).items():
        engine.load_weights({name: slot.tensor.detach()})
    engine.commit_weights(version := next(_versions))
    return version


class SamplingContract:
    def test_logprobs_match_plain_transformers_while_sequences_leave_and_join(self, subject):
        assert_exact(subject.module, requests(), subject.engine.generate(requests()), subject.tolerance)

    def test_logprobs_are_those_of_each_requests_own_distribution(self, subject):
        settings = [Sampling(0.2), Sampling(1.7, top_k=5), Sampling(top_p=0.6), Sampling(0.8, 12, 0.8)]
        asked = [request for sampling in settings for request in requests(sampling, samples=2)]
        assert_exact(subject.module, asked, subject.engine.generate(asked), subject.tolerance)

    def test_greedy_equals_transformers_generate(self, subject):
        got = subject.engine.generate([Request(prompt, 0, 12, Sampling(0), frozenset({EOS})) for prompt in PROMPTS])
        for prompt, ids in zip(PROMPTS, tokens(got), strict=True):
            inputs = torch.tensor([prompt], device=subject.module.device)
            assert ids == subject.module.generate(inputs, max_new_tokens=12, do_sample=False)[0, len(prompt) :].tolist()

    def test_the_seed_decides_the_tokens_whatever_the_batching(self, subject):
        generate = subject.engine.generate
        together = tokens(generate(requests()))
        assert [tokens(generate([request]))[0] for request in requests()[::3]] == together[::3]
        assert tokens(generate(requests()[::-1]))[::-1] == together
        assert tokens(generate([replace(request, seed=request.seed + 7) for request in requests()])) != together

    def test_a_stop_token_ends_the_completion_and_stays_in_it(self, subject):
        asked = requests(samples=8)
        completions = subject.engine.generate(asked)
        assert {completion.finish_reason for completion in completions} == {"stop", "length"}
        for request, completion in zip(asked, completions, strict=True):
            *body, last = completion.token_ids
            assert request.stop_token_ids.isdisjoint(body)
            assert (completion.finish_reason == "stop") == (last in request.stop_token_ids)
            assert completion.finish_reason == "stop" or len(body) + 1 == request.max_new_tokens

    def test_a_stop_string_may_span_tokens(self, subject):
        request = Request(PROMPTS[0], 3, 30)
        free = tokens(subject.engine.generate([request]))[0]
        (stopped,) = subject.engine.generate([replace(request, stop_strings=("never", subject.decode(free[10:14])))])
        assert (stopped.token_ids.tolist(), stopped.finish_reason) == (free[:14], "stop")

    def test_no_requests_give_no_completions(self, subject):
        assert subject.engine.generate([]) == []
        assert not subject.engine.is_busy

    def test_later_and_larger_requests_join_those_that_are_running(self, subject):
        engine = subject.engine
        waves = [
            {"first": Request(PROMPTS[2], 1, 12)},
            {("second", n): Request(PROMPTS[n], n, 20) for n in (0, 2)},
            {n: Request(PROMPTS[0] * 3 + (n + 6,), n, 2 + 3 * n) for n in range(10)},
        ]
        finished = {}
        for wave in waves:
            engine.submit(wave)
            finished |= engine.step()
            assert engine.is_busy
        finished |= drain(engine)
        asked = {name: request for wave in waves for name, request in wave.items()}
        assert finished.keys() == asked.keys()
        completions = [finished[name] for name in asked]
        assert_exact(subject.module, asked.values(), completions, subject.tolerance)
        assert tokens(completions) == tokens(engine.generate(list(asked.values())))


class EngineContract(SamplingContract):
    """The further tests for an engine that has its own copy of the weights."""

    @pytest.fixture
    def updated(self, subject):
        yield subject
        drain(subject.engine)
        install(subject.engine, subject.module)

    def test_new_weights_take_effect_with_their_version_after_a_sleep(self, updated):
        engine, newer = updated.engine, changed(updated.module, 1)
        engine.generate(requests())  # Whatever it caches of these is stale afterwards.
        engine.sleep()
        engine.wake()
        version = install(engine, newer)
        completions = engine.generate(requests())
        assert_exact(newer, requests(), completions, updated.tolerance)
        assert all(x.weight_versions.tolist() == [version] * len(x.token_ids) for x in completions)

    def test_each_token_has_the_logprob_of_its_own_version_after_updates_in_mid_generation(self, updated):
        engine, modules, finished = updated.engine, {}, {}
        asked = [Request(PROMPTS[n % 5], n, 40 + n) for n in range(7)] + requests(samples=1)
        for seed, some in enumerate([range(4), range(4, len(asked)), ()]):
            module = changed(updated.module, seed)
            modules[install(engine, module)] = module
            engine.submit({index: asked[index] for index in some})
            for _ in range(3):
                finished |= engine.step()
        finished |= drain(engine)
        assert any(set(x.weight_versions) == set(modules) for x in finished.values())
        for index, request in enumerate(asked):
            completion = finished[index]
            assert completion.finish_reason == "stop" or len(completion.token_ids) == request.max_new_tokens
            assert (np.diff(completion.weight_versions) >= 0).all()
            under = {version: expected_logprobs(module, request, completion) for version, module in modules.items()}
            expected = [under[version][number] for number, version in enumerate(completion.weight_versions)]
            np.testing.assert_allclose(completion.logprobs, expected, atol=updated.tolerance)

    def test_later_turns_are_exact_whether_their_cache_is_fresh_stale_or_anothers(self, updated):
        engine, module = updated.engine, updated.module
        asked = [replace(request, may_continue=True) for request in requests(samples=2)]
        for turn in range(4):
            if turn == 2:
                install(engine, module := changed(module, 3))
            completions = engine.generate(asked)
            assert_exact(module, asked, completions, updated.tolerance)
            caches = [completions[-1].cache, *(completion.cache for completion in completions[1:])]
            asked = [
                replace(x, prompt_ids=(*x.prompt_ids, *done.token_ids.tolist(), *range(20, 20 + n % 4)), cache=cache)
                for n, (x, done, cache) in enumerate(zip(asked, completions, caches, strict=True))
            ]

    def test_an_incomplete_set_of_weights_is_refused(self, updated):
        (left_out, _), *rest = updated.module.named_parameters()
        updated.engine.load_weights({name: tensor.detach() for name, tensor in rest})
        with pytest.raises(PawlError, match=left_out):
            updated.engine.commit_weights(next(_versions))
