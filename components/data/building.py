"""Construction of the training and validation sets that a recipe's `data` section describes."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from pawl.components.chat.rendering import Renderer
from pawl.components.config.data import DataSettings, Role
from pawl.components.config.schema import Recipe
from pawl.components.core.files import digest_of
from pawl.components.data.dataset import Dataset, Part
from pawl.components.data.decimal_marks import settle_decimal_marks
from pawl.components.data.encoding import Fit, RowEncoder
from pawl.components.data.readers.local import whole_files
from pawl.components.data.scan import DatasetScan, scan_dataset
from pawl.components.data.tables import RepositoryReader, is_local, open_table
from pawl.components.errors import InputError
from pawl.components.models.files import ModelInfo
from pawl.components.rows.columns import Columns
from pawl.components.rows.row_store import Table

Tables = Mapping[str, Table]  # By the dataset's key within `data`, such as `train.0`.
_Rows = dict[str, tuple[DatasetScan, np.ndarray]]


def open_tables(data: DataSettings, role: Role, read_repository: RepositoryReader | None) -> dict[str, Table]:
    """Open the datasets of one role. A training folder or pattern leaves out the files that validation reads."""
    held_out = filter(is_local, data.sources("validation").values()) if role == "train" else ()
    files = {file for source in held_out for file in whole_files(source)}
    sources = data.sources(role).items()
    return {key: open_table(x, role == "validation", read_repository, files, f"data.{key}") for key, x in sources}


def notes_on_sources(train: Dataset, validation: Dataset | None) -> list[str]:
    """Return what the readers left out, and how far the held-out rows are also training rows."""
    parts = [*train.parts, *(validation.parts if validation else ())]
    notes = dict.fromkeys(note for part in parts for note in part.table.notes())
    return [*notes, *(_notes_on_overlap(train, validation) if validation else ())]


def rows_digest(data: DataSettings, tables: Tables, role: Role) -> str:
    """Return a hash of the rows and of each dataset's settings for reading and mixing them, but not of any path."""
    stated = data.stated("train" if data.validation_split else role)
    parts = [(tables[key].digest(), source.row_settings(), source.weight) for key, source in stated.items()]
    if data.validation_split:
        return digest_of(parts, data.validation_split, role)
    return parts[0][0] if len(parts) == 1 and not parts[0][1] else digest_of(parts)


def build_datasets(
    recipe: Recipe, tables: Tables, model: ModelInfo, renderer: Renderer
) -> tuple[Dataset, Dataset | None]:
    """Check the rows of the opened tables, and return the training set and the validation set, if there is one."""
    data, max_rows = recipe.data, recipe.validation.max_rows
    room = recipe.rollout.max_new_tokens if recipe.on_policy else 0
    held_out_room = (recipe.validation.max_new_tokens or room) if recipe.on_policy else 0

    def scanned(role: Role, room: int) -> _Rows:
        encoders = {key: RowEncoder(recipe, x, model, renderer, room) for key, x in data.sources(role).items()}
        for key, encoder in encoders.items():
            if encoder.kind == "problem":
                settle_decimal_marks(tables[key], Columns.of(encoder.source))
        return {key: (scan_dataset(tables[key], x), np.arange(len(tables[key]))) for key, x in encoders.items()}

    train_rows, held_out_rows = scanned("train", room), scanned("validation", held_out_room)
    if data.validation_split:
        train_rows, held_out_rows = _split(train_rows, data.validation_split, held_out_room)

    parts = [Part(key, scan, rows, scan.measure(rows, exactly=False)) for key, (scan, rows) in train_rows.items()]
    for part in parts:
        _require_rows([part])
    is_weighted = parts[0].encoder.source.weight is not None
    train = Dataset(parts, partial(rows_digest, data, tables, "train"), is_weighted)
    if not held_out_rows:
        return train, None
    # Held-out rows are measured exactly: each must count once, so none may be replaced by another when it is drawn.
    parts = [Part(key, x, rows, x.measure(rows, True, max_rows)) for key, (x, rows) in held_out_rows.items()]
    for some in [parts] if data.validation_split else [[part] for part in parts]:
        _require_rows(some)
    return train, Dataset(parts, partial(rows_digest, data, tables, "validation"), max_rows=max_rows)


def _split(whole: _Rows, size: float, held_out_room: int) -> tuple[_Rows, _Rows]:
    """Hold out the prompts with the lowest hashes, so that the split is independent of seed, model and row order.

    All rows with the same prompt fall on the same side.
    """
    hashes = np.sort(np.concatenate([scan.prompt_hashes[scan.bounds >= 0] for scan, _ in whole.values()]))
    count = int(size) if size >= 1 else max(1, round(size * len(hashes)))
    highest = hashes[:count].max(initial=-1)
    train: _Rows = {}
    held_out: _Rows = {}
    for key, (scan, rows) in whole.items():
        is_held = (scan.prompt_hashes <= highest) & (scan.bounds >= 0)
        if is_held.any() and not (scan.bounds[~is_held] >= 0).any():
            raise InputError(f"data.validation_split ({size:g}) leaves {scan.table.name} no row to train on")
        train[key] = scan, rows[~is_held]
        held_out[key] = replace(scan, encoder=replace(scan.encoder, room=held_out_room)), rows[is_held]
    return train, held_out


def _require_rows(parts: list[Part]) -> None:
    if any(len(part.having(Fit.WHOLE, Fit.SHORTENED)) for part in parts):
        return
    part = max(parts, key=lambda part: len(part.having(Fit.OVERLONG)))
    if not len(overlong := part.having(Fit.OVERLONG)):
        raise InputError(f"{part.table.name}: every row is malformed. {part.first_error()}")
    noun, limit = "prompt" if part.encoder.recipe.on_policy else "row", part.encoder.model.max_length
    others = "any other that was tried" if len(part.having(Fit.UNKNOWN)) else "any other"
    raise InputError(
        f"{part.table.where(int(overlong[0]))}: neither this {noun} nor {others} fits model.max_length ({limit} tokens)"
    )


def _notes_on_overlap(train: Dataset, validation: Dataset) -> Iterator[str]:
    """Yield a message for each validation set that overlaps with training, with the count and the first row."""
    for part in validation.parts:
        seen = np.zeros(len(part.usable), bool)
        for other in train.parts:
            # A shared table was either split by prompt, or is a placeholder for the training rows during evaluation.
            if other.table is not part.table:
                seen |= _also_in(part, other)
        if seen.any():
            first = part.table.where(int(part.usable[seen][0]))
            yield (
                f"{seen.sum()} of the {len(seen)} validation rows overlap with training, which has the same prompts. "
                f"Their metrics do not show how the model does on new rows. First: {first}"
            )


def _also_in(part: Part, other: Part) -> np.ndarray:
    ours, theirs = part.scan.prompt_hashes[part.usable], other.scan.prompt_hashes[other.usable]
    seen = np.isin(ours, theirs)
    if part.encoder.kind == "task":  # Episodes may all begin alike, and differ in a column such as a secret number.
        tasks = {_row_hash(other, index) for index in other.usable[np.isin(theirs, ours)]}
        seen[seen] = [_row_hash(part, index) in tasks for index in part.usable[seen]]
    return seen


def _row_hash(part: Part, index: int) -> int:
    return hash(json.dumps(part.table[int(index)], sort_keys=True))
