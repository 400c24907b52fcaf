"""Speculative decoding in the built-in engine."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch

from pawl.components.config.engine import SpeculationSettings
from pawl.components.engines.base import Request
from pawl.components.engines.native import decoding, drafting
from pawl.components.engines.native.builtin import BuiltinEngine
from pawl.components.engines.native.drafting import Drafter
from pawl.components.errors import InputError
from pawl.components.models.language_model import LanguageModel
from pawl.components.records import Sampling
from tests.engine_contract import PROMPTS, EngineContract, Subject, assert_exact, tokens
from tests.reference import plain_distribution
from tests.tiny import tiny_module, tiny_tokenizer

SETTINGS = SpeculationSettings(ngram_min=1)
COLD = [Request(PROMPTS[seed % 2], seed, 20 + seed, Sampling(0.15)) for seed in range(8)]  # Alike, but not the same.


def build(module=None, slots=3, speculation=SETTINGS):
    return BuiltinEngine(LanguageModel(module or tiny_module()), tiny_tokenizer().decode, slots, speculation)


@pytest.fixture
def eager(monkeypatch):
    """Every guess is drafted, however unlikely."""
    monkeypatch.setattr(drafting, "break_even", lambda width, device: 0)


@pytest.mark.usefixtures("eager")
class TestWithDrafts(EngineContract):
    @pytest.fixture
    def subject(self, device):
        return Subject(build(tiny_module().to(device), 9), tiny_module())


@pytest.mark.parametrize("family", ["llama", "gemma2", "mistral", "qwen3_moe", "gpt2"])  # Two have sliding windows.
def test_a_seed_gives_the_same_tokens_with_drafts_and_without(eager, family):
    engine = build(tiny_module(family))
    completions, counts = engine.generate(COLD), engine.take_counts()
    assert tokens(completions) == tokens(build(tiny_module(family), speculation=None).generate(COLD))
    assert_exact(tiny_module(family), COLD, completions, 5e-4)  # The temperature magnifies rounding.
    assert 20 < counts["accepted_tokens"] < counts["drafted_tokens"]
    assert not engine.take_counts()


def test_each_accepted_token_saves_a_step():
    engine, steps = build(slots=1), 0
    engine.submit(dict(enumerate(COLD)))
    while engine.is_busy:
        engine.step()
        steps += 1
    assert 0 < engine.take_counts()["accepted_tokens"] == sum(request.max_new_tokens for request in COLD) - steps


@pytest.mark.parametrize("kind", ["token", "string", "length"])
def test_a_completion_may_end_inside_a_drafted_run(eager, kind):
    """The second request repeats the first, so that all of it is drafted."""
    engine, first = build(slots=1), Request(PROMPTS[0], 3, 14)
    (free,) = tokens(engine.generate([first]))
    for length in [n for n in range(3, 9) if free[n - 1] not in free[: n - 1]]:
        ending = {
            "token": {"stop_token_ids": frozenset(free[length - 1 : length])},
            "string": {"stop_strings": (tiny_tokenizer().decode(free[length - 2 : length]),)},
            "length": {"max_new_tokens": length},
        }
        _, second, third = engine.generate([first, replace(first, **ending[kind]), first])
        assert tokens([second, third]) == [free[:length], free]
        assert second.finish_reason == ("length" if kind == "length" else "stop")
    assert engine.take_counts()["accepted_tokens"] > 30


def test_drafts_come_from_the_prompt_the_sequence_and_the_other_samples(eager):
    drafter, prompt, other = (
        Drafter(SpeculationSettings(tokens=3), torch.device("cpu")),
        (1, 2, 3, 4, 5, 6, 2, 3, 9),
        (1,),
    )
    drafter.follow([prompt, other])

    def after(*sampled, prompt=prompt, room=9):
        return drafter.draft(prompt, sampled, room, 1).token_ids

    assert (after(1, 2), after(1, 2, room=1)) == ((3, 4, 5), (3,))  # The longest match wins.
    assert (after(7, 2, 3), after(7, 3)) == ((9,), ())  # Then the latest. One token is too few.
    drafter.learn(prompt, [20, 21, 22, 23], 4, drafting.Draft())
    assert (after(20), after(20, 21, 22, 23, 20, 21)) == ((21, 22, 23), (22, 23))
    assert after(20, 21, prompt=other) == ()


@pytest.mark.parametrize(("temperature", "pays"), [(0.15, True), (5, False)])
def test_it_drafts_only_where_guesses_are_right(temperature, pays):
    engine = build()
    engine.generate([replace(request, sampling=Sampling(temperature)) for request in COLD])
    assert bool(engine.take_counts()["drafted_tokens"]) == pays


def test_the_wider_the_batch_the_shorter_the_draft():
    drafter, prompt = Drafter(SpeculationSettings(), torch.device("cpu")), tuple(range(20))
    drafter.follow([prompt])
    guess = drafter.draft(prompt, [0, 1, 2, 3], 0, 1)
    for follower in [4, 4, 4, 30] * 50:  # Right three times in four.
        drafter.learn(prompt, [follower], 1, guess)
    assert [len(drafter.draft(prompt, [0, 1, 2, 3], 9, width).token_ids) for width in (1, 8, 24, 64)] == [4, 2, 1, 0]


def test_it_stops_when_guesses_go_wrong_and_starts_again_when_they_come_right():
    drafter, prompt = Drafter(SpeculationSettings(), torch.device("cpu")), (1, 2, 3)
    lengths = []
    for follower in [3] * 20 + [4] * 150 + [3] * 60:
        drafter.follow([])
        drafter.follow([prompt])
        draft = drafter.draft(prompt, [1, 2], 9, 1)
        drafter.learn(prompt, [1, 2, follower], 1, draft)
        lengths.append(len(draft.token_ids))
    assert [length for length, _ in itertools.groupby(lengths)] == [0, 1, 0, 1]


def test_earlier_work_changes_no_bit():
    used, new = build(), build()
    used.generate([replace(request, sampling=Sampling(0)) for request in COLD])
    used.take_counts()
    for got, expected in zip(used.generate(COLD), new.generate(COLD), strict=True):
        assert got.logprobs.tobytes() == expected.logprobs.tobytes()
    assert used.take_counts() == new.take_counts()


def test_a_model_on_the_slow_path_is_refused():
    with pytest.raises(InputError, match=r"rollout\.engine\.speculation: .* because it has conv layers"):
        build(tiny_module("lfm2"))


_TOP_THREE, _LENGTH, _SAMPLES = Sampling(1.0, top_k=3), 4, 2500


def _exact_probabilities(module):
    """Of all 81 completions, in float64."""
    chances = {(): 1.0}
    for _ in range(_LENGTH):
        logits = module(torch.tensor([(*PROMPTS[0], *ids) for ids in chances])).logits[:, -1]
        rows = zip(chances.items(), plain_distribution(logits, _TOP_THREE).exp().tolist(), strict=True)
        chances = {(*ids, id): chance * p for (ids, chance), row in rows for id, p in enumerate(row) if p}
    return chances


@torch.no_grad()
def _p_value():
    """Of Pearson's test that whole completions follow the exact distribution."""
    engine, chances = build(slots=250), _exact_probabilities(tiny_module().double())
    sampled = tokens(engine.generate([Request(PROMPTS[0], seed, _LENGTH, _TOP_THREE) for seed in range(_SAMPLES)]))
    counts = engine.take_counts()
    assert _SAMPLES / 4 < counts["accepted_tokens"] < counts["drafted_tokens"] - _SAMPLES / 4
    seen, expected = np.array([(sampled.count(list(ids)), chance * _SAMPLES) for ids, chance in chances.items()]).T
    assert expected.min() > 5
    statistic = ((seen - expected) ** 2 / expected).sum()
    return torch.special.gammaincc(torch.tensor((len(chances) - 1) / 2), torch.tensor(statistic / 2)).item()


def test_completions_follow_the_exact_distribution(eager):
    assert _p_value() > 0.01


def test_the_same_statistic_catches_an_acceptor_that_favours_drafts(eager, monkeypatch):
    is_accepted, random = decoding._is_accepted, np.random.default_rng(0)

    def lenient(draft, place, sequence):
        if place < len(draft.token_ids) and random.random() < 0.3:
            sequence.token_ids[-1] = draft.token_ids[place]
        return is_accepted(draft, place, sequence)

    monkeypatch.setattr(decoding, "_is_accepted", lenient)
    assert _p_value() < 1e-6
