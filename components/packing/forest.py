"""The order in which a recurrent layer reads a row whose tokens form trees.

The row is cut into runs, each of which starts from the state that an earlier run ended in. The runs of one depth do
not depend on each other, so those of similar length are read together, as the rows of one padded batch.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pawl.components.packing.bins import padded_width
from pawl.components.packing.tree import TokenTree

CHUNK = 64  # The most tokens that a scan reads between two states.
# A shorter run, such as the first words that some samples share, is read again at the start of each of its branches.
# That costs less than a state and a batch of its own. The layer's projections still see its tokens once.
SHORTEST_FORKED_RUN = 16
_MOST_PADDING = 0.25


@dataclass(frozen=True, eq=False)
class Forest:
    """The token that each token of a row follows, and the tokens after which the state is wanted."""

    parents: np.ndarray  # The index of an earlier token, or `~row` for a token that follows that initial state.
    ends: np.ndarray

    @classmethod
    def of_runs(cls, lengths: Sequence[int] | np.ndarray) -> "Forest":
        """Describe concatenated runs, none of them empty, which each go from their own state to a new one."""
        stops = np.cumsum(lengths)
        parents = np.arange(stops[-1]) - 1
        parents[stops - lengths] = ~np.arange(len(stops))
        return cls(parents, stops - 1)

    @classmethod
    def of_tree(cls, tree: TokenTree, start: int = 0, ends: Sequence[int] | np.ndarray = ()) -> "Forest":
        """Describe a tree's nodes from `start` on. One initial state stands for the earlier ones, which are a chain."""
        parents = np.arange(len(tree.token_ids)) - 1  # This leaves any nodes of padding as one run.
        for path in tree.paths:
            parents[path] = np.append(-1, path)[:-1]
        return cls(np.maximum(parents[start:] - start, -1), np.asarray(ends, dtype=np.int64) - start)


@dataclass(frozen=True, eq=False)
class RunBatch:
    """Runs of one depth and of similar length."""

    tokens: np.ndarray  # [runs, width]. A run is padded by repeating its last token.
    lengths: np.ndarray
    sources: np.ndarray  # The state that each run starts from, as a row of those that the depth before has kept.
    keeps_states: bool


@dataclass(frozen=True, eq=False)
class Schedule:
    """The batches of each depth. The first depth starts from the initial states."""

    depths: list[list[RunBatch]]
    slots: np.ndarray  # For each token, where it is read, counting through the flattened `tokens` of all batches.
    ends: np.ndarray  # For each end of the forest, its state, counting through those that all batches keep.


class _Run(NamedTuple):
    tokens: np.ndarray
    depth: int
    is_needed: bool  # Whether anything reads the state that it ends in.


def chunk_size(length: int) -> int:
    """Return the size of the fewest equal chunks that cover `length` tokens."""
    return padded_width(-(-length // -(-length // CHUNK)))


def schedule(forest: Forest) -> Schedule:
    by_depth: dict[int, list[_Run]] = {}
    for run in _runs(forest):
        by_depth.setdefault(run.depth, []).append(run)
    depths: list[list[RunBatch]] = []
    slots, states = np.zeros_like(forest.parents), np.zeros_like(forest.parents)
    slot = state = first_source = 0
    for depth in range(len(by_depth)):
        depths.append([])
        first_state = state
        for runs, width in _of_similar_length(by_depth[depth]):
            tokens = np.stack([run.tokens[np.minimum(np.arange(width), len(run.tokens) - 1)] for run in runs])
            lengths, before = np.array([len(run.tokens) for run in runs]), forest.parents[tokens[:, 0]]
            sources = states[before] - first_source if depth else ~before
            depths[-1].append(batch := RunBatch(tokens, lengths, sources, any(run.is_needed for run in runs)))
            is_real = np.arange(width) < lengths[:, None]
            slots[tokens[is_real]], slot = slot + np.flatnonzero(is_real), slot + tokens.size
            if batch.keeps_states:
                states[tokens[:, -1]], state = state + np.arange(len(runs)), state + len(runs)
        first_source = first_state
    return Schedule(depths, slots, states[forest.ends])


def recent_tokens(forest: Forest, lasts: np.ndarray, count: int) -> np.ndarray:
    """Return the `count` tokens that lead up to and include each of `lasts`, oldest first.

    Each initial state has `count` tokens too, oldest first. They are numbered after the row's own, state by state.
    """
    size, lasts = len(forest.parents), np.asarray(lasts)
    recent = np.empty((len(lasts), count), dtype=np.int64)
    for column in reversed(range(count)):
        recent[:, column] = lasts = np.where(lasts < 0, size + (~lasts + 1) * count - 1, lasts)
        lasts = np.where(lasts < size, forest.parents[np.minimum(lasts, size - 1)], lasts - 1)
    return recent


def _runs(forest: Forest) -> Iterator[_Run]:
    parents, nodes = forest.parents, np.arange(len(forest.parents))
    children, is_end = np.bincount(parents[parents >= 0], minlength=len(nodes)), np.isin(nodes, forest.ends)
    goes_on = (parents[1:] == nodes[:-1]) & (children[:-1] == 1) & ~is_end[:-1]
    handed_on: dict[int, tuple[np.ndarray, int]] = {}  # By a run's last token: its branches' first tokens and depth.
    for own in np.split(nodes, np.flatnonzero(~goes_on) + 1):
        repeated, depth = handed_on.get(parents[own[0]], (nodes[:0], 0))
        tokens, last = np.concatenate([repeated, own]), own[-1]
        if children[last] and not is_end[last] and len(tokens) < SHORTEST_FORKED_RUN:
            handed_on[last] = tokens, depth
        else:
            handed_on[last] = nodes[:0], depth + 1
            yield _Run(tokens, depth, bool(children[last] or is_end[last]))


def _of_similar_length(runs: list[_Run]) -> Iterator[tuple[list[_Run], int]]:
    """Group the runs, longest first, so that each group is little padded. Yield each with its padded width."""
    waiting = sorted(runs, key=lambda run: -len(run.tokens))
    while waiting:
        lengths = np.array([len(run.tokens) for run in waiting])
        width = padded_width(lengths[0], chunk_size(lengths[0]))
        count = int(((width - lengths).cumsum() <= CHUNK + _MOST_PADDING * lengths.cumsum()).sum())
        yield waiting[:count], width
        waiting = waiting[count:]
