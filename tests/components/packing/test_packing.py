from dataclasses import replace

import numpy as np
import pytest

from pawl.components.config.algorithms import KlSettings, LossSettings
from pawl.components.losses.clipped import ClippedLoss
from pawl.components.losses.preference import RewardModelLoss
from pawl.components.packing.bins import first_fit_decreasing, pack_bins
from pawl.components.packing.microbatches import Packing, lay_out, model_input, pack_samples
from pawl.components.packing.tree import build_tree
from pawl.components.records import ADVANTAGES, Sample
from tests.reference import uneven_samples

seeds = pytest.mark.parametrize("seed", range(8))


def distinct_prefixes(sequences):
    return len({tuple(sequence[: end + 1]) for sequence in sequences for end in range(len(sequence))})


@seeds
def test_first_fit_decreasing_equals_the_quadratic_definition(seed):
    sizes = np.random.default_rng(seed).integers(0, 101, seed * 25).tolist()
    expected = []
    for item in sorted(range(len(sizes)), key=lambda index: (-sizes[index], -index)):
        home = next((bin for bin in expected if sum(sizes[index] for index in bin) + sizes[item] <= 100), None)
        expected.append([item]) if home is None else home.append(item)
    assert first_fit_decreasing(sizes, 100) == expected


def test_an_item_beyond_the_capacity_is_refused():
    with pytest.raises(ValueError, match="101"):
        pack_bins([5, 101], 100)


@seeds
def test_tree_holds_each_prefix_once_and_a_token_sees_only_its_own(seed):
    random = np.random.default_rng(seed)
    sequences = [random.choice([1, 255, 256, 70_000], random.integers(1, 7)) for _ in range(25)]
    tree = build_tree(sequences)
    assert len(tree.token_ids) == distinct_prefixes(sequences)
    for sequence, path in zip(sequences, tree.paths, strict=True):
        assert tree.positions[path].tolist() == list(range(len(sequence)))
        for depth, node in enumerate(path):
            seen = [other for other in range(node + 1) if node < tree.subtree_end[other]]
            assert tree.token_ids[seen].tolist() == sequence[: depth + 1].tolist()


@seeds
@pytest.mark.parametrize("budget", [1, 20, 60, 150, 10_000])
@pytest.mark.parametrize("method", ["first_fit_decreasing", "modified_first_fit_decreasing", "concatenative"])
def test_microbatches_keep_the_budget_and_hold_every_sample_once(seed, budget, method):
    samples = uneven_samples(seed, groups=5)
    microbatches = pack_samples(samples, Packing(budget, method=method))
    assert sorted(sample.id for part in microbatches for sample in part) == sorted(sample.id for sample in samples)
    for part in microbatches:
        assert len(part) == 1 or 0 < distinct_prefixes([model_input(sample) for sample in part]) <= budget


def test_a_group_that_fits_is_not_split():
    samples = uneven_samples(groups=6)
    largest = max(distinct_prefixes([model_input(s) for s in samples if s.group_id == group]) for group in range(6))
    assert sum(len({sample.group_id for sample in part}) for part in pack_samples(samples, Packing(largest))) == 6


@pytest.mark.parametrize("shares", [True, False])
@pytest.mark.parametrize(("budget", "ranks"), [(1, 1), (60, 3), (10_000, 2), (10_000, 9)])
def test_a_pair_is_never_split(shares, budget, ranks):
    layout = lay_out(uneven_samples(groups=7, size=2), RewardModelLoss(), Packing(budget, shares), ranks)
    microbatches = [ids for rank in layout.microbatches for ids in rank]
    assert sum(map(len, microbatches)) == 14
    assert sum(len({id.split("-")[0] for id in ids}) for ids in microbatches) == 7


@seeds
def test_padded_microbatches_hold_similar_lengths_within_the_budget(seed):
    samples = uneven_samples(seed, groups=8)
    parts = [[len(model_input(s)) for s in part] for part in pack_samples(samples, Packing(100, shares_prefixes=False))]
    assert [length for part in parts for length in part] == sorted(len(model_input(s)) for s in samples)
    assert all(len(part) * max(part) <= 100 for part in parts)


def test_samples_without_advantage_are_counted_but_not_computed():
    samples = [replace(s, columns={ADVANTAGES: s.spread(s.group_id == 1)}) for s in uneven_samples()]
    layout = lay_out(samples, ClippedLoss(LossSettings(), 0, KlSettings()), Packing(1000), num_ranks=1)
    assert layout.group_ids == [[1]]
    assert layout.totals["tokens"] == sum(sample.loss_mask.sum() for sample in samples)
    assert lay_out(samples, ClippedLoss(LossSettings(), 0.1, KlSettings()), Packing(1000), 1).group_ids == [[0, 1, 2]]


def long_prompt_group():
    mask = np.arange(1064) >= 1000
    sequences = [np.where(mask, index + 1, 0) for index in range(8)]
    return [Sample(str(index), 0, ids, mask, {ADVANTAGES: mask * 1.0}) for index, ids in enumerate(sequences)]


def test_ranks_split_a_group_but_each_computes_its_prompt_once():
    layout = lay_out(long_prompt_group(), ClippedLoss(LossSettings(), 0, KlSettings()), Packing(4096), num_ranks=2)
    assert [[len(ids) for ids in rank] for rank in layout.microbatches] == [[4], [4]]
    assert layout.computed_tokens == 2 * 1000 + 8 * 63


def test_a_model_that_cannot_share_prefixes_pays_for_them_in_the_budget():
    assert [len(part) for part in pack_samples(long_prompt_group(), Packing(4096, shares_prefixes=False))] == [3, 3, 2]
