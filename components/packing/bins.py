"""Bin packing, padded buckets and load balancing. Each returns the indices of the items in each bin."""

import heapq
from bisect import bisect_right
from collections.abc import Callable, Sequence

WIDTH_MULTIPLE = 8  # Matrix kernels are fastest on multiples of this.


def pack_bins(sizes: Sequence[int], capacity: int, method: str = "first_fit_decreasing") -> list[list[int]]:
    if any(size > capacity for size in sizes):
        raise ValueError(f"an item of size {max(sizes)} does not fit a bin of {capacity}")
    return _PACKERS[method](sizes, capacity)


def concatenative(sizes: Sequence[int], capacity: int) -> list[list[int]]:
    """Pack the items in the order given, opening a new bin whenever the next item does not fit."""
    bins: list[list[int]] = []
    room = -1
    for item, size in enumerate(sizes):
        if size > room:
            bins.append([])
            room = capacity
        bins[-1].append(item)
        room -= size
    return bins


def first_fit_decreasing(sizes: Sequence[int], capacity: int) -> list[list[int]]:
    """Pack the largest item first, each into the first bin with room, in O(n log n)."""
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


def modified_first_fit_decreasing(sizes: Sequence[int], capacity: int) -> list[list[int]]:
    """Pack as Johnson and Garey do: each item over half a bin opens one, then gets a medium item or two small ones."""
    waiting = sorted(range(len(sizes)), key=sizes.__getitem__)
    bins = [[item] for item in reversed(waiting) if 2 * sizes[item] > capacity]
    del waiting[len(waiting) - len(bins) :]

    def first_above(size: float) -> int:
        return bisect_right(waiting, size, key=sizes.__getitem__)

    def take_largest(contents: list[int], above: float, at_most: float = capacity) -> bool:
        index = first_above(min(at_most, capacity - sum(sizes[item] for item in contents))) - 1
        if fits := index >= first_above(above):
            contents.append(waiting.pop(index))
        return fits

    without_medium = [contents for contents in bins if not take_largest(contents, capacity / 3)]
    for contents in reversed(without_medium):
        smallest = first_above(capacity / 6)
        pair = [sizes[item] for item in waiting[smallest : smallest + 2] if 3 * sizes[item] <= capacity]
        if len(pair) == 2 and sizes[contents[0]] + sum(pair) <= capacity:
            contents.append(waiting.pop(smallest))
            take_largest(contents, capacity / 6, capacity / 3)
    for contents in bins:
        while take_largest(contents, -1):
            pass
    further: list[tuple[int, list[int]]] = []  # A heap, with the emptiest on top.
    for item in reversed(waiting):
        fits = further and further[0][0] + sizes[item] <= capacity
        load, contents = heapq.heappop(further) if fits else (0, [])
        heapq.heappush(further, (load + sizes[item], [*contents, item]))
    return bins + [contents for _, contents in further]


_PACKERS: dict[str, Callable[[Sequence[int], int], list[list[int]]]] = {
    packer.__name__: packer for packer in (concatenative, first_fit_decreasing, modified_first_fit_decreasing)
}


def raise_to_multiple(bins: list[list[int]], multiple: int) -> list[list[int]]:
    """Move items from the most crowded bins into new ones, until every rank can have equally many or items run out."""
    bins = [list(contents) for contents in bins]
    while len(bins) % multiple and len(donor := max(bins, key=len)) > 1:
        bins.append([donor.pop()])
    return bins


def balance(sizes: Sequence[int], num_parts: int) -> list[list[int]]:
    """Split the items into parts of similar total size: largest item first, each to the lightest part."""
    parts: list[list[int]] = [[] for _ in range(num_parts)]
    loads = [0] * num_parts
    for item in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        lightest = loads.index(min(loads))
        parts[lightest].append(item)
        loads[lightest] += sizes[item]
    return parts


def deal_in_rounds(sizes: Sequence[int], num_parts: int) -> list[list[int]]:
    """Split as `balance` does, but give each part one item per round, so that a round's items are of similar size."""
    parts: list[list[int]] = [[] for _ in range(num_parts)]
    order = sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True)
    for start in range(0, len(order), num_parts):
        lightest_first = sorted(parts, key=lambda part: sum(sizes[item] for item in part))
        for part, item in zip(lightest_first, order[start : start + num_parts], strict=False):
            part.append(item)
    return parts


def padded_width(length: int, multiple: int = WIDTH_MULTIPLE) -> int:
    return -(-length // multiple) * multiple


def length_buckets(
    lengths: Sequence[int], budget: int, num_ranks: int = 1, multiple: int = WIDTH_MULTIPLE
) -> list[list[list[int]]]:
    """Return the indices by rank and padded microbatch, for a model whose sequences cannot share a row.

    A microbatch's rows times its padded width fit the budget, unless it holds a single longer sequence. Sequences are
    dealt out from the shortest up, so that the ranks' microbatches match in shape.
    """
    order = sorted(range(len(lengths)), key=lengths.__getitem__)
    rounds: list[list[int]] = []  # Each holds one microbatch of every rank.
    for start in range(0, len(order), num_ranks):
        dealt = order[start : start + num_ranks]
        if not rounds or (len(rounds[-1]) // num_ranks + 1) * padded_width(lengths[dealt[-1]], multiple) > budget:
            rounds.append([])
        rounds[-1] += dealt
    return [[each[rank::num_ranks] for each in rounds if rank < len(each)] for rank in range(num_ranks)]
