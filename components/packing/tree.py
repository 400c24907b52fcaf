"""Sequences merged into a prefix tree and written out as one row, each shared token once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class TokenTree:
    """A prefix tree in depth-first order, so node i attends to j exactly when `j <= i < subtree_end[j]`."""

    token_ids: np.ndarray
    positions: np.ndarray
    subtree_end: np.ndarray
    paths: list[np.ndarray]  # For each sequence given, the node of each of its tokens.


def common_prefix(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def in_tree_order(sequences: Sequence[np.ndarray]) -> Iterator[tuple[int, int]]:
    """Yield each sequence's index in sorted order, with the number of tokens that it shares with the previous one."""
    previous = np.empty(0, dtype=np.int64)
    for index in sorted(range(len(sequences)), key=lambda index: sequences[index].astype(">i8").tobytes()):
        yield index, common_prefix(previous, sequences[index])
        previous = sequences[index]


def tree_size(sequences: Sequence[np.ndarray]) -> int:
    return sum(len(sequences[index]) - shared for index, shared in in_tree_order(sequences))


def build_tree(sequences: Sequence[np.ndarray]) -> TokenTree:
    size = tree_size(sequences)
    token_ids, positions, subtree_end = (np.empty(size, dtype=np.int64) for _ in range(3))
    path = np.empty(0, dtype=np.int64)
    paths = [path] * len(sequences)
    end = 0
    for index, shared in in_tree_order(sequences):
        sequence = sequences[index]
        start, end = end, end + len(sequence) - shared
        token_ids[start:end] = sequence[shared:]
        positions[start:end] = np.arange(shared, len(sequence))
        paths[index] = path = np.concatenate([path[:shared], np.arange(start, end)])
        subtree_end[path] = end
    return TokenTree(token_ids, positions, subtree_end, paths)


def shifted_positions(tree: TokenTree, shifts: np.ndarray) -> np.ndarray:
    """Return the tree's positions after each node has moved its descendants by its entry in `shifts`."""
    positions = tree.positions.copy()
    for path in tree.paths if shifts.any() else ():
        positions[path] = tree.positions[path] + shifts[path].cumsum() - shifts[path]
    return positions


def padded_tree(tree: TokenTree, multiple: int) -> TokenTree:
    """Pad the tree's size to a multiple, with nodes that attend only to themselves and belong to no sequence."""
    spare = np.arange(len(tree.token_ids), len(tree.token_ids) + -len(tree.token_ids) % multiple)
    token_ids, positions = (np.pad(x, (0, len(spare))) for x in (tree.token_ids, tree.positions))
    return TokenTree(token_ids, positions, np.concatenate([tree.subtree_end, spare + 1]), tree.paths)


@dataclass(frozen=True, eq=False)
class TreeRow:
    """The part of a prefix tree that one rank's attention reads."""

    tree: TokenTree
    runs: list[np.ndarray]  # The nodes of this rank's queries, as runs of consecutive nodes.
    places: np.ndarray  # For each node of the tree, the index of its key in the row.
    # For each node, how many of the next nodes it sees as well. They must be a chain, such as the rest of an image.
    lookahead: np.ndarray | None = None

    def horizons(self, nodes: np.ndarray) -> np.ndarray:
        """Return the last node that each of `nodes` sees. It sees that node's ancestors too."""
        return nodes if self.lookahead is None else nodes + self.lookahead[nodes]

    @classmethod
    def whole(cls, tree: TokenTree, start: int = 0) -> "TreeRow":
        """Return a row with a key for every node, and a query for every node from `start` on."""
        nodes = np.arange(len(tree.token_ids))
        return cls(tree, [nodes[start:]], nodes)
