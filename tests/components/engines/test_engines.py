"""The built-in engine: the contract, and what is its own."""

import copy
import gc
from dataclasses import replace

import pytest
import torch

from pawl.components.engines.base import Request
from pawl.components.engines.native import builtin, decoding, kv_cache, shared_decoder
from pawl.components.engines.native.builtin import BuiltinEngine
from pawl.components.engines.native.kv_cache import Pages
from pawl.components.errors import PawlError
from pawl.components.models.language_model import LanguageModel
from tests.engine_contract import PROMPTS, EngineContract, Subject, assert_exact, drain, install, requests, tokens
from tests.tiny import NOT_SHARING, SHARING, tiny_module, tiny_tokenizer


def build(module, slots=9):
    return BuiltinEngine(LanguageModel(module), tiny_tokenizer().decode, slots)


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Several passes for each host read, on any device, and pages that these short sequences overflow."""
    monkeypatch.setattr(decoding, "PASSES_PER_READ", {"cpu": 4, "cuda": 4})
    if not torch.cuda.is_available():  # The kernel takes no page as small as this.
        monkeypatch.setattr(kv_cache, "PAGE_TOKENS", 4)


class TestBuiltin(EngineContract):
    @pytest.fixture(params=["qwen2", "lfm2"])  # With tied weights, and on the slow path.
    def subject(self, request):
        return Subject(build(tiny_module(request.param)), tiny_module(request.param))


class TestWithFewHostReads(EngineContract):
    @pytest.fixture
    def subject(self, as_on_a_gpu, device):
        return Subject(build(tiny_module("gemma2").to(device)), tiny_module("gemma2"))


@pytest.mark.parametrize("family", SHARING | NOT_SHARING)
def test_a_family_matches_plain_transformers_across_an_update(family, device, monkeypatch, as_on_a_gpu):
    monkeypatch.setattr(shared_decoder, "_PREFILL_TOKENS", 20)  # The running sequences are read again in several parts.
    engine, module = build(tiny_module(family).to(device)), tiny_module(family)
    engine.submit(dict(enumerate(requests())))
    finished = {index: completion for _ in range(3) for index, completion in engine.step().items()}
    assert not any(completion.weight_versions.any() for completion in finished.values())
    install(engine, module)
    finished |= drain(engine)
    assert_exact(module, requests(), [finished[index] for index in sorted(finished)])


def test_later_requests_wait_for_earlier_ones():
    engine = build(tiny_module(), 1)
    for name, prompt in zip("abc", sorted(PROMPTS, reverse=True), strict=False):
        engine.submit({name: Request(prompt, 0, 3)})
    assert list(drain(engine)) == ["a", "b", "c"]


def test_an_idle_engine_keeps_no_cache_and_no_trace_of_earlier_work():
    of_other_tests, used = [x for x in gc.get_objects() if type(x) is Pages], build(tiny_module())
    used.generate([Request(PROMPTS[0] * 4, 0, 30)])
    assert sum(type(x) is Pages for x in gc.get_objects()) == len(of_other_tests)
    for got, expected in zip(used.generate(requests()), build(tiny_module()).generate(requests()), strict=True):
        assert got.logprobs.tobytes() == expected.logprobs.tobytes()


def test_a_prompt_is_prefilled_once_even_if_its_samples_join_at_different_times():
    module, rows = tiny_module(), []
    engine = build(module, 3)
    module.model.norm.register_forward_hook(lambda _, inputs, __: rows.append(inputs[0].shape[1]))
    completions = engine.generate([Request(PROMPTS[0], seed, 2 + seed) for seed in range(8)])
    assert sum(rows) == len(PROMPTS[0]) + sum(len(ids) - 1 for ids in tokens(completions))
    assert max(rows[1:]) == 3


def test_samples_share_their_prompts_pages_and_prompts_their_whole_common_pages(monkeypatch):
    monkeypatch.setattr(kv_cache, "PAGE_TOKENS", 4)
    prompts = PROMPTS[0], (*PROMPTS[0][:9], 30)  # Of three pages each, of which two are the same.
    engine, asked = build(tiny_module(), 16), [Request(prompts[seed % 2], seed, 8) for seed in range(16)]
    engine.submit(dict(enumerate(asked)))
    for _ in range(2):
        install(engine, tiny_module())
        engine.step()
        assert len(engine._decoder._cache.layers[0].keys) == 1 + 2 * 3 + 16 * 2
        assert len({page for row in engine._decoder._rows for page in row.prompt.pages}) == 4
    finished = drain(engine)
    assert_exact(tiny_module(), asked, [finished[index] for index in range(16)])


def test_a_turn_goes_on_from_a_stop_string_that_the_device_ran_past(as_on_a_gpu):
    engine, first = build(tiny_module()), Request(PROMPTS[0], 3, 30, may_continue=True)
    (free,) = tokens(engine.generate([first]))
    (stopped,) = engine.generate([replace(first, stop_strings=(tiny_tokenizer().decode(free[3:7]),))])
    assert tokens([stopped]) == [free[:7]]
    second = [Request((*PROMPTS[0], *free[:7], 20, 21), 4, 6, cache=stopped.cache)]
    assert_exact(tiny_module(), second, engine.generate(second))


def test_the_host_reads_change_no_token(monkeypatch):
    expected = tokens(build(tiny_module()).generate(requests()))
    monkeypatch.setitem(decoding.PASSES_PER_READ, "cpu", decoding.PASSES_PER_READ["cuda"])
    assert tokens(build(tiny_module()).generate(requests())) == expected


@pytest.mark.parametrize("family", ["llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe"])
def test_the_direct_pass_has_the_bits_of_the_models_own_in_bfloat16(family):
    model = build(tiny_module(family).bfloat16()).model
    assert model.kernels.errors[builtin.DIRECT_PASS_KERNEL] == 0


def test_a_layer_with_a_twist_is_run_by_the_model_itself():
    module = tiny_module()
    module.model.layers[0].mlp.register_forward_hook(lambda _, __, output: -output)
    plain, engine = copy.deepcopy(module), build(module)
    assert ["the layers in decoding is not used" in note for note in engine.model.kernels.notes] == [True]
    assert_exact(plain, requests(), engine.generate(requests()))


def test_broken_weights_are_reported_and_leave_it_idle():
    module = tiny_module()
    engine = build(module, 4)
    module.model.norm.weight.data[0] = torch.nan
    with pytest.raises(PawlError, match="not finite"):
        engine.generate(requests())
    assert not engine.is_busy
