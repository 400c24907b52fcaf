"""The built-in engine's shared path for models with recurrent layers, attention sinks or chunked attention."""

import gc
from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.gpu_checks.setting import refusals
from pawl.components.config.engine import SpeculationSettings
from pawl.components.engines.base import Request
from pawl.components.engines.native import decoding, drafting, kv_cache, shared_decoder, state_cache
from pawl.components.engines.native.builtin import BuiltinEngine
from pawl.components.engines.native.state_cache import Slots
from pawl.components.models.language_model import LanguageModel
from pawl.components.records import Sampling
from tests.engine_contract import (
    PROMPTS,
    EngineContract,
    Subject,
    assert_exact,
    drain,
    expected_logprobs,
    install,
    requests,
    tokens,
)
from tests.tiny import HYBRIDS, SPECIAL_LAYERS, tiny_module, tiny_tokenizer

BOTH_RULES = ["qwen3_5_text", "nemotron_h"]
LONG = [Request(PROMPTS[seed % 2], seed, 20 + seed) for seed in range(4)]


def build(module, slots=9, speculation=None):
    engine = BuiltinEngine(LanguageModel(module), tiny_tokenizer().decode, slots, speculation)
    assert engine.model.slow_reason is None and not refusals(engine.model.kernels)
    return engine


