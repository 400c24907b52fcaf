"""The trainer's state under the torch back end's names, so that either back end continues from it in any layout.

Each rank gives the stretches that it steps, as they are. Megatron's own reshardable format would first gather the
optimiser's state from all data-parallel ranks.
"""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial

import torch
from torch import Tensor

from pawl.components.errors import InputError
from pawl.components.recipe.optimisation import OptimizerSettings
from pawl.components.records import Role
from pawl.components.trainers.megatron.optimizer import MOMENTS, Shard, ShardedAdam
from pawl.components.trainers.megatron.shelf import Shelf
from pawl.components.trainers.snapshot import WEIGHTS, Piece, StoredSnapshot

Names = Mapping[Role, Collection[str]]  # Of the trained tensors of each part, on whichever rank they are.
_WEIGHTS = WEIGHTS + "/{}"


def own_pieces(optimizer: ShardedAdam, shelf: Shelf) -> Iterator[Piece]:
    for shard in optimizer.shards:
        for pattern, values in () if shard.placement.is_copy else _tensors(shard).items():
            for piece in shard.placement.pieces(shelf.readable(values), shard.start):
                yield replace(piece, name=pattern.format(piece.name))


def common_pieces(optimizer: ShardedAdam, names: Names, settings: Mapping[Role, OptimizerSettings]) -> Iterator[Piece]:
    """What all ranks know alike."""
    for role, steps in optimizer.steps.items():
        yield from (Piece.whole(f"{role}/{name}/step", torch.tensor(float(steps))) for name in names[role])
        rest = json.dumps({"settings": asdict(settings[role]), "groups": [{}], "scalars": {}})
        yield Piece.whole(f"{role}/rest", torch.frombuffer(bytearray(rest.encode()), dtype=torch.uint8))


def load_weights(stored: StoredSnapshot, optimizer: ShardedAdam) -> None:
    optimizer.set_weights(partial(_read, stored, _WEIGHTS))


def load_moments(stored: StoredSnapshot, optimizer: ShardedAdam, names: Names) -> None:
    for role in names:
        if (kind := json.loads(stored.read(f"{role}/rest").numpy().tobytes())["settings"]["name"]) != "adamw":
            raise InputError(
                f"The checkpoint has the state of {kind}, and Megatron has only adamw. Set train.backend.type=torch."
            )
        step = f"{role}/{min(names[role])}/step"  # The torch back end has no state before a part's first update.
        optimizer.set_steps(role, int(stored.read(step)) if step in stored.shapes else 0)
    for shard in optimizer.shards:
        for kind in MOMENTS:
            shard.state[kind].zero_()
            if optimizer.steps[shard.role]:
                shard.placement.fill(shard.state[kind], partial(_read, stored, _pattern(shard, kind)), shard.start)


def _tensors(shard: Shard) -> dict[str, Tensor]:
    return {_WEIGHTS: shard.master} | {_pattern(shard, kind): shard.state[kind] for kind in MOMENTS}


def _pattern(shard: Shard, kind: str) -> str:
    return f"{shard.role}/{{}}/{kind}"


def _read(stored: StoredSnapshot, pattern: str, name: str, offset: Sequence[int], size: Sequence[int]) -> Tensor:
    return stored.read(pattern.format(name), offset, size)
