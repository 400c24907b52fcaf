"""Giving a dataset's rows another shape with the user's function, once, as the dataset is opened."""

import json
from collections.abc import Iterator

from pawl.components.data.spool import Piece, Table
from pawl.components.errors import InputError
from pawl.components.recipe.data import DataSource
from pawl.components.user_code import described, load_function


def transformed(table: Table, source: DataSource) -> Table:
    """The lineage hashes the new rows, so the function's own code needs no hash."""
    assert source.transform is not None
    reference, last = source.transform, -1

    def read() -> Iterator[dict[str, object]]:
        nonlocal last
        for last, row in enumerate(table):  # noqa: B007 (for the place of a failure)
            yield row

    def written() -> Iterator[bytes]:
        try:
            for row in load_function(reference, "transform")(read(), **source.options):
                yield json.dumps(row, ensure_ascii=False).encode()
        except Exception as error:
            where = table.where(last) if last >= 0 else table.name
            raise InputError(f"{where}: the transform {reference} failed: {described(error, 'transform')}") from None

    name = f"{table.name} after {reference.rpartition(':')[2]}"
    origins = [piece.origin for piece in table.pieces]
    return Table(
        name, [(Piece(name, "row", origins[0] if len(origins) == 1 else {"files": origins}), enumerate(written(), 1))]
    )