def count_tokens(module):
    """Return a list that gains the number of tokens in each forward pass."""
    counts = []
    module.get_input_embeddings().register_forward_hook(lambda _, inputs, __: counts.append(inputs[0].numel()))
    return counts


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Several passes for each host read, on any device, and caches that these short sequences overflow."""
    monkeypatch.setattr(decoding, "PASSES_PER_READ", {"cpu": 4, "cuda": 4})
    monkeypatch.setattr(state_cache, "RECENT_TOKENS", 8)
    monkeypatch.setattr(shared_decoder, "_PREFILL_TOKENS", 20)
    if not torch.cuda.is_available():  # The kernel takes no page as small as this.
        monkeypatch.setattr(kv_cache, "PAGE_TOKENS", 4)


@pytest.mark.families
class TestEachKind(EngineContract):
    @pytest.fixture(params=[*BOTH_RULES, "gpt_oss", "llama4_text"])
    def subject(self, request, as_on_a_gpu, device):
        return Subject(build(tiny_module(request.param).to(device)), tiny_module(request.param))


@pytest.mark.parametrize("family", SPECIAL_LAYERS)
def test_a_family_matches_plain_transformers_across_an_update(family, device):
    engine, module = build(tiny_module(family).to(device), 3), tiny_module(family)
    engine.submit(dict(enumerate(LONG)))
    for _ in range(1 if device.type == "cuda" else 3):
        assert not engine.step()
    install(engine, module)
    finished = drain(engine)
    assert_exact(module, LONG, [finished[index] for index in sorted(finished)])


@pytest.mark.families
@pytest.mark.parametrize("family", SPECIAL_LAYERS)
def test_in_bfloat16_a_family_is_as_close_to_float32_as_plain_transformers_is(family, device):
    rounded, exact = tiny_module(family).bfloat16(), tiny_module(family).bfloat16().float()
    own, stock = [], []
    for request, completion in zip(
        LONG, build(tiny_module(family).to(device, torch.bfloat16)).generate(LONG), strict=True
    ):
        expected = expected_logprobs(exact, request, completion).numpy()
        own += abs(completion.logprobs - expected).tolist()
        stock += abs(expected_logprobs(rounded, request, completion).numpy() - expected).tolist()
    assert np.quantile(own, 0.75) < 2 * np.quantile(stock, 0.75)  # Rounding may send a few tokens to other experts.


def test_banned_tokens_are_removed_before_the_draw(as_on_a_gpu):
    module, asked = tiny_module("qwen3_5_text"), Request(PROMPTS[0], 0, 8, Sampling(0))
    engine = build(tiny_module("qwen3_5_text"))
    (liked,) = tokens(engine.generate([asked]))
    banned = sorted(set(liked))
    (completion,) = engine.generate([replace(asked, sampling=Sampling(0, banned_ids=tuple(banned)))])
    logits = module(torch.tensor([[*PROMPTS[0], *completion.token_ids[:-1]]])).logits[0, len(PROMPTS[0]) - 1 :]
    best = logits.detach().index_fill(1, torch.tensor(banned), -torch.inf).log_softmax(1).max(1)
    assert tokens([completion]) == [best.indices.tolist()]
    np.testing.assert_allclose(completion.logprobs, best.values, atol=1e-4)


def test_prompts_and_their_common_prefix_are_read_once_even_if_samples_join_at_different_times():
    module, prompts = tiny_module("qwen3_5_text"), [PROMPTS[0] * 2, (*PROMPTS[0] * 2, 20, 21)]
    engine, counts = build(module, 5), count_tokens(module)
    asked = [Request(prompts[seed % 2], seed, 2 + seed) for seed in range(8)]
    completions = engine.generate(asked)
    assert sum(counts) == len(prompts[1]) + sum(len(ids) - 1 for ids in tokens(completions))
    assert_exact(tiny_module("qwen3_5_text"), asked, completions)


@pytest.mark.parametrize("family", BOTH_RULES)
def test_a_turn_reads_only_its_new_tokens_even_after_a_stop_string_that_the_device_ran_past(family, as_on_a_gpu):
    module, first = tiny_module(family), Request(PROMPTS[0], 3, 30, may_continue=True)
    engine, counts = build(module), count_tokens(module)
    (free,) = tokens(engine.generate([first]))
    (stopped,) = engine.generate([replace(first, stop_strings=(tiny_tokenizer().decode(free[7:11]),))])
    assert tokens([stopped]) == [free[:11]]
    second = Request((*PROMPTS[0], *free[:11], 20, 21), 4, 1, cache=stopped.cache)
    asked = [second, replace(second, seed=5), Request(PROMPTS[0], 6, 1)]  # The cache also has the prompt's state.
    counts.clear()
    assert_exact(tiny_module(family), asked, engine.generate(asked))
    assert counts == [2 * 3]
    install(engine, tiny_module(family, seed=1))
    assert_exact(tiny_module(family, seed=1), asked, engine.generate(asked))


@pytest.mark.families
@pytest.mark.parametrize(
    ("family", "most"), [*((x, 4) for x in (*HYBRIDS, "gpt_oss", "llama4_text")), ("qwen3_5_text", 20)]
)
def test_a_seed_gives_the_same_tokens_with_drafts_and_without(family, most, device, monkeypatch):
    monkeypatch.setattr(drafting, "break_even", lambda width, device: 0)
    asked = [replace(request, sampling=Sampling(0.15)) for request in LONG] * 2
    engine = build(tiny_module(family).to(device), 3, SpeculationSettings(tokens=most, ngram_min=1))
    completions, counts = engine.generate(asked), engine.take_counts()
    assert tokens(completions) == tokens(build(tiny_module(family)).generate(asked))
    assert_exact(tiny_module(family), asked, completions, 5e-4)  # The temperature magnifies rounding.
    assert 20 < counts["accepted_tokens"] < counts["drafted_tokens"]


@pytest.mark.families
def test_an_idle_engine_keeps_no_state_and_no_trace_of_earlier_work():
    of_other_tests, used = [x for x in gc.get_objects() if type(x) is Slots], build(tiny_module("qwen3_5_text"))
    used.generate(LONG)
    assert sum(type(x) is Slots for x in gc.get_objects()) == len(of_other_tests)
    fresh = build(tiny_module("qwen3_5_text"))
    for got, expected in zip(used.generate(requests()), fresh.generate(requests()), strict=True):
        assert got.logprobs.tobytes() == expected.logprobs.tobytes()
