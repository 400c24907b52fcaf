"""Rows as columns of text."""

from collections.abc import Mapping, Sequence
from typing import Any


def aligned(table: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["   ".join(map(str.ljust, row, widths)).rstrip() for row in table]


def table_lines(rows: Sequence[Mapping[str, Any]], columns: Sequence[str] = ()) -> list[str]:
    """Under their keys as headings."""
    names = list(columns or (rows[0] if rows else ()))
    cells = [["" if row[name] is None else " ".join(str(row[name]).split()) for name in names] for row in rows]
    return aligned([[name.upper() for name in names], *cells]) if rows else []
