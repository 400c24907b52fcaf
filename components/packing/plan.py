"""The layout of a step: which samples make each update, and where each is computed."""

from collections.abc import Sequence

from pawl.components.losses.base import Loss, sum_counts
from pawl.components.packing.bins import balance
from pawl.components.packing.microbatches import model_input, pack_samples
from pawl.components.packing.tree import tree_size
from pawl.components.recipe.schema import TrainSettings
from pawl.components.records import Layout, Sample, Update


def split_into_updates(samples: Sequence[Sample], settings: TrainSettings) -> list[Update]:
    ids = [sample.id for sample in samples]
    size = settings.batch_size or len(ids)
    updates = [Update(ids[start : start + size], settings.optimizer.lr) for start in range(0, len(ids), size)]
    return updates * settings.passes


def lay_out(samples: Sequence[Sample], loss: Loss, budget: int, num_ranks: int) -> Layout:
    """Samples that cannot contribute count in the divisors but are not computed."""
    computed = [sample for sample in samples if loss.contributes(sample)]
    # With nothing to learn, one sample still goes forward so that sampler and trainer are compared on every step.
    computed = computed or [sample for sample in samples if sample.weight and sample.num_trained][:1]
    if num_ranks > 1:  # A budget larger than a rank's share would leave ranks idle.
        budget = min(budget, -(-_size(computed) // num_ranks))
    microbatches = pack_samples(computed, budget)
    sizes = [_size(microbatch) for microbatch in microbatches]
    by_rank = [[microbatches[index] for index in part] for part in balance(sizes, num_ranks)]
    return Layout(
        totals=sum_counts(loss, samples),
        microbatches=[[[sample.id for sample in microbatch] for microbatch in rank] for rank in by_rank],
        group_ids=[sorted({sample.group_id for microbatch in rank for sample in microbatch}) for rank in by_rank],
        computed_samples=len(computed),
        computed_tokens=sum(sizes),
    )


def _size(samples: Sequence[Sample]) -> int:
    return tree_size([model_input(sample) for sample in samples])
