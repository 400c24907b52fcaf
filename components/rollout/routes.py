"""Making a step's samples agree on the routes of the tokens that they share.

A trainer computes a shared token once, but the sampler may have computed it several times, and rounding may have
changed its experts. Settling that for the whole step keeps the result independent of microbatches and ranks.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from pawl.components.core.handles import Batch
from pawl.components.packing.tree import build_tree
from pawl.components.records import NO_EXPERT, Sample, contexts_of, samples_of
from pawl.components.storage.journal import Journal

_GROUPS_AT_ONCE = 8  # A group's routes may take 100 MB. Decoding, hashing and writing them all release the GIL.


def agree_on_routes(journal: Journal, batch: Batch) -> None:
    """Rewrite the groups of a batch's unfinished entry, a few at a time. It may be interrupted and repeated."""
    shared = SharedRoutes(samples_of(journal.read(batch, with_routes=False)))
    with ThreadPoolExecutor(_GROUPS_AT_ONCE) as threads:
        for start in range(0, len(batch.group_ids), _GROUPS_AT_ONCE):
            group_ids, writes = batch.group_ids[start : start + _GROUPS_AT_ONCE], []
            for (group,) in threads.map(lambda group_id: journal.read(batch, [group_id]), group_ids):
                if (samples := tuple(map(shared.agreed, group.samples))) != group.samples:
                    writes.append(
                        threads.submit(journal.write_group, batch.entries[0], replace(group, samples=samples))
                    )
            for write in writes:
                write.result()


class SharedRoutes:
    """The routes of each token that several contexts share, which are those of the first sample that `agreed` gets."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        paths = build_tree(list(_sequences(samples))).paths
        is_shared = np.bincount(np.concatenate(paths)) > 1
        slot_of, remaining = is_shared.cumsum() - 1, iter(paths)
        # A context's shared tokens are its first ones. Its path's first node stands for its images.
        self._slots = {
            sample.id: [
                slot_of[path[is_shared[path]]][1:] for _, path in zip(sample.contexts(), remaining, strict=False)
            ]
            for sample in samples
        }
        self._size, self._table = int(is_shared.sum()), np.empty(0, dtype=np.int16)

    def agreed(self, sample: Sample) -> Sample:
        """Return the sample with the agreed routes, or the very same object if it has them already."""
        if sample.routes is None:
            return sample
        if not self._table.size:
            self._table = np.full((self._size, *sample.routes.shape[1:]), NO_EXPERT, dtype=np.int16)
        routes, starts = sample.routes, [0, *(start for start, _ in sample.context_starts)]
        for start, slots in zip(starts, self._slots[sample.id], strict=True):
            known, own = self._table[slots], routes[start : start + len(slots)]
            is_new = known[:, 0, 0] == NO_EXPERT
            self._table[slots[is_new]] = known[is_new] = own[is_new]
            if not np.array_equal(known, own):
                routes = routes.copy() if routes is sample.routes else routes
                routes[start : start + len(slots)] = known
        return sample if routes is sample.routes else replace(sample, routes=routes)


def _sequences(samples: Sequence[Sample]) -> Iterator[np.ndarray]:
    """Yield the tokens that each context gives the model, after a number that keeps other images' contexts apart."""
    numbers: dict[tuple[str, ...], int] = {}
    for context in contexts_of(samples):
        yield np.append(numbers.setdefault(context.media, len(numbers)), context.token_ids[:-1])
