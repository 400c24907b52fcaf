"""The experts that the built-in engine reports for router replay."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.plain_loop import recipe_of
from benchmarks.workload import Workload
from pawl.components.config.engine import SpeculationSettings
from pawl.components.engines.base import Request
from pawl.components.engines.capabilities import check_slow_path
from pawl.components.engines.native import decoding, drafting, shared_decoder
from pawl.components.engines.native.builtin import BuiltinEngine
from pawl.components.errors import InputError
from pawl.components.models.language_model import LanguageModel
from pawl.components.records import Sampling
from tests.engine_contract import PROMPTS, assert_routes, drain, install, requests, stock_routes, tokens
from tests.tiny import tiny_module, tiny_tokenizer

ASKED = [replace(request, records_routes=True) for request in requests(samples=2)]


def build(module, speculation=None):
    return BuiltinEngine(LanguageModel(module), tiny_tokenizer().decode, 4, speculation)


@pytest.mark.parametrize("family", ["qwen3_moe", pytest.param("qwen3_5_moe_text", marks=pytest.mark.families)])
def test_each_token_that_was_read_has_its_experts_in_every_turn(family, device, monkeypatch):
    monkeypatch.setattr(decoding, "PASSES_PER_READ", {"cpu": 4, "cuda": 4})
    monkeypatch.setattr(shared_decoder, "_PREFILL_TOKENS", 8)
    engine, module = build(tiny_module(family).to(device)), tiny_module(family)
    asked = [replace(request, may_continue=True, records_routes=False) for request in ASKED]
    for turn in range(3):  # The first turn's caches were made without routes.
        completions = engine.generate(asked)
        if turn:
            assert_routes(module, asked, completions)
        asked = [
            replace(x, prompt_ids=(*x.prompt_ids, *done.token_ids.tolist(), 20), cache=done.cache, records_routes=True)
            for x, done in zip(asked, completions, strict=True)
        ]


def test_recording_changes_no_token_and_only_those_who_ask_get_routes():
    engine, module = build(tiny_module("qwen3_moe")), tiny_module("qwen3_moe")
    expected = tokens(engine.generate([Request(PROMPTS[0], 0, 9), *requests(samples=2)]))
    engine.submit({0: Request(PROMPTS[0], 0, 9)})
    engine.step()
    engine.submit(dict(enumerate(ASKED, 1)))
    first, *others = (completion for _, completion in sorted(drain(engine).items()))
    assert tokens([first, *others]) == expected and first.routes is None
    assert_routes(module, ASKED, others)


def test_rejected_drafts_leave_no_routes(monkeypatch):
    monkeypatch.setattr(drafting, "break_even", lambda width, device: 0)
    engine = build(tiny_module("qwen3_moe"), SpeculationSettings(ngram_min=1))
    asked = [Request(PROMPTS[0], seed, 20, Sampling(0.15), records_routes=True) for seed in range(5)]
    assert_routes(tiny_module("qwen3_moe"), asked, engine.generate(asked))
    counts = engine.take_counts()
    assert 0 < counts["accepted_tokens"] < counts["drafted_tokens"]


def test_a_token_keeps_the_experts_that_it_had_before_an_update():
    engine, request = build(tiny_module("qwen3_moe")), Request(PROMPTS[0], 0, 12, records_routes=True)
    engine.submit({0: request})
    for _ in range(4):
        engine.step()
    install(engine, tiny_module("qwen3_moe", seed=1))
    completion, kept = drain(engine)[0], len(PROMPTS[0]) + 3
    old, new = (stock_routes(tiny_module("qwen3_moe", seed), request, completion) for seed in (0, 1))
    np.testing.assert_array_equal(np.sort(completion.routes), np.concatenate([old[:kept], new[kept:]]))


@pytest.mark.parametrize(("family", "reason"), [("llama", "not a mixture of experts"), ("lfm2", "report its experts")])
def test_a_model_without_routes_is_refused(family, reason):
    engine = build(tiny_module(family))
    with pytest.raises(InputError, match=reason):
        engine.submit({0: ASKED[0]})
    assert not engine.is_busy


@pytest.mark.parametrize("key", ["rollout.engine.speculation", "model.router_replay"])
def test_a_check_refuses_what_the_slow_path_cannot_do(key):
    plain = recipe_of(Workload("-", "", 0, 0))
    drafting_engine = replace(plain.rollout.engine, speculation=SpeculationSettings())
    recipe = {
        "rollout.engine.speculation": replace(plain, rollout=replace(plain.rollout, engine=drafting_engine)),
        "model.router_replay": replace(plain, model=replace(plain.model, router_replay=True)),
    }[key]
    check_slow_path(plain, "it has conv layers")
    check_slow_path(recipe, None)
    with pytest.raises(InputError, match="because it has conv layers") as refusal:
        check_slow_path(recipe, "it has conv layers")
    assert refusal.value.key == key
