"""Padded microbatches of sequences of similar length, for models whose sequences cannot share a row."""

from collections.abc import Sequence

WIDTH_MULTIPLE = 8  # Matrix kernels are fastest on multiples of this.


def padded_width(length: int, multiple: int = WIDTH_MULTIPLE) -> int:
    return -(-length // multiple) * multiple


def length_buckets(
    lengths: Sequence[int], budget: int, num_ranks: int = 1, multiple: int = WIDTH_MULTIPLE
) -> list[list[list[int]]]:
    """Indices by rank and microbatch. Rows times width fit the budget, unless it is one longer sequence alone.

    The sequences are dealt out from the shortest up, so that the ranks' microbatches match in shape.
    """
    order = sorted(range(len(lengths)), key=lengths.__getitem__)
    rounds: list[list[int]] = []  # Each holds one microbatch of every rank.
    for start in range(0, len(order), num_ranks):
        dealt = order[start : start + num_ranks]
        if not rounds or (len(rounds[-1]) // num_ranks + 1) * padded_width(lengths[dealt[-1]], multiple) > budget:
            rounds.append([])
        rounds[-1] += dealt
    return [[each[rank::num_ranks] for each in rounds if rank < len(each)] for rank in range(num_ranks)]
