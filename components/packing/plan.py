"""Where an update's samples are computed: on which rank, and in which microbatch."""

from collections.abc import Sequence
from dataclasses import replace

from pawl.components.losses.base import Loss, sum_counts
from pawl.components.packing.bins import deal_in_rounds
from pawl.components.packing.buckets import length_buckets, padded_width
from pawl.components.packing.microbatches import Packing, members_by_group, model_input, pack_sequences, shared_opening
from pawl.components.packing.tree import tree_size
from pawl.components.records import Layout, Sample


def pack_samples(samples: Sequence[Sample], packing: Packing) -> list[list[Sample]]:
    return _by_rank(samples, packing, 1)[0]


def lay_out(samples: Sequence[Sample], loss: Loss, packing: Packing, num_ranks: int) -> Layout:
    """Samples that cannot contribute count in the divisors but are not computed."""
    computed = [sample for sample in samples if sample.num_trained and loss.contributes(sample)]
    # With nothing to learn, one sample still goes forward so that sampler and trainer are compared on every step.
    computed = computed or [sample for sample in samples if sample.weight and sample.num_trained][:1]
    by_rank = _by_rank(computed, replace(packing, whole_groups=loss.needs_whole_groups), num_ranks)
    tokens = sum(_size(microbatch, packing) for rank in by_rank for microbatch in rank)
    if packing.shares_prefixes and packing.shares_opening:
        tokens -= sum(len(shared_opening(rank, packing.keys)) * (len(rank) - 1) for rank in by_rank)
    return Layout(
        totals=sum_counts(loss, samples),
        microbatches=[[[sample.id for sample in microbatch] for microbatch in rank] for rank in by_rank],
        group_ids=[sorted({sample.group_id for microbatch in rank for sample in microbatch}) for rank in by_rank],
        computed_samples=len(computed),
        computed_tokens=tokens,
    )


def _by_rank(samples: Sequence[Sample], packing: Packing, num_ranks: int) -> list[list[list[Sample]]]:
    sequences, group_ids = [model_input(x, packing.keys) for x in samples], [sample.group_id for sample in samples]
    if not packing.shares_prefixes:
        units = members_by_group(group_ids if packing.whole_groups else range(len(samples)))
        lengths = [max(len(sequences[index]) for index in unit) for unit in units]
        buckets = length_buckets(lengths, packing.budget // max(map(len, units), default=1), num_ranks)
        return [[[samples[index] for unit in chosen for index in units[unit]] for chosen in rank] for rank in buckets]
    if num_ranks > 1:
        # A budget beyond a rank's share would leave ranks idle. Every share needs room for a whole prompt.
        longest = max(map(len, sequences), default=0)
        share = longest + -(-(tree_size(sequences) - longest) // num_ranks)
        packing = replace(packing, budget=min(packing.budget, share))
    bins = pack_sequences(sequences, group_ids, packing, num_ranks)
    microbatches = [[samples[index] for index in chosen] for chosen in bins]
    if num_ranks == 1:
        return [microbatches]
    sizes = [_size(microbatch, packing) for microbatch in microbatches]
    return [[microbatches[index] for index in part] for part in deal_in_rounds(sizes, num_ranks)]


def _size(samples: Sequence[Sample], packing: Packing) -> int:
    sequences = [model_input(sample, packing.keys) for sample in samples]
    return tree_size(sequences) if packing.shares_prefixes else len(sequences) * padded_width(max(map(len, sequences)))
