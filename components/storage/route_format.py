"""The stored form of a group's routes, which are by far the largest part of a sample.

A sample's leading rows are left out if the sample before it has the same, so a prompt's routes are stored once. An
expert takes one byte in a model with up to 256 of them.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from pawl.components.records import NO_EXPERT


def encode_routes(of_samples: Sequence[np.ndarray | None]) -> Iterator[dict[str, np.ndarray]]:
    """Yield the arrays to store for each sample, which are none if it has no routes."""
    previous = None
    for routes in of_samples:
        if routes is None:
            yield {}
            continue
        own = routes[0 if previous is None else _equal_rows(previous, routes) :]
        is_known = own.min((1, 2)) != NO_EXPERT
        experts, previous = own[is_known], routes
        yield {"is_known": is_known, "experts": experts.astype(np.uint8 if experts.max(initial=0) < 256 else np.int16)}


def decode_routes(stored: Sequence[Mapping[str, np.ndarray]], lengths: Sequence[int]) -> Iterator[np.ndarray | None]:
    previous = None
    for arrays, length in zip(stored, lengths, strict=True):
        if not arrays:
            yield None
            continue
        routes = np.full((length, *arrays["experts"].shape[1:]), NO_EXPERT, dtype=np.int16)
        shared = length - len(arrays["is_known"])
        if previous is not None:
            routes[:shared] = previous[:shared]
        routes[shared:][arrays["is_known"]] = arrays["experts"]
        yield (previous := routes)


def _equal_rows(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differing = np.flatnonzero((first[:length] != second[:length]).any((1, 2)))
    return int(differing[0]) if len(differing) else length
