"""The layout of a step: which samples make each update, and where each is computed."""

from collections.abc import Sequence
from functools import partial

from pawl.components.losses.base import Loss, sum_counts
from pawl.components.packing.bins import balance
from pawl.components.packing.microbatches import model_input, pack_samples, shared_opening
from pawl.components.packing.tree import tree_size
from pawl.components.recipe.schema import TrainSettings
from pawl.components.records import Layout, Sample, Update


def split_into_updates(samples: Sequence[Sample], settings: TrainSettings) -> list[Update]:
    ids = [sample.id for sample in samples]
    size = settings.batch_size or len(ids)
    updates = [Update(ids[start : start + size], settings.optimizer.lr) for start in range(0, len(ids), size)]
    return updates * settings.passes


def lay_out(samples: Sequence[Sample], loss: Loss, budget: int, num_ranks: int, share_prefixes: bool = True) -> Layout:
    """Samples that cannot contribute count in the divisors but are not computed."""
    computed = [sample for sample in samples if loss.contributes(sample)]
    # With nothing to learn, one sample still goes forward so that sampler and trainer are compared on every step.
    computed = computed or [sample for sample in samples if sample.weight and sample.num_trained][:1]
    size = partial(_size, share_prefixes)
    if num_ranks > 1:
        # A budget beyond a rank's share would leave ranks idle. Every share needs room for a whole prompt.
        longest = max((size([sample]) for sample in computed), default=0)
        budget = min(budget, longest + -(-(size(computed) - longest) // num_ranks))
    microbatches = pack_samples(computed, budget, share_prefixes)
    sizes = [size(microbatch) for microbatch in microbatches]
    by_rank = [[microbatches[index] for index in part] for part in balance(sizes, num_ranks)]
    saved = sum(len(shared_opening(rank)) * (len(rank) - 1) for rank in by_rank) if share_prefixes else 0
    return Layout(
        totals=sum_counts(loss, samples),
        microbatches=[[[sample.id for sample in microbatch] for microbatch in rank] for rank in by_rank],
        group_ids=[sorted({sample.group_id for microbatch in rank for sample in microbatch}) for rank in by_rank],
        computed_samples=len(computed),
        computed_tokens=sum(sizes) - saved,
    )


def _size(share_prefixes: bool, samples: Sequence[Sample]) -> int:
    sequences = [model_input(sample) for sample in samples]
    return tree_size(sequences) if share_prefixes else sum(map(len, sequences))
