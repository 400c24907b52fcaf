"""From a recipe's `data` to its training and validation sets."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from pawl.components.data.dataset import Dataset, Part
from pawl.components.data.encoding import Fit, RowEncoder
from pawl.components.data.rendering import Renderer
from pawl.components.data.spool import Table
from pawl.components.data.survey import Survey, survey
from pawl.components.data.tables import RepositoryReader, open_table
from pawl.components.errors import InputError
from pawl.components.models.files import ModelInfo
from pawl.components.recipe.data import DataSettings, Role
from pawl.components.recipe.schema import Recipe
from pawl.components.storage.files import digest_of

Tables = Mapping[str, Table]  # By their place in `data`.
_Rows = dict[str, tuple[Survey, np.ndarray]]


def open_tables(data: DataSettings, role: Role, read_repository: RepositoryReader | None) -> dict[str, Table]:
    sources = data.sources(role).items()
    return {place: open_table(source, role == "validation", read_repository) for place, source in sources}


def rows_digest(data: DataSettings, tables: Tables, role: Role) -> str:
    """Of the rows, and of each dataset's own settings for reading and mixing them. Not of where they are."""
    stated = data.stated("train" if data.validation_split else role)
    parts = [(tables[place].digest(), source.row_settings(), source.weight) for place, source in stated.items()]
    if data.validation_split:
        return digest_of(parts, data.validation_split, role)
    return parts[0][0] if len(parts) == 1 and not parts[0][1] else digest_of(parts)


def build_datasets(
    recipe: Recipe, tables: Tables, model: ModelInfo, renderer: Renderer
) -> tuple[Dataset, Dataset | None]:
    data, max_rows = recipe.data, recipe.validation.max_rows
    room = recipe.rollout.max_new_tokens if recipe.on_policy else 0
    held_out_room = (recipe.validation.max_new_tokens or room) if recipe.on_policy else 0

    def surveyed(role: Role, room: int) -> _Rows:
        encoders = {place: RowEncoder(recipe, x, model, renderer, room) for place, x in data.sources(role).items()}
        return {place: (survey(tables[place], x), np.arange(len(tables[place]))) for place, x in encoders.items()}

    train_rows, held_out_rows = surveyed("train", room), surveyed("validation", held_out_room)
    if data.validation_split:
        train_rows, held_out_rows = _split(train_rows, data.validation_split, held_out_room)

    parts = [
        Part(place, found, rows, found.measure(rows, exactly=False)) for place, (found, rows) in train_rows.items()
    ]
    for part in parts:
        _require_rows([part])
    is_weighted = parts[0].encoder.source.weight is not None
    train = Dataset(parts, partial(rows_digest, data, tables, "train"), is_weighted)
    if not held_out_rows:
        return train, None
    # Measured exactly, since each held-out row must count once and so none may stand in for another.
    parts = [Part(place, x, rows, x.measure(rows, True, max_rows)) for place, (x, rows) in held_out_rows.items()]
    for some in [parts] if data.validation_split else [[part] for part in parts]:
        _require_rows(some)
    return train, Dataset(parts, partial(rows_digest, data, tables, "validation"), max_rows=max_rows)


def _split(whole: _Rows, size: float, held_out_room: int) -> tuple[_Rows, _Rows]:
    """Holds out the prompts with the lowest hashes, so that neither seed, model nor the order of the rows matters.

    All rows with the same prompt fall on the same side.
    """
    hashes = np.sort(np.concatenate([found.prompt_hashes[found.bounds >= 0] for found, _ in whole.values()]))
    count = int(size) if size >= 1 else max(1, round(size * len(hashes)))
    highest = hashes[:count].max(initial=-1)
    train: _Rows = {}
    held_out: _Rows = {}
    for place, (found, rows) in whole.items():
        is_held = (found.prompt_hashes <= highest) & (found.bounds >= 0)
        if is_held.any() and not (found.bounds[~is_held] >= 0).any():
            raise InputError(f"data.validation_split ({size:g}) leaves {found.table.name} no row to train on")
        train[place] = found, rows[~is_held]
        held_out[place] = replace(found, encoder=replace(found.encoder, room=held_out_room)), rows[is_held]
    return train, held_out


def _require_rows(parts: list[Part]) -> None:
    if any(len(part.having(Fit.WHOLE, Fit.SHORTENED)) for part in parts):
        return
    part = max(parts, key=lambda part: len(part.having(Fit.OVERLONG)))
    if not len(overlong := part.having(Fit.OVERLONG)):
        raise InputError(f"{part.table.name}: every row is malformed. {part.first_fault()}")
    noun, limit = "prompt" if part.encoder.recipe.on_policy else "row", part.encoder.model.max_length
    others = "any other that was tried" if len(part.having(Fit.UNKNOWN)) else "any other"
    raise InputError(
        f"{part.table.where(int(overlong[0]))}: neither this {noun} nor {others} fits model.max_length ({limit} tokens)"
    )
