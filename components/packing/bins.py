"""Bin packing."""

from collections.abc import Sequence


def first_fit_decreasing(sizes: Sequence[int], capacity: int) -> list[list[int]]:
    """The indices in each bin: largest item first, each into the first bin with room, in O(n log n)."""
    if any(size > capacity for size in sizes):
        raise ValueError(f"an item of size {max(sizes)} does not fit a bin of {capacity}")
    # A tournament tree over the bins: each node holds the most room that any bin below it has.
    num_leaves = 1 << max(len(sizes) - 1, 0).bit_length()
    room = [capacity] * (2 * num_leaves)
    bins: list[list[int]] = []
    for item in sorted(range(len(sizes)), key=lambda index: (sizes[index], index), reverse=True):
        node = 1
        while node < num_leaves:
            node = 2 * node if room[2 * node] >= sizes[item] else 2 * node + 1
        if node - num_leaves == len(bins):
            bins.append([])
        bins[node - num_leaves].append(item)
        room[node] -= sizes[item]
        while node := node // 2:
            room[node] = max(room[2 * node], room[2 * node + 1])
    return bins


def balance(sizes: Sequence[int], num_parts: int) -> list[list[int]]:
    """The indices in each part: largest item first, each to the lightest part."""
    parts: list[list[int]] = [[] for _ in range(num_parts)]
    loads = [0] * num_parts
    for item in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        lightest = loads.index(min(loads))
        parts[lightest].append(item)
        loads[lightest] += sizes[item]
    return parts
