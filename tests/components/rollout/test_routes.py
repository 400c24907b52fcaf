"""The sampler's routes on their way to the trainer: from the engine, through the journal, to agreement in a step."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from benchmarks.router_replay import measure_gaps, save_random_mixture
from pawl.components.core.handles import Batch
from pawl.components.errors import DamagedError
from pawl.components.records import NO_EXPERT, Group, Prompt, contexts_of, extended_routes, samples_of
from pawl.components.rollout.routes import SharedRoutes, agree_on_routes
from pawl.components.storage.journal import Journal
from tests.reference import uneven_samples

_BATCH = Batch(1, (0, 1, 2), ("step-000001/generate-0",))


def _disagreeing_samples(experts=256):
    """Every sample has routes of its own, and the last has a second context that repeats the first sample."""
    random, samples = np.random.default_rng(0), []
    for x in uneven_samples():
        own = random.integers(0, experts, (len(x.token_ids) - 1, 6, 8))
        samples.append(replace(x, routes=extended_routes(None, own, len(x.token_ids))))
    first, last = samples[0], samples.pop()
    joined = {name: np.concatenate([getattr(last, name), getattr(first, name)]) for name in ("token_ids", "loss_mask")}
    routes = np.concatenate([last.routes, first.routes[:, ::-1]])
    return [*samples, replace(last, **joined, routes=routes, context_starts=((len(last.token_ids), 0),))]


def _journal_of(samples, folder):
    journal = Journal(folder)
    for draw in _BATCH.group_ids:
        own = tuple(x for x in samples if x.group_id == draw)
        journal.write_group(_BATCH.entries[0], Group(Prompt(draw, draw, "", {}, (1,)), own))
    return journal


@pytest.mark.parametrize("experts", [256, 512])
def test_the_journal_returns_the_routes_that_it_was_given(tmp_path, experts):
    samples = _disagreeing_samples(experts)
    samples[1] = replace(samples[1], routes=None)
    journal = _journal_of(samples, tmp_path)
    for stored, given in zip(samples_of(journal.read(_BATCH)), samples, strict=True):
        np.testing.assert_array_equal(stored.routes, given.routes, strict=True)
    assert all(x.routes is None for x in samples_of(journal.read(_BATCH, with_routes=False)))


def test_a_shared_token_gets_the_routes_of_the_first_sample_that_has_it(tmp_path):
    samples, first_seen = _disagreeing_samples(), {}
    journal = _journal_of(samples, tmp_path)
    for _ in range(2):  # A stage that was interrupted runs again.
        agree_on_routes(journal, _BATCH)
        for given, agreed in zip(contexts_of(samples), contexts_of(samples_of(journal.read(_BATCH))), strict=True):
            prefixes = (tuple(given.token_ids[:end]) for end in range(1, len(given.token_ids)))
            expected = [first_seen.setdefault(prefix, row) for prefix, row in zip(prefixes, given.routes, strict=False)]
            np.testing.assert_array_equal(agreed.routes[:-1], expected)
            assert (agreed.routes[-1] == NO_EXPERT).all()


def test_samples_with_other_images_keep_their_own_routes():
    first, second = (replace(x, media=(x.id,)) for x in _disagreeing_samples()[:2])
    shared = SharedRoutes([first, second])
    assert (first.token_ids == second.token_ids).all() and list(map(shared.agreed, [first, second])) == [first, second]


def test_an_expert_takes_a_byte_and_a_prompt_is_stored_once(tmp_path):
    samples = _disagreeing_samples()[:2]  # They have the same tokens.
    _journal_of([samples[0], replace(samples[1], routes=samples[0].routes)], tmp_path)
    stored = load_file(tmp_path / _BATCH.entries[0] / "group-000000.safetensors")
    assert sum(x.nbytes for name, x in stored.items() if name.endswith("/experts")) == samples[0].routes[:-1].size


def test_damaged_routes_are_found(tmp_path):
    journal, path = (
        _journal_of(_disagreeing_samples(), tmp_path),
        tmp_path / _BATCH.entries[0] / "group-000000.safetensors",
    )
    with safe_open(path, "np") as stored:
        tensors, record = load_file(path), stored.metadata()
    tensors["routes:0-0/experts"] = tensors["routes:0-0/experts"] ^ 1
    save_file(tensors, path, record)
    with pytest.raises(DamagedError, match="does not match its hash"):
        journal.read(_BATCH)


def test_a_token_keeps_the_routes_of_the_turn_that_first_read_it():
    earlier = extended_routes(None, np.full((2, 1, 1), 5), 3)
    assert extended_routes(earlier, np.full((4, 1, 1), 7), 5).ravel().tolist() == [5, 5, 7, 7, NO_EXPERT]


def test_replay_lowers_the_gap_between_sampler_and_trainer_in_bfloat16(tmp_path):
    gaps = measure_gaps(save_random_mixture("deepseek_v3", 6, tmp_path), torch.device("cpu"), 8, 40)
    assert gaps.router_mismatch > 0
    assert gaps.replayed.mean() < 0.75 * gaps.own_routes.mean()


@pytest.mark.families
def test_routes_that_rounding_changes_do_not_cost_a_model_the_fast_path(tmp_path):
    gaps = measure_gaps(save_random_mixture("gpt_oss", 8, tmp_path), torch.device("cpu"), 1, 4)
    assert gaps.replayed.max() < 0.2
