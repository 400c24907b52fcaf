"""The built-in engine: the contract, and what is its own."""

import gc

import pytest
import torch

from pawl.components.engines import shared_decoder
from pawl.components.engines.base import Request
from pawl.components.engines.builtin import BuiltinEngine
from pawl.components.engines.kv_cache import LayerCache
from pawl.components.errors import PawlError
from pawl.components.models.language_model import LanguageModel
from tests.engine_contract import PROMPTS, EngineContract, Subject, assert_exact, drain, install, requests, tokens
from tests.tiny import NOT_SHARING, SHARING, tiny_module, tiny_tokenizer


def build(module, slots=9):
    return BuiltinEngine(LanguageModel(module), tiny_tokenizer().decode, slots)


class TestBuiltin(EngineContract):
    @pytest.fixture(params=["qwen2", "lfm2"])  # With tied weights, and on the slow path.
    def subject(self, request, device):
        return Subject(build(tiny_module(request.param).to(device)), tiny_module(request.param))


@pytest.mark.parametrize("family", SHARING | NOT_SHARING)
def test_a_family_matches_plain_transformers_across_an_update(family, device, monkeypatch):
    monkeypatch.setattr(shared_decoder, "_PREFILL_TOKENS", 20)  # The running sequences are read again in several parts.
    engine, module = build(tiny_module(family).to(device)), tiny_module(family)
    engine.submit(dict(enumerate(requests())))
    finished = {index: completion for _ in range(6) for index, completion in engine.step().items()}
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
    used = build(tiny_module())
    used.generate([Request(PROMPTS[0] * 4, 0, 30)])
    assert not any(type(x) is LayerCache for x in gc.get_objects())
    for got, expected in zip(used.generate(requests()), build(tiny_module()).generate(requests()), strict=True):
        assert got.logprobs.tobytes() == expected.logprobs.tobytes()


def test_a_prompt_is_prefilled_once_even_if_its_samples_join_at_different_times():
    module, rows = tiny_module(), []
    engine = build(module, 3)
    module.model.norm.register_forward_hook(lambda _, inputs, __: rows.append(inputs[0].shape[1]))
    completions = engine.generate([Request(PROMPTS[0], seed, 2 + seed) for seed in range(8)])
    assert sum(rows) == len(PROMPTS[0]) + sum(len(ids) - 1 for ids in tokens(completions))
    assert max(rows[1:]) == 3


def test_there_is_one_copy_of_a_prompts_keys_also_after_an_update():
    engine = build(tiny_module(), 16)
    engine.submit({seed: Request(PROMPTS[0], seed, 4) for seed in range(16)})
    for _ in range(2):
        install(engine, tiny_module())
        engine.step()
        cache = engine._decoder._layers[0]
        assert (cache.prompt_keys.shape[::2], cache.own_keys.shape[::2]) == ((1, len(PROMPTS[0])), (16, 4))


def test_broken_weights_are_reported_and_leave_it_idle():
    module = tiny_module()
    engine = build(module, 4)
    module.model.norm.weight.data[0] = torch.nan
    with pytest.raises(PawlError, match="not finite"):
        engine.generate(requests())
    assert not engine.is_busy
